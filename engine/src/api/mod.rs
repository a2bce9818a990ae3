//! The engine's two public interfaces: the non-blocking [`store::Store`] and [`worker::Worker`], and
//! the blocking [`db::Db`] on top of those.

#[cfg(test)]
mod clock_tests;
pub mod db;
pub mod store;
pub mod worker;
