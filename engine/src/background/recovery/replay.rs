//! Replays a partition's two logs into its index, in the order in which they were written.

use std::sync::Arc;

use super::chain::{Chain, Link};
use super::indexing::Indexer;
use super::{REPLAY_STEPS, Recovery};
use crate::base::error::{Doing, Error};
use crate::device::Operation;
use crate::format::note::Note;
use crate::format::summary::{Codec, Entry};
use crate::format::{Address, BLOCK_BYTES, Position, Sequence, Stream};
use crate::log::entry_reader::EntryReader;
use crate::log::summary_reader::Unsound;
use crate::state::context::DriveContext;

/// Why a replay has not reached the end.
pub(super) enum Halt {
    /// The records of this link cannot be listed.
    Damage(Stream, usize),
    IndexIsFull,
    Failure(Error),
}

/// A place in one log.
struct Cursor<'a> {
    stream: Stream,
    /// The link that is being read, or else the next.
    number: usize,
    reader: Option<EntryReader<'a>>,
    piece: Vec<Entry>,
    /// How much of the piece has been replayed.
    done: usize,
}

impl Cursor<'_> {
    fn at(stream: Stream, number: usize) -> Self {
        Self { stream, number, reader: None, piece: Vec::new(), done: 0 }
    }
}

pub(super) struct Replay<'a, 'b> {
    pub cx: &'a DriveContext,
    pub recovery: &'a Recovery,
    pub chain: &'a Chain,
    pub indexer: &'a mut Indexer<'b>,
}

impl<'a> Replay<'a, '_> {
    pub async fn run(mut self) -> Result<(), Halt> {
        let (mut new, mut main) = (Cursor::at(Stream::New, 0), Cursor::at(Stream::Main, 0));
        let mut mark = Sequence(0);
        while let Some(codec) = self.advance(&mut new).await? {
            self.copies_through(codec.identity.sequence, &mut main, &mut mark).await?;
            self.add(&codec, &new.piece, main.number).await?;
            new.done = new.piece.len();
        }
        self.copies_through(Sequence(u64::MAX), &mut main, &mut mark).await
    }

    /// Replays the main log up to the first mark after `last`. `mark` is the one that is in force.
    async fn copies_through(
        &mut self,
        last: Sequence,
        main: &mut Cursor<'a>,
        mark: &mut Sequence,
    ) -> Result<(), Halt> {
        while let Some(codec) = self.advance(main).await? {
            let mark_of = |entry: &Entry| match Note::of(entry, &codec) {
                Some(Note::Mark(sequence)) => Some(sequence),
                _ => None,
            };
            let rest = &main.piece[main.done..];
            *mark = mark_of(&rest[0]).unwrap_or(*mark);
            if *mark > last {
                break;
            }
            let count = 1 + rest[1..].iter().take_while(|entry| mark_of(entry).is_none()).count();
            if *mark >= self.chain.floor {
                self.add(&codec, &rest[..count], main.number).await?;
            }
            main.done += count;
        }
        Ok(())
    }

    /// `main` is the link of the main log that the replay has reached.
    async fn add(&mut self, codec: &Codec, mut entries: &[Entry], main: usize) -> Result<(), Halt> {
        loop {
            entries = &entries[self.indexer.add(codec, entries)..];
            if entries.is_empty() {
                return Ok(());
            }
            if !self.indexer.follow_watermarks() && !self.look_ahead(main).await? {
                return Err(Halt::IndexIsFull);
            }
        }
    }

    /// A carried tombstone comes later than the change that it stands for, so until then the index
    /// holds a record that it never held beside the others. This follows those still to come, and
    /// returns whether that has made room.
    async fn look_ahead(&mut self, from: usize) -> Result<bool, Halt> {
        let (mut cursor, mut has_room) = (Cursor::at(Stream::Main, from), false);
        while let Some(codec) = self.advance(&mut cursor).await? {
            for note in cursor.piece.drain(..).filter_map(|entry| Note::of(&entry, &codec)) {
                if let Note::Tombstone { hash, target } = note {
                    has_room |= self.indexer.remove_target(hash, target);
                }
            }
        }
        Ok(has_room)
    }

    /// Makes sure that the cursor has entries left to replay, and returns their segment's codec.
    /// Returns none at the end of the log.
    async fn advance(&self, cursor: &mut Cursor<'a>) -> Result<Option<Codec>, Halt> {
        let cx = self.cx;
        while let Some(link) = self.chain.links[cursor.stream as usize].get(cursor.number) {
            let codec = cx.drive().allocator().codec(link.found.id, link.found.identity);
            if cursor.done < cursor.piece.len() {
                return Ok(Some(codec));
            }
            let open = || {
                EntryReader::new(cx.io(), cx.store().hasher(), (codec, link.end), link.has_summary)
            };
            let reader = cursor.reader.get_or_insert_with(open);
            match reader
                .next()
                .await
                .map_err(|Unsound| Halt::Damage(cursor.stream, cursor.number))?
            {
                Some(piece) => (cursor.piece, cursor.done) = (piece, 0),
                None => {
                    if let Some(scan) = &reader.scan {
                        cx.counters()
                            .damaged
                            .add(scan.damaged_values + u64::from(link.has_summary));
                        self.write_summary(link, codec, &scan.entries).await?;
                    }
                    self.recovery.advance(REPLAY_STEPS);
                    *cursor = Cursor::at(cursor.stream, cursor.number + 1);
                }
            }
        }
        Ok(None)
    }

    async fn write_summary(
        &self,
        link: &Link,
        codec: Codec,
        entries: &[Entry],
    ) -> Result<(), Halt> {
        if link.has_summary {
            tracing::warn!(
                "a summary on {} is damaged; rebuilding it from its segment",
                self.cx.drive().name()
            );
        }
        let (layout, flushed) = (codec.identity.layout, Position::default());
        let per_block = layout.entries_per_block();
        let (blocks, last) = entries.split_at(layout.full_blocks(entries.len()) * per_block);
        for (run, entries) in blocks.chunks(16 * per_block).enumerate() {
            let bytes = entries.len() / per_block * BLOCK_BYTES;
            self.write(bytes, |out| codec.encode_blocks(run * 16, entries, flushed, out)).await?;
        }
        self.write(BLOCK_BYTES, |out| {
            codec.encode_seal(last, entries.len(), link.end, flushed, out);
            codec.seal_address()
        })
        .await
    }

    async fn write(
        &self,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> Address,
    ) -> Result<(), Halt> {
        // A dry run must leave the damage for the check to find.
        if self.recovery.is_dry_run() {
            return Ok(());
        }
        let mut buffer = self.cx.io().scratch(bytes).expect("the scan holds no buffer");
        let offset = fill(&mut buffer).0;
        let written =
            self.cx.io().perform(Operation::Write { offset, buffer: Arc::new(buffer) }).await;
        written.doing(|| format!("write to {}", self.cx.drive().name())).map_err(Halt::Failure)
    }
}
