//! An NVMe drive's own account of its health: log page 2 of the NVMe base specification.

use std::fs::File;

use super::Disk;
use super::nvme::passthrough::Passthrough;

pub(super) const PAGE_BYTES: usize = 512;
const LOG_ID: u32 = 2;
/// A data unit is a thousand sectors of 512 bytes.
const UNIT_BYTES: u64 = 512_000;
/// By bit.
const WARNINGS: [&str; 5] = [
    "little spare flash",
    "temperature",
    "degraded reliability",
    "read-only",
    "failed power-loss backup",
];

/// What a drive reports of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    /// NVMe's critical warnings, a bit each.
    pub warnings: u8,
    /// Its composite temperature.
    pub temperature_celsius: i32,
    /// How much of its spare flash is left.
    pub spare_percent: u8,
    /// How much of its rated life is used. It may pass 100.
    pub used_percent: u8,
    /// What hosts have written to it in its life.
    pub written_bytes: u64,
    /// Errors that it could not recover from.
    pub media_errors: u64,
}

impl Health {
    /// None for a page of zeros, which is what a software target gives.
    pub(super) fn decode(page: &[u8; PAGE_BYTES]) -> Option<Self> {
        let count = |at: usize| {
            let count = u128::from_le_bytes(page[at..at + 16].try_into().expect("16 bytes"));
            u64::try_from(count).unwrap_or(u64::MAX)
        };
        page.iter().any(|&byte| byte != 0).then(|| Self {
            warnings: page[0],
            temperature_celsius: i32::from(u16::from_le_bytes([page[1], page[2]])) - 273,
            spare_percent: page[3],
            used_percent: page[5],
            written_bytes: count(48).saturating_mul(UNIT_BYTES),
            media_errors: count(160),
        })
    }

    /// Asks an NVMe block device, which the kernel allows only with `CAP_SYS_ADMIN`.
    pub fn through_kernel(device: &File) -> Option<Self> {
        Disk::of(device).filter(Disk::is_nvme)?;
        let mut commands = Passthrough::new(device).ok()?;
        Self::decode(commands.log_page(LOG_ID, PAGE_BYTES).ok()?.try_into().ok()?)
    }

    /// The warnings, in words.
    pub fn concerns(&self) -> Vec<&'static str> {
        let raised = (0..u8::BITS as usize).filter(|bit| self.warnings >> bit & 1 == 1);
        raised.map(|bit| WARNINGS.get(bit).copied().unwrap_or("another warning")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_read_at_the_specifications_offsets() {
        let mut page = [0; PAGE_BYTES];
        assert_eq!(Health::decode(&page), None);
        page[..6].copy_from_slice(&[0b1001, 0x43, 0x01, 90, 10, 104]);
        (page[32], page[49], page[160]) = (7, 1, 3);
        let health = Health::decode(&page).unwrap();
        assert_eq!(
            (health.temperature_celsius, health.spare_percent, health.used_percent),
            (50, 90, 104)
        );
        assert_eq!((health.written_bytes, health.media_errors), (256 * 512_000, 3));
        assert_eq!(health.concerns(), ["little spare flash", "read-only"]);
    }
}
