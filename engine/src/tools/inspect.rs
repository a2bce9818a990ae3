//! Describes a store: its drives, how full they are, and the sizes and ages of its items.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use super::offline_store::{OfflineDrive, OfflineStore};
use crate::background::recovery::dry_run::RecoveredSegment;
use crate::base::config::Config;
use crate::base::error::Result;
use crate::base::ids::TenantId;
use crate::device::host::System;
use crate::format::membership::SHARES;
use crate::format::superblock::{Root, State};
use crate::log::entry_reader::EntryReader;
use crate::open::placement::PresentDrives;
use crate::state::live_data::{Charge, Totals};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const AGE_BOUNDS_SECONDS: [u64; 9] =
    [0, 60, 600, HOUR, 6 * HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY];
/// The year 10000. A date cannot be printed from there on.
const WALL_MS_END: u64 = 253_402_300_800_000;

/// What a stopped store holds.
#[derive(Clone, Debug)]
pub struct Inspection {
    /// The oldest version of the format on its devices.
    pub format: u32,
    /// Whether it is encrypted.
    pub is_encrypted: bool,
    /// A conversion was cut short, so some of it may be in the clear.
    pub is_converting: bool,
    /// The drives that were named.
    pub drives: Vec<DriveReport>,
    /// How many of the store's drives were not named.
    pub missing_drives: usize,
    /// Live items by the bytes of their records: header, key and value.
    pub sizes: Vec<Bucket>,
    /// Live items by the seconds since their segment was opened, which is a little before they were
    /// last written or copied.
    pub ages: Vec<Bucket>,
}

/// How a drive was left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Left {
    /// Formatted, and never started.
    New,
    /// By a clean stop.
    Stopped,
    /// By a crash.
    Crashed,
    /// By a crash under `shutdown` durability, so it will start empty.
    CrashedEmpty,
}

/// One drive of a stopped store.
#[derive(Clone, Debug)]
pub struct DriveReport {
    /// The device's name.
    pub name: String,
    /// Its random id.
    pub id: u64,
    /// How it was left.
    pub left: Left,
    /// When it was left, to within a second.
    pub left_at: SystemTime,
    /// Whether the store has run without it, so that its items do not count.
    pub stale: bool,
    /// The size that it was formatted or resized to.
    pub size_bytes: u64,
    /// The size of each segment.
    pub segment_bytes: u64,
    /// How many segments its logs can use.
    pub segments: u64,
    /// How many partitions it has, each with two logs.
    pub partitions: u32,
    /// Its share of the keys, from 0 to 1.
    pub key_share: f64,
    /// Its live items.
    pub items: u64,
    /// The log space that those items take, including headers and summary entries.
    pub live_bytes: u64,
    /// The rest of its logs' segments.
    pub dead_bytes: u64,
    /// The segments that its logs can use, and do not.
    pub free_bytes: u64,
}

/// The live items whose size or age is in a range.
#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    /// The range's start.
    pub from: u64,
    /// Its end, which is not part of it. The last range has none.
    pub below: Option<u64>,
    /// How many items there are.
    pub items: u64,
    /// The log space that they take.
    pub bytes: u64,
}

