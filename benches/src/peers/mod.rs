//! The programs under test, each started as a child process that ends when its owner is dropped.

pub(crate) mod extstore;
pub(crate) mod fio;
mod page_cache;
mod process;
mod server;
pub(crate) mod windrow;

pub(crate) use page_cache::Evictor;
pub(crate) use server::Server;
