//! Large values, whose chunks the index knows only by a tag and the low half of an id.

use std::task::Poll;

use super::{Machine, Running, TODAY};
use crate::base::clock::Expiry;
use crate::format::manifest::CHUNK_BYTES;
use crate::ops::commit::{Attributes, Body, Change};
use crate::ops::large::{Large, LargeReader, Lost, Upload};
use crate::ops::refusal::Refusal;

pub(super) const CHUNK: &[u8] = &[7; CHUNK_BYTES];

impl Running<'_> {
    /// Begins a value of two chunks for a key, and uploads the first.
    pub(super) fn begin_large(&mut self, key: &str) -> Result<Upload, Refusal> {
        let lookup = self.find(key);
        let mut upload =
            self.insist(|worker| worker.begin_replacement(&lookup, 2 * CHUNK.len() as u64))?;
        self.insist(|worker| worker.upload(&mut upload, CHUNK)).unwrap();
        Ok(upload)
    }

    pub(super) fn finish_large(&mut self, key: &str, mut upload: Upload) -> Result<u64, Refusal> {
        self.insist(|worker| worker.upload(&mut upload, CHUNK)).unwrap();
        self.change(key, Change::Store(Attributes::new(0, Expiry::NEVER), Body::Upload(&upload)))
    }

    fn store_large(&mut self, key: &str) -> Large {
        let upload = self.begin_large(key).unwrap();
        let large = upload.large();
        self.finish_large(key, upload).unwrap();
        large
    }
}

#[test]
fn a_value_that_has_lost_a_chunk_is_a_miss_even_if_another_entry_has_its_tag() {
    let machine = Machine::new();
    let mut store = machine.boot_with(TODAY, |config| config.partitions = Some(1));
    let large = store.store_large("large");
    store.store("other", b"v", Expiry::NEVER).unwrap();
    let (chunk, other) = (large.hash.of_chunk(large.chunks.id(0)), store.find("other").hash);
    let index = store.worker.state().drives()[0].partition(chunk).index();
    index.set(index.candidates(chunk)[0].0, chunk, index.candidates(other)[0].1);
    assert!(store.find("large").item().is_some());

    let (mut reader, mut outcome) = (LargeReader::new(large, 0), Poll::Pending);
    store.until(|worker| {
        outcome = worker.read_large(&mut reader).map(|chunk| chunk.err());
        outcome.is_ready()
    });
    assert_eq!(outcome, Poll::Ready(Some(Lost::ForGood)));
    assert!(store.find("large").item().is_none());
    drop(reader);
    store.stop();
}

#[test]
fn a_new_value_does_not_share_the_low_half_of_an_id_with_the_chunks_of_the_old_one() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    let old = store.store_large("large").chunks;
    let ids = store.worker.state().drives()[0].ids();
    ids.note_durable(u64::MAX / 2);
    ids.take(old.id(0) + (1 << 32) - ids.peek());
    let new = store.begin_large("large").unwrap().large().chunks;
    assert!(new.id(0) > 1 << 32 && new.ids().all(|id| !old.includes(id as u32)));
    store.stop();
}
