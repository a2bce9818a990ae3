//! The engine's two public interfaces: the non-blocking [`store::Store`] and [`worker::Worker`], and
//! the blocking [`db::Db`] on top of those.

pub mod db;
pub mod marks;
mod reserved;
pub mod store;
#[cfg(test)]
mod tests;
pub mod worker;