/// Reads a stopped store's summaries. `progress` is told the share that is done, from 0 to 1.
pub fn inspect(config: &Config, progress: &mut dyn FnMut(f64)) -> Result<Inspection> {
    let mut store = OfflineStore::open(config, &System, |done| progress(done / 2.0))?;
    let sizes = RefCell::new(Histogram::new([0].into_iter().chain((6..30).map(|bits| 1 << bits))));
    let ages = RefCell::new(Histogram::new(AGE_BOUNDS_SECONDS));
    let live = RefCell::new(vec![Totals::default(); store.members.len()]);
    let count = async |member: &OfflineDrive, segment: RecoveredSegment| {
        let age = member.cx.seconds().saturating_sub(segment.codec.identity.opened_at);
        let RecoveredSegment { codec, end, has_summary, .. } = segment;
        let mut reader =
            EntryReader::new(member.cx.io(), member.cx.store().hasher(), (codec, end), has_summary);
        while let Ok(Some(entries)) = reader.next().await {
            let items =
                entries.iter().filter(|one| one.kind.is_item() && one.tenant != TenantId::RESERVED);
            for entry in items.filter(|one| member.is_indexed(&codec, one)) {
                let totals = Charge::of(entry, codec.identity.generation).totals();
                sizes.borrow_mut().add(entry.size_bytes.into(), totals);
                ages.borrow_mut().add(age.into(), totals);
                live.borrow_mut()[member.cx.number()] += totals;
            }
        }
    };
    store.for_each_drive(
        |done| progress(0.5 + done / 2.0),
        async |member, done| {
            member.each_segment(done, async |segment| count(member, segment).await).await;
        },
    )?;

    let superblocks = store.superblocks();
    let present = PresentDrives::new(&superblocks);
    let drives = store.members.iter().zip(live.into_inner());
    let keyring = store.members[0].cx.store().keyring();
    Ok(Inspection {
        is_encrypted: keyring.is_some(),
        is_converting: keyring.is_some_and(|keyring| keyring.secrets.is_converting),
        format: superblocks
            .iter()
            .map(|superblock| superblock.version())
            .min()
            .expect("there is a drive"),
        drives: drives.map(|(member, live)| describe(member, &present, live)).collect(),
        missing_drives: present.missing(),
        sizes: sizes.into_inner().occupied(),
        ages: ages.into_inner().occupied(),
    })
}

fn describe(member: &OfflineDrive, present: &PresentDrives<'_>, live: Totals) -> DriveReport {
    let (superblock, geometry) = (&member.superblock, member.superblock.geometry);
    let journal_segments = match &superblock.root {
        Root::Journal(journal) => journal.taken().count(),
        Root::Version1(_) => 0,
    };
    let segments = (geometry.segments() - 1).saturating_sub(journal_segments) as u64;
    let segment_bytes = geometry.segment_bytes.into();
    let logs = member.recovered.logs.iter().flat_map(|logs| &logs.segments);
    let free_bytes = segments.saturating_sub(logs.filter(|segment| segment.is_kept).count() as u64)
        * segment_bytes;
    let holds = |share: &usize| present.newest.membership.holder(*share) == superblock.salt;
    let wall_ms = superblock.written_at.wall_ms.min(WALL_MS_END - 1);
    DriveReport {
        name: member.name(),
        id: superblock.salt.0,
        left: match superblock.state {
            State::Stopped if superblock.has_run() => Left::Stopped,
            State::Stopped => Left::New,
            State::Running => Left::Crashed,
            State::RunningVolatile | State::Stale => Left::CrashedEmpty,
        },
        left_at: SystemTime::UNIX_EPOCH + Duration::from_millis(wall_ms),
        stale: present.have_diverged() || present.is_stale(superblock),
        size_bytes: geometry.size_bytes,
        segment_bytes,
        segments,
        partitions: geometry.partitions,
        key_share: (0..SHARES).filter(holds).count() as f64 / SHARES as f64,
        items: live.items,
        live_bytes: live.bytes,
        dead_bytes: (segments * segment_bytes - free_bytes).saturating_sub(live.bytes),
        free_bytes,
    }
}

struct Histogram(Vec<Bucket>);

impl Histogram {
    /// `starts` rise from 0.
    fn new(starts: impl IntoIterator<Item = u64>) -> Self {
        let starts: Vec<_> = starts.into_iter().collect();
        let bucket = |(number, &from): (usize, &u64)| Bucket {
            from,
            below: starts.get(number + 1).copied(),
            items: 0,
            bytes: 0,
        };
        Self(starts.iter().enumerate().map(bucket).collect())
    }

    fn add(&mut self, measure: u64, totals: Totals) {
        let number = self.0.partition_point(|bucket| bucket.from <= measure) - 1;
        self.0[number].items += totals.items;
        self.0[number].bytes += totals.bytes;
    }

    fn occupied(mut self) -> Vec<Bucket> {
        self.0.retain(|bucket| bucket.items > 0);
        self.0
    }
}
