//! The agent's state folder on the node.

mod claims;
mod directions;
mod folder;
mod grants;
mod hooks;
mod json;
mod ledgers;
mod programs;
mod repair;
mod spares;
#[cfg(test)]
mod tests;

pub use claims::ClaimFiles;
pub use folder::GrantFolder;
pub(crate) use folder::write_empty_budget;
pub use grants::Store;
pub use ledgers::Ledgers;
