//! Reads a sealed segment's summary, oldest entry first, in bounded pieces.

use crate::device::io::Io;
use crate::format::BLOCK_BYTES;
use crate::format::summary::{Codec, Entry};

/// How many blocks one read fetches.
const RUN_BLOCKS: usize = 16;

/// Part of the summary cannot be read, or fails its checksum.
#[derive(Debug)]
pub(crate) struct Unsound;

pub(crate) struct SummaryReader<'a> {
    io: &'a Io,
    codec: Codec,
    end: u32,
    /// The full blocks that are yet to be read.
    blocks: std::ops::Range<usize>,
    /// The seal's entries, which come last.
    last: Vec<Entry>,
}

impl<'a> SummaryReader<'a> {
    /// `end` is where the segment's batches are known to end.
    pub async fn open(io: &'a Io, codec: Codec, end: u32) -> Result<Self, Unsound> {
        let seal = io.fetch(codec.seal_address(), BLOCK_BYTES).await.map_err(|_| Unsound)?;
        let mut last = Vec::new();
        let blocks = codec.decode_seal(&seal, end, &mut last).ok_or(Unsound)?;
        Ok(Self { io, codec, end, blocks: 0..blocks, last })
    }

    /// The next entries, or none at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<Entry>>, Unsound> {
        let mut piece = Vec::new();
        if let count @ 1.. = self.blocks.len().min(RUN_BLOCKS) {
            piece.reserve(count * self.codec.identity.layout.entries_per_block() + self.last.len());
            let address = self.codec.block_address(self.blocks.start + count - 1);
            let run = self.io.fetch(address, count * BLOCK_BYTES).await.map_err(|_| Unsound)?;
            for (block, number) in run.rchunks(BLOCK_BYTES).zip(self.blocks.by_ref()) {
                self.codec.decode_block(number, block, self.end, &mut piece).ok_or(Unsound)?;
            }
        }
        if self.blocks.is_empty() {
            piece.append(&mut self.last);
        }
        Ok((!piece.is_empty()).then_some(piece))
    }
}
