//! Background work, written as `async` functions and run without a runtime.
//!
//! A core polls each of its few tasks on every turn, so no waker is needed: a task that waits
//! only has to make sure that the core will not sleep through what it waits for.

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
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

/// Waits until the task is next polled.
pub(crate) async fn next_turn() {
    let mut has_waited = false;
    until(|| std::mem::replace(&mut has_waited, true).then_some(())).await;
}

/// Runs `task` to its end, unless `interrupts` returns true first. The task is not polled after
/// that.
pub(crate) async fn unless<T>(
    mut interrupts: impl FnMut() -> bool,
    task: impl Future<Output = T>,
) -> Option<T> {
    let mut task = pin!(task);
    poll_fn(|_| if interrupts() { Poll::Ready(None) } else { step(task.as_mut()).map(Some) }).await
}

/// Runs `task` to its end, and polls `helper` too until either of them ends.
pub(crate) async fn alongside<T>(
    task: impl Future<Output = T>,
    helper: impl Future<Output = ()>,
) -> T {
    let (mut task, mut helper) = (pin!(task), Some(Box::pin(helper)));
    poll_fn(|_| {
        helper.take_if(|helper| step(helper.as_mut()).is_ready());
        step(task.as_mut())
    })
    .await
}
