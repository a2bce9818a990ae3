//! The programs under test, each started as a child process that ends when its owner is dropped.

mod admin;
pub(crate) mod extstore;
pub(crate) mod fio;
pub(crate) mod kvrocks;
pub(crate) mod memcached;
pub(crate) mod memcaslap;
mod page_cache;
mod place;
mod process;
pub(crate) mod redis;
mod server;
#[cfg(feature = "spdk")]
pub(crate) mod spdk_perf;
pub(crate) mod windrow;

pub(crate) use admin::Admin;
pub(crate) use page_cache::{Evictor, open_all};
pub(crate) use place::Place;
pub(crate) use server::Server;
