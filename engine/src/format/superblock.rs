//! The superblock: what a device is, and where its journal is.
//!
//! It is written in place, so there are two copies, and one is durable before the other is touched.
//! The first is in the device's first block. The second starts a segment far from it, and the
//! *label* in the second block says which.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::checksum::crc;
use super::journal::{JournalPosition, JournalRoot};
use super::membership::{self, Membership};
use super::secret::{Secret, WRAPPED_BYTES, Wrapped};
use super::{Address, BLOCK_BYTES, Generation, Geometry, Salt, SegmentId, version_1};
use crate::base::clock::{Expiry, Now, Reading};

pub(crate) const VERSION: u32 = 2;
pub(crate) const SUPERBLOCK_BYTES: usize = BLOCK_BYTES;
/// Format 1 has its second copy here.
pub(crate) const LABEL: Address = Address(SUPERBLOCK_BYTES as u64);
pub(super) const MAGIC: [u8; 8] = *b"windrow\0";
const LABEL_MAGIC: [u8; 8] = *b"windrow>";
/// The checksum covers a copy from here on. Every version keeps the fields before in place.
pub(super) const CHECKED_FROM: usize = 12;

/// A new superblock's contents all lie in its first sector, so a power cut cannot tear a format.
/// Wrapped secrets do not, and so come with a second write.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    magic: [u8; 8],
    crc: U32,
    version: U32,
    salt: U64,
    /// The secret of the key hash, or if that is wrapped the store's id.
    secret: [u8; 16],
    size_bytes: U64,
    segment_bytes: U32,
    partitions: U32,
    counter: U64,
    id_ceiling: U64,
    /// The journal's anchor, or in format 1 the resumed generation.
    root: U64,
    store_ms: U64,
    wall_ms: U64,
    clear_at: U32,
    state: U16,
    membership: membership::Raw,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawJournal {
    generation: U64,
    offset: U32,
    /// Those that are not in use are zero.
    segments: [U32; JournalRoot::SEGMENTS_MAX],
    migrated_at: U32,
    is_encrypted: u8,
    wrapped: [u8; WRAPPED_BYTES],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawLabel {
    magic: [u8; 8],
    crc: U32,
    salt: U64,
    second_copy: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Stopped cleanly, or never started.
    Stopped = 0,
    Running = 1,
    /// Running without durable invalidations: after a crash nothing in the logs may be served.
    RunningVolatile = 2,
    /// The store has run without this drive, so nothing in its logs may be served.
    Stale = 3,
}

/// Where recovery learns what the logs consist of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Root {
    Journal(JournalRoot),
    Version1(version_1::Root),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Superblock {
    pub salt: Salt,
    /// It is in the clear in format 1.
    pub secret: Secret,
    pub geometry: Geometry,
    /// Counts writes of the superblock.
    pub counter: u64,
    /// No CAS, generation or chunk id from here on has been given out.
    pub id_ceiling: u64,
    pub written_at: Reading,
    /// When a delayed clearing is due.
    pub clear_at: Expiry,
    pub state: State,
    pub membership: Membership,
    pub root: Root,
}

/// The result of reading both copies of the superblock.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Found {
    /// `copy` is the one that was used, so the other must be rewritten first.
    Superblock {
        superblock: Box<Superblock>,
        copy: usize,
    },
    Newer {
        version: u32,
    },
    Damaged,
    Nothing,
}

impl Superblock {
    /// The superblock of an empty drive.
    pub fn new(
        salt: Salt,
        secret: Secret,
        geometry: Geometry,
        membership: Membership,
        now: Now,
    ) -> Self {
        Self {
            salt,
            secret,
            geometry,
            counter: 0,
            id_ceiling: 0,
            written_at: Reading { store_ms: now.wall_ms, wall_ms: now.wall_ms },
            clear_at: Expiry::NEVER,
            state: State::Stopped,
            membership,
            root: Root::Journal(JournalRoot::new(geometry.locate(JournalRoot::ANCHOR).0)),
        }
    }

    pub fn has_run(&self) -> bool {
        self.id_ceiling != 0
    }

