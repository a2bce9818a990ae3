//! Decides whether a read that has failed is tried again, and when.
//!
//! Most errors pass: a controller resets, a path fails over, a target is busy. What follows from
//! giving up does not pass, so the store's own reads wait far longer than a client's.

use std::io;

use super::Class;
use crate::base::config::Config;
use crate::base::failpoint::{Failpoint, is_enabled};
use crate::device::is_media_error;

/// The pause after each of a read's first failures.
const PAUSES_US: [u64; 3] = [2_000, 20_000, 200_000];
/// The pause after each later one, and between looks at a drive that is disconnected.
const LONG_PAUSE_US: u64 = 250_000;
/// How long the store's own reads are tried, if keys may be lost and if none may.
const PATIENCE_US: u64 = 5_000_000;
const STRICT_PATIENCE_US: u64 = 30_000_000;
/// An error that has lasted is met again by the smaller reads that narrow it down. For this long
/// they get only the first pauses.
const KNOWN_BAD_US: u64 = 60_000_000;

/// What an unreadable record may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tolerance {
    /// Its key.
    Lenient,
    /// Nothing, unless the drive says that the data is gone.
    Strict,
}

impl Tolerance {
    pub fn of(config: &Config) -> Self {
        if config.evict || config.accept_damage { Self::Lenient } else { Self::Strict }
    }

    /// Whether a record that gives this error may be dropped.
    pub fn accepts(self, cause: &io::Error) -> bool {
        cause.kind() != io::ErrorKind::NotConnected
            && (self == Self::Lenient || is_media_error(cause))
    }
}

pub(super) enum Verdict {
    RetryAt(u64),
    /// The error goes to whoever asked.
    Report,
    /// Reporting it would cost a key that may not be lost.
    FailDrive,
}

/// How a read has fared so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Failures {
    count: usize,
    first_at_us: u64,
}

pub(super) struct RetryPolicy {
    tolerance: Tolerance,
    known_bad_until_us: u64,
}

impl RetryPolicy {
    pub fn new(tolerance: Tolerance) -> Self {
        Self { tolerance, known_bad_until_us: 0 }
    }

    pub fn judge(
        &mut self,
        class: Class,
        cause: &io::Error,
        failures: &mut Failures,
        now_us: u64,
    ) -> Verdict {
        if cause.kind() == io::ErrorKind::NotConnected {
            *failures = Failures::default();
            return match class.is_for_client() {
                true => Verdict::Report,
                false => Verdict::RetryAt(now_us + LONG_PAUSE_US),
            };
        }
        if failures.count == 0 {
            failures.first_at_us = now_us;
        }
        failures.count += 1;
        match (class, PAUSES_US.get(failures.count - 1)) {
            (Class::Probe, _) => Verdict::Report,
            (_, Some(pause_us)) => Verdict::RetryAt(now_us + pause_us),
            (Class::Background, None) if !is_enabled(Failpoint::ReadErrorTakenForDamage) => {
                self.persevere(cause, now_us.saturating_sub(failures.first_at_us), now_us)
            }
            (_, None) => Verdict::Report,
        }
    }

    fn persevere(&mut self, cause: &io::Error, failing_us: u64, now_us: u64) -> Verdict {
        let is_accepted = self.tolerance.accepts(cause);
        let patience_us = match self.tolerance {
            _ if is_accepted && now_us < self.known_bad_until_us => return Verdict::Report,
            Tolerance::Lenient => PATIENCE_US,
            Tolerance::Strict => STRICT_PATIENCE_US,
        };
        if failing_us < patience_us {
            Verdict::RetryAt(now_us + LONG_PAUSE_US)
        } else if is_accepted {
            self.known_bad_until_us = now_us + KNOWN_BAD_US;
            Verdict::Report
        } else {
            Verdict::FailDrive
        }
    }
}
