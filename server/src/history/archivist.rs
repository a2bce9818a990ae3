//! Keeps the history in the store, as pages of periods in a ring of slots for each tier.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use windrow_engine::nonblocking::{Store, Worker};

use super::{History, Period, TIERS};
use crate::storage::reserved::{Key, Reader, TOKEN, Writer};

const PAGE_PERIODS: u64 = 30;
/// A tier's periods reach into this many pages at most.
const SLOTS: u64 = 13;
const VERSION: u8 = 1;

/// It runs on core 0.
#[derive(Default)]
pub struct Archivist {
    reader: Reader,
    /// How many of all tiers' slots have been read.
    read_slots: u64,
    writer: Writer,
    is_writing: bool,
    /// The time of each tier's last period when it was last saved.
    saved: [u64; TIERS.len()],
    clearings: u64,
}

impl Archivist {
    /// Returns whether all that is due has been read and written.
    pub fn poll(&mut self, history: &History, store: &Store, worker: &Worker) -> bool {
        while self.read_slots < SLOTS * TIERS.len() as u64 {
            let (tier, slot) = ((self.read_slots / SLOTS) as u8, (self.read_slots % SLOTS) as u8);
            let key = Key::History { tier, slot };
            let Poll::Ready(periods) = self.reader.read((worker, TOKEN), key, decode) else {
                return false;
            };
            let tier = usize::from(tier);
            for period in periods.into_iter().flatten() {
                self.saved[tier] = self.saved[tier].max(period.time);
                history.restore(tier, period);
            }
            (self.read_slots, self.clearings) = (self.read_slots + 1, store.clearings());
        }
        if !self.is_writing && history.wants_saving.load(Relaxed) {
            history.wants_saving.store(false, Relaxed);
            // `flush_all` takes the pages with it.
            if std::mem::replace(&mut self.clearings, store.clearings()) != self.clearings {
                self.saved.fill(0);
            }
            (0..TIERS.len()).for_each(|tier| self.save(history, tier));
            self.is_writing = true;
        }
        if self.is_writing && self.writer.poll(worker) {
            worker.hasten(&std::mem::take(&mut self.writer.barrier));
            self.is_writing = false;
        }
        !self.is_writing
    }

    fn save(&mut self, history: &History, tier: usize) {
        let Some((first, last)) = history.span(tier) else { return };
        let page_seconds = TIERS[tier].0 * PAGE_PERIODS;
        let from = std::mem::replace(&mut self.saved[tier], last).clamp(first, last) / page_seconds;
        let last = last / page_seconds;
        for page in from.max(last.saturating_sub(SLOTS - 1))..=last {
            let start = page * page_seconds;
            let mut periods = history.periods(tier, start..start.saturating_add(page_seconds));
            periods.iter_mut().for_each(Period::close);
            let bytes = postcard::to_extend(&periods, vec![VERSION]).expect("a vector grows");
            self.writer.put(Key::History { tier: tier as u8, slot: (page % SLOTS) as u8 }, bytes);
        }
    }
}

fn decode(bytes: Option<&[u8]>) -> Option<Vec<Period>> {
    postcard::from_bytes(bytes?.strip_prefix(&[VERSION])?).ok()
}