    pub fn version(&self) -> u32 {
        if matches!(self.root, Root::Version1(_)) { 1 } else { VERSION }
    }

    /// The addresses of its two copies.
    pub fn copies(&self) -> [Address; 2] {
        match &self.root {
            Root::Journal(journal) => [Address(0), self.geometry.start(journal.anchor)],
            Root::Version1(_) => [Address(0), LABEL],
        }
    }

    pub fn encode(&self, out: &mut [u8]) {
        out.fill(0);
        let (front, back) = out.split_at_mut(size_of::<Raw>());
        let root = match &self.root {
            Root::Journal(JournalRoot { anchor, segments, flushed, migrated_at }) => {
                let mut raw = RawJournal::new_zeroed();
                (raw.generation, raw.offset) = (flushed.generation.0.into(), flushed.offset.into());
                raw.segments.iter_mut().zip(segments).for_each(|(raw, id)| raw.set(id.0));
                raw.migrated_at.set(*migrated_at);
                if let Some(wrapped) = self.secret.wrapped() {
                    raw.is_encrypted = 1;
                    raw.wrapped.copy_from_slice(&wrapped.message);
                }
                raw.write_to_prefix(back).expect("it fits the block");
                anchor.0.into()
            }
            Root::Version1(root) => {
                root.encode_logs(back);
                root.resumed_generation.0
            }
        };
        let raw = Raw {
            magic: MAGIC,
            crc: 0.into(),
            version: self.version().into(),
            salt: self.salt.0.into(),
            secret: match &self.secret {
                Secret::Clear(secret) => *secret,
                Secret::Wrapped(wrapped) => wrapped.id,
            },
            size_bytes: self.geometry.size_bytes.into(),
            segment_bytes: self.geometry.segment_bytes.into(),
            partitions: self.geometry.partitions.into(),
            counter: self.counter.into(),
            id_ceiling: self.id_ceiling.into(),
            root: root.into(),
            store_ms: self.written_at.store_ms.into(),
            wall_ms: self.written_at.wall_ms.into(),
            clear_at: self.clear_at.0.into(),
            state: (self.state as u16).into(),
            membership: self.membership.encode(),
        };
        front.copy_from_slice(raw.as_bytes());
        sign(out);
    }

    pub fn encode_label(&self, out: &mut [u8]) {
        let (salt, second_copy) = (self.salt.0.into(), self.copies()[1].0.into());
        out.fill(0);
        let raw = RawLabel { magic: LABEL_MAGIC, crc: 0.into(), salt, second_copy };
        raw.write_to_prefix(out).expect("it fits the block");
        sign(out);
    }

    /// Where the second copy is, according to a device's first two blocks. Returns none if they
    /// bear no trace of a store.
    pub fn second_copy([first, second]: [&[u8]; 2]) -> Option<Address> {
        let (raw, _) = RawLabel::ref_from_prefix(second).expect("it fits the block");
        let label = (raw.magic == LABEL_MAGIC && is_signed(second)).then_some(raw);
        let labelled = |salt: Option<Salt>| {
            let own = label.filter(|label| salt.is_none_or(|salt| salt.0 == label.salt.get()));
            let is_possible =
                |at: &u64| *at < Geometry::SIZE_BYTES_MAX && at.is_multiple_of(BLOCK_BYTES as u64);
            own.map(|label| label.second_copy.get()).filter(is_possible).map(Address)
        };
        match Self::decode(first) {
            // A crash in the change of formats can leave the first copy behind.
            Some(old) if old.version() == 1 => labelled(Some(old.salt)).or(Some(LABEL)),
            Some(superblock) => Some(superblock.copies()[1]),
            None if second.starts_with(&MAGIC) => Some(LABEL),
            None if first.starts_with(&MAGIC) || raw.magic == LABEL_MAGIC => {
                labelled(None).or(Some(JournalRoot::ANCHOR))
            }
            None => None,
        }
    }

