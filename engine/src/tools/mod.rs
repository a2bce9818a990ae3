//! Work on a stopped store: formatting, resizing, encrypting, erasing, checking and describing it.
//!
//! [`check()`] and [`inspect()`] change nothing. They run the real recovery with its writes withheld,
//! so they and the next start cannot disagree on where each log ends or on what is live.

mod audit;
mod check;
mod encrypt;
mod erase;
mod findings;
mod format;
mod inspect;
mod offline_store;
mod read_only;
mod resize;

pub use check::check;
#[cfg(test)]
pub(crate) use check::check_on;
pub use encrypt::encrypt;
#[cfg(test)]
pub(crate) use encrypt::encrypt_on;
pub use erase::{Erased, erase};
pub use findings::{Cost, Damage, FINDINGS_MAX, Finding, Verdict};
pub use format::format;
pub use inspect::{Bucket, DriveReport, Inspection, Left, inspect};
pub use resize::{Resize, resize_and_open};
