//! How a device is cut into segments, and its keys into partitions.

use serde::{Deserialize, Serialize};

use super::{Address, BLOCK_BYTES, SegmentId};

const SEGMENT_BYTES_MIN: u64 = 256 << 10;
const SEGMENT_BYTES_MAX: u64 = 4 << 20;

/// A device's layout. It is fixed at format, except that the size can grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Geometry {
    pub size_bytes: u64,
    pub segment_bytes: u32,
    pub partitions: u32,
}

impl Geometry {
    pub const SIZE_BYTES_MIN: u64 = 16 << 20;
    /// Beyond this, addresses would leave an index entry too few bits for its tag.
    pub const SIZE_BYTES_MAX: u64 = 64 << 40;
    /// Sets of partitions are kept as the bits of a word.
    pub const PARTITIONS_MAX: usize = 64;

    /// Segments are many, and there is one partition for every 64 of them at most, so that the free
    /// and open ones are a small share of the device. But they grow early, because the room that is
    /// left at their ends is wasted: the smallest hold only three values of 64 KiB.
    pub fn for_size(size_bytes: u64) -> Option<Self> {
        let steps = [(128, 512 << 10), (512, 1 << 20), (1024, SEGMENT_BYTES_MAX)];
        let target = steps
            .into_iter()
            .fold(0, |bytes, (count, most)| (size_bytes / count).min(most).max(bytes));
        let segment_bytes = 1 << target.clamp(SEGMENT_BYTES_MIN, SEGMENT_BYTES_MAX).ilog2();
        let partitions = match size_bytes >> 30 {
            0..128 => (size_bytes / u64::from(segment_bytes) / 64).min(16) as u32,
            128..1024 => 32,
            _ => 64,
        };
        Some(Self { size_bytes, segment_bytes, partitions }).filter(Self::is_valid)
    }

    pub fn whole_blocks(bytes: u64) -> u64 {
        bytes - bytes % BLOCK_BYTES as u64
    }

    pub fn is_valid(&self) -> bool {
        (Self::SIZE_BYTES_MIN..=Self::SIZE_BYTES_MAX).contains(&self.size_bytes)
            && self.segment_bytes.is_power_of_two()
            && (SEGMENT_BYTES_MIN..=SEGMENT_BYTES_MAX).contains(&self.segment_bytes.into())
            && (1..=Self::PARTITIONS_MAX).contains(&(self.partitions as usize))
            && self.segments() >= 16 * self.partitions as usize
    }

    /// The number of segments, including segment 0, which is in no log.
    pub fn segments(&self) -> usize {
        (self.size_bytes / u64::from(self.segment_bytes)) as usize
    }

    /// The segments that the log can use.
    pub fn log_segments(&self) -> impl Iterator<Item = SegmentId> + use<> {
        (1..self.segments() as u32).map(SegmentId)
    }

    /// The largest unit of writing that wastes little of a segment.
    pub fn unit_bytes_max(&self) -> usize {
        self.segment_bytes as usize / 64
    }

    pub fn start(&self, segment: SegmentId) -> Address {
        Address(u64::from(segment.0) * u64::from(self.segment_bytes))
    }

    /// The segment that holds `address`, and the offset in it.
    pub fn locate(&self, address: Address) -> (SegmentId, u32) {
        let segment = address.0 >> self.segment_bytes.trailing_zeros();
        (SegmentId(segment as u32), address.0 as u32 & (self.segment_bytes - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_within_the_limits_has_a_geometry() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let size_bytes = random.u64(..) >> random.u32(16..44);
            let allowed =
                (Geometry::SIZE_BYTES_MIN..=Geometry::SIZE_BYTES_MAX).contains(&size_bytes);
            assert_eq!(Geometry::for_size(size_bytes).is_some(), allowed, "{size_bytes}");
        }
    }
}
