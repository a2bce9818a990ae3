//! The log, on standard error.

use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::Registry;
use tracing_subscriber::reload::{Handle, Layer};
use tracing_subscriber::util::SubscriberInitExt;

static LEVEL: OnceLock<Handle<LevelFilter, Registry>> = OnceLock::new();

pub fn start(verbosity: u8) {
    let (filter, handle) = Layer::new(level(verbosity.into()));
    let lines =
        fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    Registry::default().with(filter).with(lines).init();
    LEVEL.get_or_init(|| handle);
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
