//! Looks at a stopped store, and changes nothing.
//!
//! ```text
//!   shield.rs ──► subject.rs ──┬─► check.rs ──► audit.rs ──► findings.rs
//!   no write      the real     │   roots, logs  one segment
//!   gets through  recovery     └─► inspect.rs
//! ```
//!
//! Recovery alone decides where each log ends and what is live, so these tools and the next start
//! cannot disagree.

mod audit;
mod check;
mod findings;
mod inspect;
mod shield;
mod subject;

pub use check::check;
#[cfg(test)]
pub(crate) use check::check_on;
pub use findings::{Cost, Damage, FINDINGS_MAX, Finding, Verdict};
pub use inspect::{Bucket, DriveReport, Inspection, Left, inspect};
