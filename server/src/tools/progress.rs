//! A progress bar on standard error, shown only on a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 1000;

/// Runs `work`, which reports the share of it that is done, from 0 to 1.
pub fn with_bar<T>(label: &'static str, work: impl FnOnce(&mut dyn FnMut(f64)) -> T) -> T {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left");
    let bar = ProgressBar::new(STEPS)
        .with_style(style.expect("the template is valid"))
        .with_message(label);
    let outcome = work(&mut |done| bar.set_position((done * STEPS as f64) as u64));
    bar.finish_and_clear();
    outcome
}

/// A bar that counts up to `total`, or a bare count if that is unknown. It goes when it is dropped.
pub fn counter(label: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => {
            (ProgressBar::new(total), "{msg} {wide_bar} {human_pos} of {human_len}, {eta} left")
        }
        None => (ProgressBar::no_length(), "{msg} {human_pos}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_message(label)
        .with_finish(ProgressFinish::AndClear)
}
