//! Ctrl-C as an error, so that destructors end child processes and remove temporary files.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// The longest that any wait may go without calling [`check`].
pub(crate) const TICK: Duration = Duration::from_millis(100);

static RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub(crate) fn install() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, RAISED.clone()).context("cannot handle signals")?;
    }
    Ok(())
}

pub(crate) fn check() -> Result<()> {
    ensure!(!RAISED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

pub(crate) fn sleep(duration: Duration) -> Result<()> {
    let start = Instant::now();
    while let Some(left) = duration.checked_sub(start.elapsed()) {
        std::thread::sleep(left.min(TICK));
        check()?;
    }
    Ok(())
}

/// Asks `probe` every two milliseconds until it has an answer. `None` means that time ran out.
pub(crate) fn wait_for<T>(
    timeout: Duration,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let answer = probe()?;
        if answer.is_some() || start.elapsed() > timeout {
            return Ok(answer);
        }
        sleep(Duration::from_millis(2))?;
    }
}
