//! A connection's input and output buffers, and the per-core pool that they are taken from.

mod input;
mod output;
mod pool;

pub use input::Input;
pub use output::Output;
pub use pool::BufferPool;
