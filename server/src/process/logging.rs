//! The log, on standard error.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::Registry;
use tracing_subscriber::reload::{Handle, Layer};
use tracing_subscriber::util::SubscriberInitExt;

use super::log_queue::LogQueue;

static LEVEL: OnceLock<Handle<LevelFilter, Registry>> = OnceLock::new();
static QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// Takes one whole line at each write.
struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match QUEUE.get() {
            Some(queue) => queue.push(line),
            None => io::stderr().write_all(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start(verbosity: u8) {
    let (filter, handle) = Layer::new(level(verbosity.into()));
    let lines = fmt::layer().with_writer(|| Lines).with_target(false).log_internal_errors(false);
    Registry::default().with(filter).with(lines).init();
    LEVEL.get_or_init(|| handle);
}

/// From now on, a thread that logs does not wait for the line to be written. The process must
/// [`flush`] before it exits.
pub fn write_in_background() -> io::Result<()> {
    let queue = LogQueue::start(io::stderr())?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub fn flush() {
    flush_within(Duration::from_secs(5));
}

pub fn flush_within(timeout: Duration) {
    QUEUE.get().inspect(|queue| queue.flush(timeout));
}

/// What the `verbosity` command does.
pub fn set_verbosity(verbosity: u32) {
    if let Some(handle) = LEVEL.get() {
        // This fails only if the subscriber is gone.
        let _ = handle.reload(level(verbosity));
    }
}

/// The least verbosity that logs what is logged now.
pub fn verbosity() -> u32 {
    let current = LEVEL.get().and_then(Handle::clone_current);
    (0..=2).find(|&verbosity| Some(level(verbosity)) == current).unwrap_or(0)
}

fn level(verbosity: u32) -> LevelFilter {
    match verbosity {
        0 => LevelFilter::INFO,
        1 => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    }
}
