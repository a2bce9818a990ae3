//! The parameters of one seed's simulation.

use fastrand::Rng;

use crate::base::config::Durability;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Load {
    /// Few keys, mostly small.
    Light,
    /// Live data is near half of a drive.
    Half,
    /// Live data is near three quarters of a drive, in values that fit its segments well.
    Dense,
    /// More than fits.
    Heavy,
}

/// What goes wrong besides crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    None,
    /// Flipped bits, bad sectors, read errors, and lost and misdirected writes.
    Media,
    /// Failed writes and flushes, a full file system, and requests that never end.
    Failures,
    /// For some seconds, every read fails or the connection is lost. No data is lost.
    Outages,
    Stalls,
    /// The wall clock jumps, either way, while the store is down.
    Clock,
    /// Drives go missing, and come back.
    Absences,
    /// The store is resized between runs, through power cuts too.
    Resizes,
    /// Now and then the store is one in format 1 again.
    Migrations,
}

#[derive(Clone, Debug)]
pub(super) struct Scenario {
    pub load: Load,
    pub trouble: Trouble,
    pub durability: Durability,
    pub evict: bool,
    pub disks: usize,
    pub disk_bytes: usize,
    pub partitions: u32,
    pub unit_bytes: usize,
    pub keys: usize,
    pub tag_mask: u32,
    /// If set, an index size that is too small for the keys.
    pub index_buckets: Option<usize>,
    /// Each run has a write budget, which it is likely to use up.
    pub budgeted: bool,
    /// Compression is on in some runs, so that a run finds both compressed and plain values.
    pub compresses: bool,
    /// The keys belong to three tenants, which use the same key names. The first tenant's quota is
    /// too small for its keys.
    pub tenants: bool,
    pub encryption: Encryption,
}

/// An encrypted store's master key is now and then replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encryption {
    Never,
    Always,
    /// The store is converted between two runs, through power cuts too.
    Later,
}

impl Scenario {
    pub fn draw(random: &mut Rng) -> Self {
        use Trouble::{Absences, Clock, Failures, Media, Outages, Resizes, Stalls};
        let trouble =
            [Media, Media, Media, Failures, Stalls, Clock, Absences, Resizes, Outages, Outages]
                .get(random.usize(..16));
        let trouble = match trouble {
            None if random.u8(..3) == 0 => Trouble::Migrations,
            trouble => trouble.copied().unwrap_or(Trouble::None),
        };
        let disks = match trouble {
            Absences => random.usize(2..=3),
            Resizes => 3,
            _ => 1 + usize::from(random.u8(..8) == 0),
        };
        let load = [Load::Half, Load::Half, Load::Dense, Load::Heavy, Load::Heavy]
            .get(random.usize(..20))
            .copied()
            .filter(|_| disks == 1)
            .unwrap_or(Load::Light);
        let evict = trouble == Absences || random.u8(..3) != 0;
        let crowded = evict && trouble != Resizes && random.u8(..5) == 0;
        let partitions = match random.u8(..8) {
            _ if load == Load::Dense || disks > 1 => 1,
            0 => 8,
            1 if load == Load::Light => 8,
            2 => 2,
            _ => 1,
        };
        let scale = if partitions == 8 { 2 } else { 1 };
        let mut scenario = Self {
            load,
            trouble,
            durability: match random.u8(..20) {
                0 => Durability::Shutdown,
                1..6 => Durability::Always,
                6..9 => Durability::Periodic,
                _ => Durability::Consistent,
            },
            evict,
            disks,
            disk_bytes: scale * (16 << 20),
            partitions,
            unit_bytes: if load != Load::Dense && random.u8(..5) == 0 { 16 << 10 } else { 4 << 10 },
            keys: match load {
                Load::Light => random.usize(4..100),
                Load::Half => 170 * scale,
                Load::Dense => 820,
                Load::Heavy => 500 * scale,
            },
            tag_mask: if !crowded && random.u8(..3) == 0 { 1 } else { u32::MAX },
            index_buckets: crowded.then(|| random.usize(3..8)),
            budgeted: evict && random.u8(..12) == 0,
            // Only a light load fits in the quotas of the second and third tenants.
            tenants: evict
                && load == Load::Light
                && !crowded
                && trouble != Outages
                && random.bool(),
            compresses: random.bool(),
            encryption: Encryption::Never,
        };
        // The model cannot tell what has expired during a tool's run, once the clock is set back.
        let may_convert = matches!(trouble, Trouble::None | Trouble::Migrations | Stalls)
            && matches!(load, Load::Light | Load::Half)
            && !crowded;
        scenario.encryption = match random.clone().u8(..4) {
            0 | 1 if may_convert => Encryption::Later,
            0 if trouble != Trouble::Migrations => Encryption::Always,
            _ => Encryption::Never,
        };
        scenario
    }

    /// The size of each partition's index at a start.
    pub fn index_buckets(&self) -> usize {
        self.index_buckets.unwrap_or(if self.load == Load::Light { 96 } else { 192 })
    }

    pub fn value_bytes(&self, random: &mut Rng) -> usize {
        match (self.load, random.u8(..100)) {
            (Load::Dense, _) => random.usize(14_000..18_000),
            (_, 0..2) => random.usize(65_537..200_000),
            (Load::Light, 2..6) => random.usize(..=65_536),
            // Such a value nearly fills a unit, so a round closes its batch.
            (Load::Light, 6..14) if self.unit_bytes > 4096 => random.usize(13_500..15_800),
            (Load::Light, 6..25) => random.usize(..6000),
            (Load::Light, _) | (_, 2..10) => random.usize(..200),
            _ => random.usize(25_000..=65_536),
        }
    }
}