    /// Picks the superblock from its two copies.
    pub fn find(copies: [&[u8]; 2]) -> Found {
        let mut best: Option<(Self, usize)> = None;
        let mut unsound = Found::Nothing;
        for (copy, bytes) in copies.into_iter().enumerate() {
            let (raw, _) = Raw::ref_from_prefix(bytes).expect("a superblock fits its block");
            if raw.magic != MAGIC {
                continue;
            }
            let version = raw.version.get();
            match Self::decode(bytes) {
                Some(superblock)
                    if best.as_ref().is_none_or(|(other, _)| superblock.succeeds(other)) =>
                {
                    best = Some((superblock, copy));
                }
                Some(_) => {}
                None if version > VERSION && is_signed(bytes) => return Found::Newer { version },
                // A flipped bit can look like a new version, so a valid copy takes precedence over
                // this damaged one.
                None if version > VERSION => unsound = Found::Newer { version },
                None if unsound == Found::Nothing => unsound = Found::Damaged,
                None => {}
            }
        }
        best.map_or(unsound, |(superblock, copy)| Found::Superblock {
            superblock: Box::new(superblock),
            copy,
        })
    }

    /// Whether this second copy is newer than `first`. The salts must match, because an interrupted
    /// format leaves another store's superblock in the second copy.
    fn succeeds(&self, first: &Self) -> bool {
        self.salt == first.salt && self.counter > first.counter
    }

    /// One copy, if it is sound.
    pub fn decode(block: &[u8]) -> Option<Self> {
        let (raw, rest) = Raw::ref_from_prefix(block).ok()?;
        let geometry = Geometry {
            size_bytes: raw.size_bytes.get(),
            segment_bytes: raw.segment_bytes.get(),
            partitions: raw.partitions.get(),
        };
        (raw.magic == MAGIC && is_signed(block) && geometry.is_valid()).then_some(())?;
        let (root, partitions) = (raw.root.get(), geometry.partitions as usize);
        let states = [State::Stopped, State::Running, State::RunningVolatile, State::Stale];
        Some(Self {
            salt: Salt(raw.salt.get()),
            secret: match RawJournal::ref_from_prefix(rest).ok()? {
                (more, _) if raw.version.get() == VERSION && more.is_encrypted != 0 => {
                    Secret::Wrapped(Wrapped { id: raw.secret, message: more.wrapped.into() })
                }
                _ => Secret::Clear(raw.secret),
            },
            geometry,
            counter: raw.counter.get(),
            id_ceiling: raw.id_ceiling.get(),
            written_at: Reading { store_ms: raw.store_ms.get(), wall_ms: raw.wall_ms.get() },
            clear_at: Expiry(raw.clear_at.get()),
            state: *states.get(usize::from(raw.state.get()))?,
            membership: Membership::decode(&raw.membership)?,
            root: match raw.version.get() {
                1 => Root::Version1(version_1::Root::decode(Generation(root), rest, partitions)?),
                VERSION => Root::Journal(decode_journal(root, rest, &geometry)?),
                _ => return None,
            },
        })
    }
}

fn decode_journal(anchor: u64, bytes: &[u8], geometry: &Geometry) -> Option<JournalRoot> {
    let (raw, _) = RawJournal::ref_from_prefix(bytes).ok()?;
    let segments = raw.segments.iter().map(|id| SegmentId(id.get())).take_while(|id| id.0 != 0);
    let (generation, offset) = (Generation(raw.generation.get()), raw.offset.get());
    let root = JournalRoot {
        anchor: SegmentId(anchor.try_into().ok()?),
        segments: segments.collect(),
        flushed: JournalPosition { generation, offset },
        migrated_at: raw.migrated_at.get(),
    };
    let is_sound = root.segments.len().is_multiple_of(2)
        && root.taken().all(|id| (1..geometry.segments()).contains(&(id.0 as usize)));
    is_sound.then_some(root)
}

pub(super) fn sign(block: &mut [u8]) {
    let checksum = crc(&block[CHECKED_FROM..SUPERBLOCK_BYTES]);
    block[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
}

fn is_signed(block: &[u8]) -> bool {
    block[MAGIC.len()..CHECKED_FROM] == crc(&block[CHECKED_FROM..SUPERBLOCK_BYTES]).to_le_bytes()
}
