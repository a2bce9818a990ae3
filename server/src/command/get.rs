//! `get`, `gets`, `gat` and `gats`, one key at a time.

use std::task::Poll;

use windrow_engine::{Change, INLINE_BYTES_MAX, LargeReader, Lost, Refusal, Value};

use super::{Call, Halt, Step, Stop};
use crate::protocol::text::{LINE_END, write_value_header};
use crate::protocol::{Retrieval, Span};

/// A large value up to this size is read whole before any of it is sent, if memory allows, so
/// that a lost chunk is a miss. A longer one streams, and a lost chunk closes the connection.
const WITHHELD_BYTES_MAX: u64 = 1 << 20;
/// A value's header, at most, and its line end.
const FRAMING_BYTES: usize = 320;

/// A large value that is being sent.
pub(super) struct Outgoing {
    reader: LargeReader,
    cas: u64,
    /// Where its reply starts in the output, while none of it has gone.
    withheld_from: Option<usize>,
}

impl Call<'_, '_> {
    pub(super) fn get(&mut self, step: &mut Step, key: Span, how: Retrieval) -> Result<(), Stop> {
        let hit = match self.transfer {
            None => self.start_value(step, key, how)?,
            Some(_) => true,
        };
        if self.transfer.is_some() {
            self.stream_value(step)?;
        }
        let counters = self.cx.counters;
        let (asked, hits, misses) = match how.touch {
            None => (&counters.cmd_get, &counters.get_hits, &counters.get_misses),
            Some(_) => (&counters.cmd_touch, &counters.touch_hits, &counters.touch_misses),
        };
        asked.add(1);
        if hit { hits } else { misses }.add(1);
        Ok(())
    }

    /// Writes the value, or the start of a large one. Returns whether there is one.
    fn start_value(&mut self, step: &mut Step, key: Span, how: Retrieval) -> Result<bool, Stop> {
        let lost_cas = step.lost_cas;
        let item = self.resolve(step)?.item().filter(|item| Some(item.cas) != lost_cas);
        let Some(value_bytes) = item.map(|item| item.value.size_bytes()) else { return Ok(false) };
        let reply_bytes = value_bytes.min(INLINE_BYTES_MAX as u64) as usize + FRAMING_BYTES;
        self.await_memory(step, reply_bytes)?;
        let lookup = step.lookup.as_ref().expect("it was resolved");
        let item = lookup.item().expect("it was found");
        if let Some(exptime) = how.touch {
            match self.commit(lookup, key, Change::Touch(self.expiry(exptime))) {
                // An error in a list of values would put the client out of step.
                Err(Refusal::Full | Refusal::Failed) => return Ok(false),
                outcome => outcome?,
            };
        }

        let out = &mut self.output.filling;
        let start = out.len();
        let whole_bytes = value_bytes as usize + FRAMING_BYTES;
        let withheld = matches!(item.value, Value::Large(_))
            && value_bytes <= WITHHELD_BYTES_MAX
            && self.cx.buffers.can_spare(whole_bytes);
        out.reserve(if withheld { whole_bytes } else { reply_bytes });
        let cas = how.with_cas.then_some(item.cas);
        write_value_header(out, key.of(self.input.bytes()), item.flags, value_bytes, cas);
        match item.value {
            Value::Bytes(value) => {
                out.extend_from_slice(value);
                out.extend_from_slice(LINE_END);
            }
            Value::Large(large) => {
                let reader = LargeReader::new(large, self.token);
                let outgoing =
                    Outgoing { reader, cas: item.cas, withheld_from: withheld.then_some(start) };
                self.transfer.get_or_insert_default().outgoing = Some(outgoing);
                self.output.provisional = withheld;
                step.lookup = None;
            }
        }
        Ok(true)
    }

    /// Goes on with a large value, to its end.
    fn stream_value(&mut self, step: &mut Step) -> Result<(), Stop> {
        loop {
            let transfer = self.transfer.as_mut().and_then(|transfer| transfer.outgoing.as_mut());
            let Outgoing { reader, cas, withheld_from } = transfer.expect("the value was started");
            let Poll::Ready(chunk) = self.cx.worker.read_large(reader) else {
                return Err(Halt::Read.into());
            };
            match chunk {
                Ok([]) => {
                    self.output.filling.extend_from_slice(LINE_END);
                    self.output.provisional = false;
                    return Ok(());
                }
                Ok(bytes) => {
                    self.output.filling.reserve_exact(bytes.len() + LINE_END.len());
                    self.output.filling.extend_from_slice(bytes);
                    reader.advance();
                    self.await_output()?;
                }
                // It is a miss unless the key has been given another value meanwhile.
                Err(Lost) => {
                    self.output.filling.truncate(withheld_from.ok_or(Halt::Broken)?);
                    (self.output.provisional, step.lost_cas) = (false, Some(*cas));
                    *self.transfer = None;
                    return Err(Stop::Stale);
                }
            }
        }
    }
}
