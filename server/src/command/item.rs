//! Converts expiry times, CAS values and metadata between the engine's form and the protocols'.

use windrow_engine::nonblocking::{Attributes, Expiry, Item};

use super::Call;
use crate::protocol::{Exptime, Metadata};

/// Marks that are stored with an item: its value is out of date, and a client has been told to
/// refresh it.
pub(super) const STALE: u8 = 1;
pub(super) const LEASED: u8 = 2;

/// A longer expiry is a Unix time.
const RELATIVE_SECONDS_MAX: i64 = 30 * 24 * 60 * 60;

impl Call<'_, '_> {
    pub(super) fn expiry(&self, Exptime(exptime): Exptime) -> Expiry {
        match exptime {
            0 => Expiry::NEVER,
            ..=RELATIVE_SECONDS_MAX => self.cx.worker.expiry_in(exptime),
            _ => self.cx.worker.expiry_at(exptime),
        }
    }

    /// The expiry of an item after a command that may give it a new one.
    pub(super) fn expiry_or(&self, touch: Option<Exptime>, old: Expiry) -> Expiry {
        touch.map_or(old, |exptime| self.expiry(exptime))
    }

    /// A CAS as clients see it.
    pub(super) fn visible_cas(&self, cas: u64) -> u64 {
        if self.cx.instance.limits.cas { cas } else { 0 }
    }

    /// The metadata to report for an item. `before` is the item that the command found, and `now`
    /// and `cas` are what it left.
    #[inline(always)]
    pub(super) fn metadata(
        &self,
        before: Option<&Item<'_>>,
        now: &Attributes,
        cas: u64,
        value_bytes: u64,
    ) -> Metadata {
        Metadata {
            flags: now.flags,
            cas: self.visible_cas(cas),
            value_bytes,
            seconds_left: self.cx.worker.seconds_left(now.expiry),
            seconds_left_before: before.and_then(|item| self.cx.worker.seconds_left(item.expiry)),
            created: before.is_none(),
            was_read: before.is_some_and(|item| item.reads > 0),
            age_seconds: before.map_or(0, |item| item.age_seconds),
            ..Metadata::default()
        }
    }
}
