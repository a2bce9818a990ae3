//! The changes that carry no value: arithmetic, deletion and `flush_all`.

use windrow_engine::nonblocking::{Attributes, Body, Change, Expiry, Refusal, Value};

use super::item::STALE;
use super::{Call, Step, Stop};
use crate::protocol::text::lenient_unsigned;
use crate::protocol::{Arithmetic, Deletion, Exptime, Fault, Reply};

impl Call<'_, '_> {
    pub(super) fn arithmetic(&mut self, step: &mut Step, asked: Arithmetic) -> Result<Reply, Stop> {
        let counters = self.cx.counters;
        let (hits, misses) = match asked.increment {
            true => (&counters.incr_hits, &counters.incr_misses),
            false => (&counters.decr_hits, &counters.decr_misses),
        };
        let lookup = &*self.resolve_conclusively(step)?;
        let item = lookup.item();
        let (number, old, mut new) = match (&item, asked.vivify) {
            (None, None) => {
                misses.add(1);
                return Ok(Reply::NotFound);
            }
            (None, Some((initial, exptime))) => {
                (initial, &[][..], Attributes::new(0, self.expiry(exptime)))
            }
            (Some(item), _) => {
                let old = if let Value::Bytes(old) = item.value { old } else { &[] };
                if item.value.size_bytes() > 0
                    && asked.cas != 0
                    && asked.cas != self.visible_cas(item.cas)
                {
                    return Ok(Reply::Exists);
                }
                let number = lenient_unsigned(old).ok_or(Stop::Fault(Fault::NotNumeric))?;
                let number = match asked.increment {
                    true => number.wrapping_add(asked.delta),
                    false => number.saturating_sub(asked.delta),
                };
                (number, old, Attributes::new(item.flags, self.expiry_or(asked.touch, item.expiry)))
            }
        };
        new.cas = asked.new_cas;

        let mut digits = itoa::Buffer::new();
        let mut value = digits.format(number).as_bytes();
        // memcached changes a number in place if it fits: the item keeps its marks, and one that
        // shrinks is padded with spaces.
        new.marks = item.as_ref().filter(|_| value.len() <= old.len()).map_or(0, |item| item.marks);
        let mut padded = Vec::new();
        if value.len() < old.len() {
            padded.extend_from_slice(value);
            padded.resize(old.len(), b' ');
            value = &padded;
        }
        let cas = self.commit(lookup, asked.key, Change::Store(new, Body::Bytes(value)))?;
        hits.add(item.is_some().into());
        Ok(Reply::Number {
            number,
            metadata: self.metadata(item.as_ref(), &new, cas, value.len() as u64),
        })
    }

    /// A delete that misses is committed too: the key must stay gone after a crash.
    pub(super) fn delete(&mut self, step: &mut Step, asked: Deletion) -> Result<Reply, Stop> {
        let (counters, lookup) = (self.cx.counters, &*self.resolve(step)?);
        let Some(item) = lookup.item() else {
            self.commit(lookup, asked.key, Change::Delete)?;
            counters.delete_misses.add(1);
            return Ok(Reply::NotFound);
        };
        if asked.cas.is_some_and(|cas| cas != self.visible_cas(item.cas)) {
            counters.delete_misses.add(1);
            return Ok(Reply::Exists);
        }
        let remnant = |flags, expiry| Attributes {
            marks: if asked.marks_stale { STALE } else { 0 },
            cas: asked.new_cas,
            invalidates: true,
            ..Attributes::new(flags, self.expiry_or(asked.touch, expiry))
        };
        let change = match asked.empties {
            Some(flags) => Change::Store(remnant(flags, Expiry::NEVER), Body::Bytes(&[])),
            None if asked.marks_stale => Change::Amend(remnant(item.flags, item.expiry)),
            None => Change::Delete,
        };
        self.commit(lookup, asked.key, change)?;
        counters.delete_hits.add((!asked.marks_stale).into());
        Ok(Reply::Deleted)
    }

    pub(super) fn flush_all(&mut self, delay: Option<Exptime>) -> Result<Reply, Stop> {
        let may_flush = self.cx.instance.limits.may_flush;
        let Some(delay) = delay.filter(|_| may_flush) else {
            self.cx.counters.cmd_flush.add(1);
            let fault = if may_flush { Fault::BadExptime } else { Fault::FlushForbidden };
            return Err(Stop::Fault(fault));
        };
        let at = if delay == Exptime(0) { self.cx.worker.expiry_in(0) } else { self.expiry(delay) };
        let cleared =
            self.cx.worker.clear(self.cx.session.key_space(), at, &mut self.output.barrier);
        self.cx.counters.cmd_flush.add((cleared != Err(Refusal::Busy)).into());
        cleared?;
        let (instance, seconds) = (self.cx.instance, self.cx.worker.seconds_left(at).unwrap_or(0));
        instance.traffic.note_flush(self.cx.session.key_space(), instance.store.seconds(), seconds);
        self.audit_flush(seconds);
        Ok(Reply::Ok)
    }
}
