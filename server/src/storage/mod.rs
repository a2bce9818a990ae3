//! The server's side of its devices: where the store is, extstore's files, and drive health.

pub mod default_path;
mod ext_path;
pub mod extstore;
pub mod health;

pub use ext_path::ExtPath;
