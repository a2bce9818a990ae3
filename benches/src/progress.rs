//! Progress on standard error, shown only when that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that runs from 0 to 1, and clears itself when dropped.
pub(crate) struct Progress(ProgressBar);

const STEPS: u64 = 1000;

impl Progress {
    pub fn new(label: &str) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {elapsed}")
            .expect("a valid template");
        let bar = ProgressBar::new(STEPS).with_style(style).with_prefix(label.to_owned());
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn hidden() -> Self {
        Self(ProgressBar::hidden())
    }

    pub fn show(&self, share: f64) {
        self.0.set_position((share.min(1.0) * STEPS as f64) as u64);
    }
}
