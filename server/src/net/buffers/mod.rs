//! A connection's input and output buffers, the per-core pool that they are taken from, and the
//! budget that admits connections to it.

mod budget;
mod input;
mod output;
mod pool;

pub use budget::{Budget, Holding, Need};
pub use input::Input;
pub use output::Output;
pub use pool::BufferPool;
