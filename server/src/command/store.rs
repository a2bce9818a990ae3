//! The commands that store a value: `set`, `add`, `append`, `cas`, `ms` and their variants.

use windrow_engine::nonblocking::{
    Attributes, Body, Change, INLINE_BYTES_MAX, Item, Lookup, Refusal, Value,
};

use super::item::{LEASED, STALE};
use super::join::Join;
use super::{Call, Halt, Step, Stop, Transfer};
use crate::protocol::{Fault, Payload, Reply, Storage, StoreMode, item_bytes};

impl Call<'_, '_> {
    pub(super) fn store(&mut self, step: &mut Step, storage: Storage) -> Result<Reply, Stop> {
        let refused = match storage.payload {
            Payload::Inline(_) => self.transfer.as_ref().and_then(|transfer| transfer.refused),
            Payload::Streamed(bytes) => self.receive_value(step, storage, bytes)?,
            Payload::TooLarge(_) => Some(Fault::TooLarge),
        };
        let counters = self.cx.counters;
        let fault = match refused
            .map_or_else(|| self.decide(step, storage), |fault| Err(Stop::Fault(fault)))
        {
            Ok(reply) => {
                counters.cmd_set.add(1);
                return Ok(reply);
            }
            Err(Stop::Fault(fault @ (Fault::TooLarge | Fault::OutOfMemory))) => fault,
            Err(stop) => return Err(stop),
        };
        // The client meant to replace the value, so the old one must not be served again. But a
        // store that evicts nothing must not lose a value only because it is full.
        let keeps_old = fault == Fault::OutOfMemory && !self.cx.instance.limits.evict;
        if storage.drops_old && !keeps_old {
            self.transfer.get_or_insert_default().refused = Some(fault);
            let lookup = self.resolve(step)?;
            self.commit(lookup, storage.key, Change::Delete)?;
        }
        if fault == Fault::TooLarge {
            &counters.store_too_large
        } else {
            &counters.store_no_memory
        }
        .add(1);
        Err(Stop::Fault(fault))
    }

    /// Moves a streamed value from the input to the log. If the value is refused, returns the
    /// reason, after skipping the rest of it so that the next request can be parsed.
    fn receive_value(
        &mut self,
        step: &mut Step,
        storage: Storage,
        bytes: u32,
    ) -> Result<Option<Fault>, Stop> {
        let (worker, at, end) = (self.cx.worker, step.request_bytes, step.request.value_end());
        let refusal = |refusal: Refusal| match Stop::from(refusal) {
            Stop::Fault(fault) => Ok(Some(fault)),
            stop => Err(stop),
        };
        if self.transfer.is_none() {
            let key = storage.key.of(self.input.bytes());
            let mut upload = worker.begin_upload(self.cx.session.key_space(), key, bytes.into());
            // A full store still has room for a value that replaces one as large.
            if matches!(upload, Err(Refusal::Full))
                && matches!(storage.mode, StoreMode::Set | StoreMode::Replace | StoreMode::Cas)
            {
                upload = worker.begin_replacement(self.resolve(step)?, bytes.into());
            }
            let refused = upload.as_ref().err().map_or(Ok(None), |&cause| refusal(cause))?;
            let incoming_bytes = bytes as usize + end.len();
            let transfer =
                Transfer { upload: upload.ok(), incoming_bytes, refused, ..Transfer::default() };
            *self.transfer = Some(Box::new(transfer));
        }
        let transfer = self.transfer.as_mut().expect("just made");
        while transfer.incoming_bytes > 0 {
            let arrived = &self.input.bytes()[at..];
            let value_left = transfer.incoming_bytes - end.len();
            let len = match &transfer.upload {
                _ if value_left == 0 => end.len(),
                Some(upload) => upload.wants_bytes(),
                None => value_left.min(arrived.len().max(1)),
            };
            let piece = arrived.get(..len).ok_or(Halt::Input(at + len))?;
            if value_left == 0 {
                transfer.refused = transfer.refused.or((piece != end).then_some(Fault::BadChunk));
            } else if let Some(Err(cause)) =
                transfer.upload.as_mut().map(|upload| worker.upload(upload, piece))
            {
                (transfer.refused, transfer.upload) = (refusal(cause)?, None);
            }
            self.input.cut(at, len);
            transfer.incoming_bytes -= len;
        }
        Ok(transfer.refused)
    }

