//! Answers a peer's question, on the core that has its connection.

use std::task::Poll;

use windrow_engine::nonblocking::Worker;

use super::messages::{Answer, ENTRIES_BYTES_MAX, Question, REPLY_BYTES_MAX, Reply};
use super::record::Position;
use super::stored::decode_page;
use super::{CatchUp, unix_seconds};
use crate::storage::reserved::{Key, Reader};

/// A slow flush must not make this node seem to be out of contact.
const ROUND_WAIT_US: u64 = 250_000;

/// What an answer is waiting for.
pub enum Wait {
    /// A change of [`CatchUp::progress`], or a moment's time.
    Record,
    Memory,
    Read,
}

pub struct Answering {
    question: Question,
    asked_us: u64,
    round: u64,
    is_witness: bool,
    /// The end of the record once the round was over, and whether it was.
    head: Option<(Position, bool)>,
    /// How far the entries reach.
    end: Option<Position>,
    entries: Vec<u8>,
    reader: Reader,
}

impl Answering {
    /// The entries, and the reply that they are copied to.
    pub const MEMORY_BYTES: usize = ENTRIES_BYTES_MAX + REPLY_BYTES_MAX;

    pub fn new(catch_up: &CatchUp, question: Question, core: usize, now_us: u64) -> Self {
        if question.wants_all {
            catch_up.signals.note_followed(now_us);
        }
        let is_witness = question.unwitnessed.is_some_and(|run| catch_up.peers().witness(run));
        Self {
            question,
            asked_us: now_us,
            round: if question.wants_all || is_witness { catch_up.record.ask(core) } else { 0 },
            is_witness,
            head: None,
            end: question.from,
            entries: Vec::new(),
            reader: Reader::default(),
        }
    }

    pub fn capacity(&self) -> usize {
        size_of::<Self>() + self.entries.capacity()
    }

    /// Returns the reply. `has_memory` is asked before any entries are read.
    pub fn poll(
        &mut self,
        catch_up: &CatchUp,
        reading: (&Worker, u64),
        now_us: u64,
        has_memory: impl FnOnce() -> bool,
    ) -> Result<Vec<u8>, Wait> {
        let has_all = catch_up.record.finished() >= self.round;
        let (record, start, durable) = {
            let tail = catch_up.record.tail();
            (tail.id, Position::start_of(tail.start), tail.durable)
        };
        if record == 0 || (!has_all && now_us < self.asked_us + ROUND_WAIT_US) {
            return Err(Wait::Record);
        }
        let (head, has_all) = *self.head.get_or_insert((durable, has_all));
        if self.end.is_some_and(|end| end < head) {
            has_memory().then_some(()).ok_or(Wait::Memory)?;
            self.read(catch_up, reading, head)?;
        }
        let (sender, sightings) = {
            let peers = catch_up.peers();
            (peers.own(), if self.question.wants_sightings { peers.sightings() } else { vec![] })
        };
        let [first, emptied] = {
            let tail = catch_up.record.tail();
            [tail.first, tail.emptied].map(Position::start_of)
        };
        let answer = Answer {
            sender,
            unix_seconds: unix_seconds(),
            start,
            first,
            head,
            emptied,
            has_all,
            end: self.end.filter(|&end| end <= head),
            sightings,
            is_witness: self.is_witness && has_all,
        };
        Ok(Reply::Answer(answer).encode(&self.entries))
    }

    /// Adds whole pages, or the rest of one, until the answer is full.
    fn read(
        &mut self,
        catch_up: &CatchUp,
        reading: (&Worker, u64),
        head: Position,
    ) -> Result<(), Wait> {
        let Self { end, entries, reader, .. } = self;
        while let Some(at) = end.filter(|&at| at < head) {
            let mut add = |page: Option<&[u8]>| {
                let (page, next) = match at.page == head.page {
                    true => (page.and_then(|page| page.get(..head.offset as usize)), head),
                    false => (page, Position::start_of(at.page + 1)),
                };
                match page.and_then(|page| page.get(at.offset as usize..)) {
                    Some(rest) if entries.len() + rest.len() <= ENTRIES_BYTES_MAX => {
                        entries.extend_from_slice(rest);
                        Some(next)
                    }
                    _ => None,
                }
            };
            let tail = catch_up.record.tail();
            let next = if at.page == tail.page {
                add(Some(&tail.bytes))
            } else {
                // A page that has just been sealed may not have reached the store.
                let may_be_coming = at.page >= tail.durable.page;
                drop(tail);
                let add = |bytes: Option<&[u8]>| add(bytes.and_then(decode_page).map(|it| it.1));
                let Poll::Ready(next) = reader.read(reading, Key::Page(at.page), add) else {
                    return Err(Wait::Read);
                };
                if next.is_none() && may_be_coming && entries.is_empty() {
                    return Err(Wait::Record);
                }
                next
            };
            // A page that does not fit, or is missing, is the first of the next answer.
            if next.is_none() && !entries.is_empty() {
                break;
            }
            *end = next;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catch_up::testing::lone_node;

    #[test]
    fn a_page_is_not_reported_lost_while_it_is_on_its_way_to_the_store() {
        let (_folder, catch_up, worker) = lone_node(Vec::new());
        {
            let tail = &mut *catch_up.record.tail();
            (tail.id, tail.page, tail.durable) = (1, 1, Position { page: 0, offset: 30 });
        }
        let from = Some(Position { page: 0, offset: 10 });
        let question =
            Question { from, wants_all: false, wants_sightings: false, unwitnessed: None };
        let mut answering = Answering::new(&catch_up, question, 0, 0);
        assert!(matches!(answering.poll(&catch_up, (&worker, 0), 0, || true), Err(Wait::Record)));

        catch_up.record.finish_round(1, Position::start_of(1));
        assert!(answering.poll(&catch_up, (&worker, 0), 0, || true).is_ok());
        assert_eq!(answering.end, None);
    }
}
