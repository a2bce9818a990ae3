//! The changes that carry no value: `incr`, `decr`, `touch`, `delete` and `flush_all`.

use windrow_engine::{Body, Change, Value};

use super::{Call, Step, Stop};
use crate::protocol::text::unsigned;
use crate::protocol::{Exptime, Fault, Reply, Span};

impl Call<'_, '_> {
    pub(super) fn arithmetic(
        &mut self,
        step: &mut Step,
        key: Span,
        delta: u64,
        increment: bool,
    ) -> Result<Reply, Stop> {
        let counters = self.cx.counters;
        let (hits, misses) = match increment {
            true => (&counters.incr_hits, &counters.incr_misses),
            false => (&counters.decr_hits, &counters.decr_misses),
        };
        let lookup = self.resolve(step)?;
        let Some(item) = lookup.item() else {
            misses.add(1);
            return Ok(Reply::NotFound);
        };
        let Value::Bytes(old) = item.value else { return Err(Stop::Fault(Fault::NotNumeric)) };
        let number = unsigned(old).ok_or(Stop::Fault(Fault::NotNumeric))?;
        let number =
            if increment { number.wrapping_add(delta) } else { number.saturating_sub(delta) };

        let mut digits = itoa::Buffer::new();
        let mut value = digits.format(number).as_bytes();
        // memcached changes a number in place, so one that shrinks is padded with spaces.
        let mut padded = Vec::new();
        if value.len() < old.len() {
            padded.extend_from_slice(value);
            padded.resize(old.len(), b' ');
            value = &padded;
        }
        let change =
            Change::Store { flags: item.flags, expiry: item.expiry, body: Body::Bytes(value) };
        self.commit(lookup, key, change)?;
        hits.add(1);
        Ok(Reply::Number(number))
    }

    pub(super) fn touch(
        &mut self,
        step: &mut Step,
        key: Span,
        exptime: Exptime,
    ) -> Result<Reply, Stop> {
        let lookup = self.resolve(step)?;
        let found = lookup.item().is_some();
        if found {
            self.commit(lookup, key, Change::Touch(self.expiry(exptime)))?;
        }
        let counters = self.cx.counters;
        counters.cmd_touch.add(1);
        if found { &counters.touch_hits } else { &counters.touch_misses }.add(1);
        Ok(if found { Reply::Touched } else { Reply::NotFound })
    }

    /// A delete that misses is committed too: the key must stay gone after a crash.
    pub(super) fn delete(&mut self, step: &mut Step, key: Span) -> Result<Reply, Stop> {
        let lookup = self.resolve(step)?;
        self.commit(lookup, key, Change::Delete)?;
        let (counters, found) = (self.cx.counters, lookup.item().is_some());
        if found { &counters.delete_hits } else { &counters.delete_misses }.add(1);
        Ok(if found { Reply::Deleted } else { Reply::NotFound })
    }

    pub(super) fn flush_all(&mut self, delay: Exptime) -> Result<Reply, Stop> {
        let at = if delay == Exptime(0) { self.cx.worker.expiry_in(0) } else { self.expiry(delay) };
        self.cx.counters.cmd_flush.add(1);
        self.cx.worker.clear(at, &mut self.output.barrier)?;
        Ok(Reply::Ok)
    }
}
