//! Lists a segment's records in order: from its summary, or failing that from its batches.

use super::segment_scanner::SegmentScanner;
use super::summary_reader::{SummaryReader, Unsound};
use crate::base::hash::Hasher;
use crate::device::io::Io;
use crate::format::summary::{Codec, Entry};

enum Source<'a> {
    Unopened,
    Summary(SummaryReader<'a>),
    Batches,
    Ended,
}

/// What the batches of a segment held.
pub(crate) struct Scan {
    pub entries: Vec<Entry>,
    pub damaged_values: u64,
}

pub(crate) struct EntryReader<'a> {
    io: &'a Io,
    hasher: &'a Hasher,
    codec: Codec,
    end: u32,
    source: Source<'a>,
    given: usize,
    /// Set once the batches have been read.
    pub scan: Option<Scan>,
}

impl<'a> EntryReader<'a> {
    /// `end` is where the segment's batches are known to end.
    pub fn new(
        io: &'a Io,
        hasher: &'a Hasher,
        (codec, end): (Codec, u32),
        has_summary: bool,
    ) -> Self {
        let source = if has_summary { Source::Unopened } else { Source::Batches };
        Self { io, hasher, codec, end, source, given: 0, scan: None }
    }

    /// The next entries, or none at the end. Fails if neither summary nor batches are sound.
    pub async fn next(&mut self) -> Result<Option<Vec<Entry>>, Unsound> {
        loop {
            self.source = match &mut self.source {
                Source::Unopened => {
                    match SummaryReader::open(self.io, self.codec, self.end).await {
                        Ok(reader) => Source::Summary(reader),
                        Err(Unsound) => Source::Batches,
                    }
                }
                Source::Summary(reader) => match reader.next().await {
                    Ok(piece) => {
                        self.given += piece.as_ref().map_or(0, Vec::len);
                        return Ok(piece);
                    }
                    Err(Unsound) => Source::Batches,
                },
                Source::Batches => {
                    let scan = self.read_batches().await?;
                    let rest = scan.entries.get(self.given..).ok_or(Unsound)?.to_vec();
                    (self.source, self.scan) = (Source::Ended, Some(scan));
                    return Ok(Some(rest));
                }
                Source::Ended => return Ok(None),
            };
        }
    }

    async fn read_batches(&self) -> Result<Scan, Unsound> {
        let mut scanner = SegmentScanner::new(self.io, self.hasher, self.codec);
        let (mut scan, mut offset) = (Scan { entries: Vec::new(), damaged_values: 0 }, 0);
        while offset < self.end {
            let batch = scanner.batch(offset).await.map_err(|_| Unsound)?;
            scan.entries.extend(batch.entries);
            scan.damaged_values += batch.damaged_values;
            offset = batch.end;
        }
        let summary_bytes = self.codec.identity.layout.summary_bytes(scan.entries.len());
        let fits = offset as usize + summary_bytes <= self.codec.segment_bytes as usize;
        if offset == self.end && fits { Ok(scan) } else { Err(Unsound) }
    }
}
