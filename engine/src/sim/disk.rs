//! A drive's medium and its volatile cache.

use std::collections::{BTreeSet, VecDeque};
use std::io;

use fastrand::Rng;

use crate::format::BLOCK_BYTES;
use crate::format::superblock::SUPERBLOCK_BYTES;

/// A fault to inject into a coming request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    /// The write is reported as done, and changes nothing.
    LostWrite,
    /// The write lands at another address.
    MisdirectedWrite,
    FailedWrite,
    /// As on a file system that has run out of space.
    NoSpace,
    /// The cache is lost, and later flushes succeed.
    FailedFlush,
}

/// What a write replaced, kept until a flush makes the write final.
struct Undo {
    number: u64,
    offset: usize,
    old: Vec<u8>,
}

pub(super) struct Disk {
    pub bytes: Vec<u8>,
    pub sector_bytes: usize,
    pub volatile_cache: bool,
    pub discards: bool,
    /// Other hosts could reach it, though none does.
    pub shared: bool,
    pub present: bool,
    pub blank: bool,
    /// Blocks that give errors until they are written again.
    pub unreadable: BTreeSet<usize>,
    pub mishap: Option<Mishap>,
    /// It has failed a write or a flush, or hung, since the last start.
    pub failed: bool,
    /// A power cut has left noise in a superblock.
    pub garbled_superblock: bool,
    cached: VecDeque<Undo>,
    pub writes: u64,
}

impl Disk {
    pub fn new(size_bytes: usize, random: &mut Rng) -> Self {
        Self {
            bytes: vec![0; size_bytes],
            sector_bytes: if random.bool() { 512 } else { 4096 },
            volatile_cache: random.u8(..8) != 0,
            discards: random.u8(..8) == 0,
            shared: random.u8(..4) == 0,
            present: true,
            blank: true,
            unreadable: BTreeSet::new(),
            mishap: None,
            failed: false,
            garbled_superblock: false,
            cached: VecDeque::new(),
            writes: 0,
        }
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.check_alignment(offset, out.len());
        if self
            .unreadable
            .range(offset / BLOCK_BYTES..(offset + out.len()).div_ceil(BLOCK_BYTES))
            .next()
            .is_some()
        {
            return Err(io::Error::from_raw_os_error(libc::ENODATA));
        }
        out.copy_from_slice(&self.bytes[offset..][..out.len()]);
        Ok(())
    }

    /// A write that is not `finished` can be torn even on a drive without a cache.
    pub fn write(
        &mut self,
        mut offset: usize,
        data: &[u8],
        finished: bool,
        random: &mut Rng,
    ) -> io::Result<()> {
        assert!(offset.is_multiple_of(BLOCK_BYTES) && data.len().is_multiple_of(BLOCK_BYTES));
        let mishap = self.mishap.take_if(|mishap| finished && *mishap != Mishap::FailedFlush);
        match mishap {
            Some(Mishap::LostWrite) => return Ok(()),
            Some(Mishap::MisdirectedWrite) => {
                offset =
                    random.usize(2..(self.bytes.len() - data.len()) / BLOCK_BYTES) * BLOCK_BYTES;
            }
            Some(Mishap::NoSpace) => return self.fail(io::ErrorKind::StorageFull),
            _ => {}
        }
        let place = &mut self.bytes[offset..][..data.len()];
        let undo = |place: &[u8]| Undo { number: self.writes, offset, old: place.to_vec() };
        if mishap == Some(Mishap::FailedWrite) {
            let undo = undo(place);
            place.copy_from_slice(data);
            self.tear(&undo, random);
            return self.fail(io::ErrorKind::Other);
        }
        if self.volatile_cache || !finished {
            self.cached.push_back(undo(place));
        }
        place.copy_from_slice(data);
        let blocks = offset / BLOCK_BYTES..(offset + data.len()) / BLOCK_BYTES;
        self.unreadable.retain(|block| !blocks.contains(block));
        (self.writes, self.blank) = (self.writes + 1, false);
        Ok(())
    }

    /// Makes the first `writes` writes final.
    pub fn flush(&mut self, writes: u64, random: &mut Rng) -> io::Result<()> {
        assert!(self.volatile_cache, "a drive without a volatile cache was flushed");
        if self.mishap.take_if(|mishap| *mishap == Mishap::FailedFlush).is_some() {
            self.lose_cache(random);
            return self.fail(io::ErrorKind::Other);
        }
        self.cached.retain(|undo| undo.number >= writes);
        Ok(())
    }

    /// Each sector that was not flushed is kept, lost or garbled.
    pub fn lose_cache(&mut self, random: &mut Rng) {
        let keep_percent = [0, 50, 90][random.usize(..3)];
        while let Some(undo) = self.cached.pop_back() {
            if random.u8(..100) >= keep_percent {
                self.tear(&undo, random);
            }
        }
    }

    /// What was in flight when a process died goes on to finish.
    pub fn outlive_process(&mut self) {
        if !self.volatile_cache {
            self.cached.clear();
        }
    }

    fn tear(&mut self, undo: &Undo, random: &mut Rng) {
        let place = &mut self.bytes[undo.offset..][..undo.old.len()];
        let (lose_percent, garble_percent) =
            [(100, 0), (50, 0), (2, 0), (30, 20), (0, 2)][random.usize(..5)];
        for (sector, old) in
            place.chunks_mut(self.sector_bytes).zip(undo.old.chunks(self.sector_bytes))
        {
            let roll = random.u8(..100);
            if roll < lose_percent {
                sector.copy_from_slice(old);
            } else if roll < lose_percent + garble_percent {
                random.fill(sector);
                self.garbled_superblock |= undo.offset < 2 * SUPERBLOCK_BYTES;
            }
        }
    }

    fn fail(&mut self, kind: io::ErrorKind) -> io::Result<()> {
        self.failed = true;
        Err(kind.into())
    }

    fn check_alignment(&self, offset: usize, bytes: usize) {
        assert!(
            offset.is_multiple_of(self.sector_bytes) && bytes.is_multiple_of(self.sector_bytes)
        );
    }
}
