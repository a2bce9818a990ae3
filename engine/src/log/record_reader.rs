//! Reads chosen records of a sealed segment, with few and overlapping reads.

use std::collections::VecDeque;

use crate::device::io::{Class, Io};
use crate::format::manifest::Chunks;
use crate::format::record::{Kind, RecordHeader};
use crate::format::summary::{Codec, Entry};
use crate::log::Record;

/// Records this close together are fetched with one read.
const GAP_BYTES_MAX: usize = 16 << 10;
/// Two such reads, with their alignment, fit in the pages that one word of a buffer pool's bitmap
/// covers.
const READ_BYTES_MAX: usize = 120 << 10;
/// One fewer than the smallest pool holds, which leaves a buffer for re-reading a single record.
const READS_IN_FLIGHT: usize = 3;

/// Calls `each` for every entry, with its record if that is valid. `entries` must be sorted by
/// offset. Stops at the first error from `each`.
pub(crate) async fn read_records<E>(
    io: &Io,
    codec: &Codec,
    mut entries: &[Entry],
    mut each: impl AsyncFnMut(&Entry, Option<Record<'_>>) -> Result<(), E>,
) -> Result<(), E> {
    let mut reads = VecDeque::new();
    loop {
        while reads.len() < READS_IN_FLIGHT && !entries.is_empty() {
            let (run, bytes) = next_run(&mut entries);
            reads.push_back((run, io.read(codec.address_of(&run[0]), bytes, Class::Background)));
        }
        let Some((run, ticket)) = reads.pop_front() else { return Ok(()) };
        let fetched = ticket.wait().await;
        for entry in run {
            let alone;
            let bytes = match &fetched {
                Ok(bytes) => &bytes[(entry.offset - run[0].offset) as usize..],
                // One bad sector should cost only the records on it.
                Err(_) => {
                    alone = io.fetch(codec.address_of(entry), entry.read_bytes()).await;
                    alone.as_deref().unwrap_or_default()
                }
            };
            each(entry, decode(codec, entry, bytes)).await?;
        }
    }
}

fn decode<'a>(codec: &Codec, entry: &Entry, bytes: &'a [u8]) -> Option<Record<'a>> {
    let header = RecordHeader::decode(bytes, codec.binding_of(entry))?;
    let value = header.checked_value(bytes)?;
    let chunks = if header.kind == Kind::Large { Some(Chunks::decode(value)?) } else { None };
    Some(Record { hash: entry.hash, header, key: header.key(bytes), value, chunks })
}

/// Splits off the first entries, as many as one read should fetch, and gives that read's length.
fn next_run<'a>(entries: &mut &'a [Entry]) -> (&'a [Entry], usize) {
    let start = entries[0].offset as usize;
    let (mut count, mut end) = (0, start);
    for entry in *entries {
        let (from, to) = (entry.offset as usize, entry.offset as usize + entry.read_bytes());
        if count > 0 && (from < start || from > end + GAP_BYTES_MAX || to > start + READ_BYTES_MAX)
        {
            break;
        }
        (count, end) = (count + 1, end.max(to));
    }
    (entries.split_off(..count).expect("there are that many"), end - start)
}
