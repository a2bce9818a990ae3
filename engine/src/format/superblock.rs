//! The superblock: what a device is, and where its logs begin. It is written in place,
//! so there are two copies, and one is durable before the other is touched.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::checksum::crc;
use super::membership::{self, Membership};
use super::{BLOCK_BYTES, Generation, Geometry, Position, Salt, Sequence};
use crate::base::clock::{Expiry, Now, Reading};

pub(crate) const VERSION: u32 = 1;
pub(crate) const SUPERBLOCK_BYTES: usize = BLOCK_BYTES;
pub(super) const MAGIC: [u8; 8] = *b"windrow\0";
/// The checksum covers a copy from here on. Every version keeps the fields before in place.
pub(super) const CHECKED_FROM: usize = 12;

/// A new superblock's contents all lie in its first sector, so a power cut cannot tear a format.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Raw {
    magic: [u8; 8],
    crc: U32,
    version: U32,
    salt: U64,
    secret: [u8; 16],
    size_bytes: U64,
    segment_bytes: U32,
    partitions: U32,
    counter: U64,
    id_ceiling: U64,
    resumed_generation: U64,
    store_ms: U64,
    wall_ms: U64,
    clear_at: U32,
    state: U16,
    membership: membership::Raw,
    logs: [[U64; 3]; Geometry::PARTITIONS_MAX],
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

/// What the superblock knows of one partition's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bounds {
    /// Segments before this one are dead.
    pub tail: Sequence,
    /// The log is durable at least this far.
    pub flushed: Position,
    /// Where the log ended at the last start or clean stop.
    pub resumed: Position,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Superblock {
    pub salt: Salt,
    /// The key for the keyed hash of client keys.
    pub secret: [u8; 16],
    pub geometry: Geometry,
    /// Counts writes of the superblock.
    pub counter: u64,
    /// No CAS, generation or chunk id from here on has been given out.
    pub id_ceiling: u64,
    /// The first generation after the last start. A segment past its log's `resumed` position with
    /// a lower generation belongs to a torn tail that recovery cut off.
    pub resumed_generation: Generation,
    pub written_at: Reading,
    /// When a delayed clearing is due.
    pub clear_at: Expiry,
    pub state: State,
    pub membership: Membership,
    pub logs: Vec<Bounds>,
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
        secret: [u8; 16],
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
            resumed_generation: Generation(0),
            written_at: Reading { store_ms: now.wall_ms, wall_ms: now.wall_ms },
            clear_at: Expiry::NEVER,
            state: State::Stopped,
            membership,
            logs: vec![Bounds::default(); geometry.partitions as usize],
        }
    }

    pub fn has_run(&self) -> bool {
        self.id_ceiling != 0
    }

    pub fn encode(&self, out: &mut [u8]) {
        let mut raw = Raw {
            magic: MAGIC,
            crc: 0.into(),
            version: VERSION.into(),
            salt: self.salt.0.into(),
            secret: self.secret,
            size_bytes: self.geometry.size_bytes.into(),
            segment_bytes: self.geometry.segment_bytes.into(),
            partitions: self.geometry.partitions.into(),
            counter: self.counter.into(),
            id_ceiling: self.id_ceiling.into(),
            resumed_generation: self.resumed_generation.0.into(),
            store_ms: self.written_at.store_ms.into(),
            wall_ms: self.written_at.wall_ms.into(),
            clear_at: self.clear_at.0.into(),
            state: (self.state as u16).into(),
            membership: self.membership.encode(),
            logs: FromZeros::new_zeroed(),
        };
        for (raw, log) in raw.logs.iter_mut().zip(&self.logs) {
            *raw = [log.tail.0, log.flushed.pack(), log.resumed.pack()].map(U64::new);
        }
        out.fill(0);
        out[..size_of::<Raw>()].copy_from_slice(raw.as_bytes());
        let checksum = crc(&out[CHECKED_FROM..SUPERBLOCK_BYTES]);
        out[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    }

    /// Picks the superblock from the first `2 * SUPERBLOCK_BYTES` of a device.
    pub fn find(bytes: &[u8]) -> Found {
        let mut best: Option<(Self, usize)> = None;
        let mut unsound = Found::Nothing;
        for (copy, bytes) in bytes.chunks_exact(SUPERBLOCK_BYTES).enumerate() {
            let (raw, _) = Raw::ref_from_prefix(bytes).expect("a superblock fits its block");
            if raw.magic != MAGIC {
                continue;
            }
            let (version, sound) =
                (raw.version.get(), crc(&bytes[CHECKED_FROM..]) == raw.crc.get());
            match Self::decode(raw).filter(|_| sound && version == VERSION) {
                Some(superblock)
                    if best.as_ref().is_none_or(|(other, _)| superblock.succeeds(other)) =>
                {
                    best = Some((superblock, copy));
                }
                Some(_) => {}
                None if version > VERSION && sound => return Found::Newer { version },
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

    fn decode(raw: &Raw) -> Option<Self> {
        let geometry = Geometry {
            size_bytes: raw.size_bytes.get(),
            segment_bytes: raw.segment_bytes.get(),
            partitions: raw.partitions.get(),
        };
        let states = [State::Stopped, State::Running, State::RunningVolatile, State::Stale];
        let bounds = |&[tail, flushed, resumed]: &[U64; 3]| Bounds {
            tail: Sequence(tail.get()),
            flushed: Position::unpack(flushed.get()),
            resumed: Position::unpack(resumed.get()),
        };
        geometry.is_valid().then_some(())?;
        Some(Self {
            salt: Salt(raw.salt.get()),
            secret: raw.secret,
            geometry,
            counter: raw.counter.get(),
            id_ceiling: raw.id_ceiling.get(),
            resumed_generation: Generation(raw.resumed_generation.get()),
            written_at: Reading { store_ms: raw.store_ms.get(), wall_ms: raw.wall_ms.get() },
            clear_at: Expiry(raw.clear_at.get()),
            state: *states.get(usize::from(raw.state.get()))?,
            membership: Membership::decode(&raw.membership)?,
            logs: raw.logs[..geometry.partitions as usize].iter().map(bounds).collect(),
        })
    }
}
