//! Admission of fractional pods: the rules, the server that every replica runs, and its registration.

mod advice;
mod call;
mod certificates;
mod claims;
mod edits;
mod gate;
mod mutation;
mod patch;
mod pods;
mod policies;
mod registration;
mod removal;
mod reservations;
mod server;
mod usage;
mod validation;
mod warnings;
mod webhooks;

pub(crate) use registration::keep_registered;
pub(crate) use server::Server;

/// The name of the Service, its Secret, and both webhook configurations.
const NAME: &str = "aliquot-admission";