    fn decide(&mut self, step: &mut Step, storage: Storage) -> Result<Reply, Stop> {
        let lookup = match storage.mode {
            StoreMode::Set => self.resolve(step)?,
            _ => self.resolve_conclusively(step)?,
        };
        let old_bytes = lookup.item().map(|item| item.value.size_bytes());
        let extends = matches!(storage.mode, StoreMode::Append | StoreMode::Prepend);
        let joins = extends
            && old_bytes
                .is_some_and(|old| old + storage.payload.size_bytes() > INLINE_BYTES_MAX as u64);
        if joins && self.transfer.as_ref().is_none_or(|transfer| transfer.join.is_none()) {
            self.await_memory(step, Join::MEMORY_BYTES)?;
        }
        let lookup = step.lookup.as_mut().expect("it was resolved");
        if joins {
            lookup.detach();
        }
        let counters = self.cx.counters;
        let item = lookup.item();
        let mut new = Attributes {
            cas: storage.new_cas,
            ..Attributes::new(storage.flags, self.expiry(storage.exptime))
        };
        let matches =
            |item: &Item<'_>| storage.cas != 0 && storage.cas == self.visible_cas(item.cas);
        match (storage.mode, &item) {
            (StoreMode::Add, Some(_)) | (StoreMode::Replace, None) => return Ok(Reply::NotStored),
            (_, None) if extends && !storage.vivify => return Ok(Reply::NotStored),
            (_, Some(item)) if extends && storage.cas != 0 && !matches(item) => {
                return Ok(Reply::Exists);
            }
            (_, Some(item)) if extends => return self.extend(lookup, item, storage),
            (StoreMode::Cas, None) => {
                counters.cas_misses.add(1);
                return Ok(Reply::NotFound);
            }
            (StoreMode::Cas, Some(item)) if !matches(item) => {
                if !storage.accepts_stale || !(1..self.visible_cas(item.cas)).contains(&storage.cas)
                {
                    counters.cas_badval.add(1);
                    return Ok(Reply::Exists);
                }
                (new.expiry, new.marks) = (item.expiry, STALE | item.marks & LEASED);
            }
            _ => {}
        }
        let request = self.input.bytes();
        let change = Change::Store(new, body(storage, request, self.transfer));
        let cas = self.cx.worker.commit(
            lookup,
            storage.key.of(request),
            change,
            &mut self.output.barrier,
        )?;
        counters.cas_hits.add((storage.mode == StoreMode::Cas).into());
        Ok(Reply::Stored(self.metadata(None, &new, cas, storage.payload.size_bytes())))
    }

    /// Appends or prepends. The item keeps its flags and its expiry.
    fn extend(
        &mut self,
        lookup: &Lookup,
        item: &Item<'_>,
        storage: Storage,
    ) -> Result<Reply, Stop> {
        let (worker, request) = (self.cx.worker, self.input.bytes());
        let key = storage.key.of(request);
        let transfer = self.transfer.get_or_insert_default();
        let addition = match storage.payload {
            Payload::Inline(value) => Value::Bytes(value.of(request)),
            _ => Value::Large(transfer.upload.as_ref().expect("the value has come").large()),
        };
        let value_bytes = item.value.size_bytes() + addition.size_bytes();
        if item_bytes(key.len(), item.flags, value_bytes) > self.cx.instance.limits.item_bytes {
            return Ok(Reply::NotStored);
        }
        let parts = if storage.mode == StoreMode::Append {
            [item.value, addition]
        } else {
            [addition, item.value]
        };

        let joined;
        let body = match parts {
            [Value::Bytes(first), Value::Bytes(second)]
                if value_bytes <= INLINE_BYTES_MAX as u64 =>
            {
                joined = [first, second].concat();
                Body::Bytes(&joined)
            }
            _ => {
                if transfer.join.as_ref().is_none_or(|join| !join.is_for(item.value)) {
                    transfer.join = None;
                    let upload = match storage.mode {
                        StoreMode::Append => worker.begin_append(lookup, value_bytes)?,
                        _ => worker.begin_replacement(lookup, value_bytes)?,
                    };
                    transfer.join = Some(Join::new(upload, item.value));
                }
                match transfer.join.as_mut().expect("just made").run(worker, parts, self.token)? {
                    Some(upload) => Body::Upload(upload),
                    None => return Ok(Reply::NotStored),
                }
            }
        };
        let new = Attributes { cas: storage.new_cas, ..Attributes::new(item.flags, item.expiry) };
        let cas = worker.commit(lookup, key, Change::Store(new, body), &mut self.output.barrier)?;
        Ok(Reply::Stored(self.metadata(None, &new, cas, value_bytes)))
    }
}

fn body<'a>(storage: Storage, request: &'a [u8], transfer: &'a Option<Box<Transfer>>) -> Body<'a> {
    match storage.payload {
        Payload::Inline(value) => Body::Bytes(value.of(request)),
        _ => Body::Upload(
            transfer.as_ref().and_then(|all| all.upload.as_ref()).expect("the value has come"),
        ),
    }
}
