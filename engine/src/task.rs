//! Background work, written as `async` functions and run without a runtime.
//!
//! A core polls each of its few tasks on every turn, so no waker is needed: a task that waits
//! only has to make sure that the core will not sleep through what it waits for.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

pub(crate) type Task<T = ()> = Pin<Box<dyn Future<Output = T>>>;

/// Runs a task as far as it can go.
pub(crate) fn step<T>(task: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    task.poll(&mut Context::from_waker(Waker::noop()))
}

/// Waits until `check` gives a value.
pub(crate) async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| check().map_or(Poll::Pending, Poll::Ready)).await
}
