//! The commands that read one key: `get`, `gat`, `touch`, `mg`, `me` and their variants.

use std::task::Poll;

use windrow_engine::nonblocking::{
    Attributes, Body, Change, INLINE_BYTES_MAX, Item, LargeReader, Lookup, Lost, Refusal, Value,
};

use super::item::{LEASED, STALE};
use super::{Call, FRAMING_BYTES, Halt, Step, Stop};
use crate::protocol::{Command, Dialect, Exptime, Lease, Metadata, Reply, Retrieval, Span};

/// A large value up to this size is read whole before any of it is sent, if memory allows, so
/// that a lost chunk is a miss. A longer one streams, and a lost chunk closes the connection.
const WITHHELD_BYTES_MAX: u64 = 1 << 20;

impl Call<'_, '_> {
    /// Answers a read that changes nothing, unless its value is large or its reply must wait for
    /// memory. Returns whether it has. Most requests end here.
    #[inline(always)]
    pub(super) fn get_at_once(&mut self, step: &mut Step) -> Result<bool, Halt> {
        let (request, Some(lookup)) = (&step.request, &mut step.lookup) else { return Ok(false) };
        let Command::Get { key, how } = &request.command else { return Ok(false) };
        if !how.is_plain() || self.transfer.is_some() {
            return Ok(false);
        }
        if !self.cx.worker.resolve(lookup, key.of(self.input.bytes())) {
            return Err(Halt::Read);
        }
        let item = lookup.item();
        let value = match item {
            Some(Item { value: Value::Bytes(value), .. }) => value,
            None if matches!(request.dialect, Dialect::Text { .. }) && !lookup.is_withheld() => &[],
            _ => return Ok(false),
        };
        if !self.grants(self.output.filling.len() + value.len() + FRAMING_BYTES) {
            return Ok(false);
        }
        self.count_read(how, item.is_some(), lookup.is_from_hot_cache());
        let metadata = |call: &Self, item: Item<'_>| {
            call.metadata(Some(&item), &item.attributes(), item.cas, value.len() as u64)
        };
        if let Some(item) = item {
            let metadata = metadata(self, item);
            self.output.reserve(value.len() + FRAMING_BYTES, self.cx.buffers);
            request.write_hit(&mut self.output.filling, self.input.bytes(), *key, metadata, value);
        }
        if self.is_sampled(lookup) {
            self.observe_read(lookup, *key, how, lookup.item().map(|item| metadata(self, item)));
        }
        Ok(true)
    }

    /// Writes a hit straight to the output. Any other reply is returned.
    pub(super) fn get(
        &mut self,
        step: &mut Step,
        key: Span,
        how: Retrieval,
    ) -> Result<Option<Reply>, Stop> {
        let hit = self.transfer.is_some() || self.start_reply(step, key, how)?;
        if let Some(lookup) = &step.lookup {
            step.is_from_hot_cache = lookup.is_from_hot_cache();
        }
        if self.transfer.is_some() {
            self.stream_value(step, how)?;
        }
        self.count_read(&how, hit, step.is_from_hot_cache);
        if let Some(lookup) = step.lookup.as_ref().filter(|lookup| !hit && self.is_sampled(lookup))
        {
            self.observe_read(lookup, key, &how, None);
        }
        Ok((!hit).then_some(Reply::Miss))
    }

    #[inline(always)]
    fn count_read(&self, how: &Retrieval, hit: bool, is_from_hot_cache: bool) {
        let counters = self.cx.counters;
        let (asked, hits, misses) = match how.touch {
            None => (&counters.cmd_get, &counters.get_hits, &counters.get_misses),
            Some(_) => (&counters.cmd_touch, &counters.touch_hits, &counters.touch_misses),
        };
        asked.add(1);
        if hit { hits } else { misses }.add(1);
        match how.touch {
            Some(_) if how.without_value => return,
            Some(_) => if hit { &counters.gat_hits } else { &counters.gat_misses }.add(1),
            None => {}
        }
        counters.hot_cache_hits.add((hit && is_from_hot_cache).into());
    }

    pub(super) fn describe(&mut self, step: &mut Step) -> Result<Reply, Stop> {
        let Some(item) = self.resolve(step)?.item() else { return Ok(Reply::Miss) };
        let metadata =
            self.metadata(Some(&item), &item.attributes(), item.cas, item.value.size_bytes());
        Ok(Reply::Hit { metadata, value_follows: false })
    }

    /// Writes a hit, or only its header if the value is large. Returns false for a miss.
    fn start_reply(&mut self, step: &mut Step, key: Span, how: Retrieval) -> Result<bool, Stop> {
        let lost = step.lost.as_deref().copied();
        let is_lost =
            |item: &Item<'_>| matches!(item.value, Value::Large(large) if Some(large) == lost);
        let unless_cas = how.unless_cas.filter(|_| self.cx.instance.limits.cas);
        let wanted = |item: &Item<'_>| !how.without_value && unless_cas != Some(item.cas);
        let found = self.resolve(step)?.item().filter(|item| !is_lost(item));
        let found = found.map(|item| wanted(&item).then(|| item.value.size_bytes()));
        let value_bytes = found.flatten().unwrap_or(0);
        let reply_bytes = value_bytes.min(INLINE_BYTES_MAX as u64) as usize + FRAMING_BYTES;
        self.await_memory(step, self.output.filling.len() + reply_bytes)?;

        let (request, lookup) = (&step.request, step.lookup.as_ref().expect("it was resolved"));
        let changes = how.touch.is_some() || how.vivify.is_some();
        let is_in_a_list = !how.without_value && matches!(request.dialect, Dialect::Text { .. });
        let (metadata, value) = match (lookup.item().filter(|_| found.is_some()), how.vivify) {
            (None, _) if lookup.is_inconclusive() && changes => {
                return self.refuse_read(Refusal::Failed, how, is_in_a_list);
            }
            // The miss says that the item is gone for good, but its removal may not be durable yet.
            // A hidden item must not come back without the touch that has missed it.
            (None, None) if self.expires_at_once(how) || (changes && lookup.is_withheld()) => {
                return match self.commit(lookup, key, Change::Delete) {
                    Err(Refusal::Full | Refusal::Failed) => {
                        self.refuse_read(Refusal::Failed, how, is_in_a_list)
                    }
                    deleted => Ok(deleted.map(|_| false)?),
                };
            }
            (None, None) => return Ok(false),
            (None, Some(exptime)) => {
                let metadata = self.vivify(lookup, key, exptime, how)?;
                let is_wanted = !how.without_value && unless_cas != Some(metadata.cas);
                (metadata, is_wanted.then_some(Value::Bytes(&[])))
            }
            (Some(item), _) => match self.apply_touch_and_lease(lookup, key, &item, how) {
                Err(refusal @ (Refusal::Full | Refusal::Failed)) => {
                    return self.refuse_read(refusal, how, is_in_a_list);
                }
                metadata => (metadata?, wanted(&item).then_some(item.value)),
            },
        };

        if self.is_notable(lookup, metadata.value_bytes) {
            self.observe_read(lookup, key, &how, Some(metadata));
        }

        let whole_bytes = value_bytes as usize + FRAMING_BYTES;
        let withheld = matches!(value, Some(Value::Large(_)))
            && value_bytes <= WITHHELD_BYTES_MAX
            && self.cx.buffers.budget.can_spare(whole_bytes);
        self.output.reserve(if withheld { whole_bytes } else { reply_bytes }, self.cx.buffers);
        if withheld {
            self.output.withhold();
        }
        let (out, bytes) = (&mut self.output.filling, self.input.bytes());
        match value {
            None => request.write_reply(out, bytes, Reply::Hit { metadata, value_follows: false }),
            Some(Value::Bytes(value)) => request.write_hit(out, bytes, key, metadata, value),
            Some(Value::Large(large)) => {
                request.write_reply(out, bytes, Reply::Hit { metadata, value_follows: true });
                let reader = LargeReader::new(large, self.token);
                self.transfer.get_or_insert_default().outgoing = Some(reader);
            }
        }
        Ok(true)
    }

    /// Answers a read whose side effect cannot be applied. A text client cannot parse an error
    /// inside a list of values, so it gets a miss instead. But if the read was to expire the item, a
    /// miss would say that the item is gone for good, so the connection is closed.
    fn refuse_read(
        &self,
        refusal: Refusal,
        how: Retrieval,
        is_in_a_list: bool,
    ) -> Result<bool, Stop> {
        match (is_in_a_list, self.expires_at_once(how)) {
            (false, _) => Err(refusal.into()),
            (true, true) => Err(Halt::Broken.into()),
            (true, false) => Ok(false),
        }
    }

    fn expires_at_once(&self, how: Retrieval) -> bool {
        how.touch.is_some_and(|time| self.cx.worker.seconds_left(self.expiry(time)) == Some(0))
    }

    /// Applies the read's side effects: a new expiry, or taking the lease. A plain read writes
    /// nothing.
    fn apply_touch_and_lease(
        &mut self,
        lookup: &Lookup,
        key: Span,
        item: &Item<'_>,
        how: Retrieval,
    ) -> Result<Metadata, Refusal> {
        let mut now =
            Attributes { expiry: self.expiry_or(how.touch, item.expiry), ..item.attributes() };
        let mut lease = Lease::default();
        if how.sees_lease {
            (lease.stale, lease.taken) = (item.marks & STALE != 0, item.marks & LEASED != 0);
        }
        if how.leases {
            let left = |expiry| self.cx.worker.seconds_left(expiry);
            let judged = left(if how.recache_after_touch { now.expiry } else { item.expiry });
            let threshold = how.recache.and_then(|exptime| left(self.expiry(exptime)));
            let is_due =
                judged.zip(threshold).is_some_and(|(judged, threshold)| judged < threshold);

            lease.won = !lease.taken && (lease.stale || is_due);
            now.marks |= if lease.won { LEASED } else { 0 };
        }
        if how.touch.is_some() || lease.won {
            self.commit(lookup, key, Change::Amend(now))?;
        }
        Ok(Metadata { lease, ..self.metadata(Some(item), &now, item.cas, item.value.size_bytes()) })
    }

    /// Creates an empty item on a miss (memcached's autovivify), and gives this client its lease.
    fn vivify(
        &mut self,
        lookup: &Lookup,
        key: Span,
        exptime: Exptime,
        how: Retrieval,
    ) -> Result<Metadata, Refusal> {
        let new = Attributes {
            marks: LEASED,
            cas: how.new_cas,
            ..Attributes::new(0, self.expiry(exptime))
        };
        let cas = self.commit(lookup, key, Change::Store(new, Body::Bytes(&[])))?;
        Ok(Metadata {
            lease: Lease { won: true, ..Lease::default() },
            ..self.metadata(None, &new, cas, 0)
        })
    }

    /// Copies a large value's chunks to the output, until it ends or the step must wait.
    fn stream_value(&mut self, step: &mut Step, how: Retrieval) -> Result<(), Stop> {
        let end = step.request.value_end();
        step.lookup = None;
        if !self.output.is_withholding() && !self.grants(INLINE_BYTES_MAX + FRAMING_BYTES) {
            return Err(Halt::Memory.into());
        }
        loop {
            let transfer = self.transfer.as_mut().and_then(|transfer| transfer.outgoing.as_mut());
            let reader = transfer.expect("the value was started");
            reader
                .set_read_ahead(self.output.is_withholding() || !self.cx.buffers.budget.is_busy());
            match self.cx.worker.read_large(reader) {
                Poll::Pending => return Err(Halt::Read.into()),
                Poll::Ready(Ok([])) => {
                    self.output.filling.extend_from_slice(end);
                    self.output.confirm();
                    return Ok(());
                }
                Poll::Ready(Ok(bytes)) => {
                    self.output.reserve(bytes.len() + end.len(), self.cx.buffers);
                    self.output.filling.extend_from_slice(bytes);
                    reader.advance();
                    self.await_output()?;
                }
                // A chunk is lost. Start over, which gives a miss unless the key has a newer value.
                Poll::Ready(Err(lost)) => {
                    if !self.output.retract() {
                        return Err(Halt::Broken.into());
                    }
                    step.lost = Some(Box::new(reader.large()));
                    *self.transfer = None;
                    // A value that may be readable later must not be replaced by an empty one.
                    let is_at_risk = lost == Lost::ForNow && how.vivify.is_some();
                    return Err(if is_at_risk { Refusal::Failed.into() } else { Stop::Retry });
                }
            }
        }
    }
}
