//! Admission of fractional pods: the rules, the server that every replica runs, and its registration.

mod certificates;
mod mutation;
mod registration;
mod server;
mod validation;

pub(crate) use registration::keep_registered;
pub(crate) use server::Server;

/// Of the Service, its Secret, and both webhook configurations.
const NAME: &str = "aliquot-admission";
