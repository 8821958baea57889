//! The chart's Jobs.

mod prepare;
mod uninstall;
mod verify;

pub(crate) use prepare::prepare;
pub(crate) use uninstall::uninstall;
pub(crate) use verify::verify;
