//! The huge pages that the process's PCIe devices take, and the kernel pins.
//!
//! DPDK cannot start twice, and goes on in silence when it cannot pin a page. The controller would
//! then look dead. So the host is checked first, for all that the devices will ever take.

use parking_lot::Mutex;

use crate::base::error::{Error, Result};
use crate::device::resources::{HugePagePool, locked_bytes_max};
use crate::device::sysfs::read;

static PROMISED_BYTES: Mutex<usize> = Mutex::new(0);

/// One device's part.
pub(super) struct Pinned {
    bytes: usize,
    /// What pages of over 2 MiB make the process take beyond that.
    pub rounding_bytes: usize,
}

impl Pinned {
    /// `bytes` is a multiple of 2 MiB.
    pub fn promise(name: &str, bytes: usize) -> Result<Self> {
        let mut promised_bytes = PROMISED_BYTES.lock();
        let all_bytes = *promised_bytes + bytes;
        let lacking_bytes = all_bytes.saturating_sub(held_bytes());
        let Some(HugePagePool { page_bytes, free, setting, .. }) =
            HugePagePool::for_bytes(lacking_bytes)
        else {
            return Err(Error::Invalid(format!(
                "{name} needs huge pages, which this kernel lacks; use its block device instead"
            )));
        };
        let (needed, page_mib) = (lacking_bytes.div_ceil(page_bytes), page_bytes >> 20);
        if free < needed {
            return Err(Error::Invalid(format!(
                "{name} needs {needed} huge pages of {page_mib} MiB, but {free} are free; raise {} by {}",
                setting.display(),
                needed - free
            )));
        }
        let locked_bytes = all_bytes.next_multiple_of(page_bytes);
        if let Some(most) = locked_bytes_max().filter(|&most| most < locked_bytes as u64) {
            return Err(Error::Invalid(format!(
                "{name} needs {} KiB of locked memory, but {} are allowed; raise `ulimit -l`, or \
                 LimitMEMLOCK",
                locked_bytes >> 10,
                most >> 10
            )));
        }
        let added_bytes = locked_bytes - promised_bytes.next_multiple_of(page_bytes);
        *promised_bytes = all_bytes;
        Ok(Self { bytes, rounding_bytes: added_bytes.saturating_sub(bytes) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        *PROMISED_BYTES.lock() -= self.bytes;
    }
}

/// The huge pages that the process has already.
fn held_bytes() -> usize {
    let status = read("/proc/self/status").unwrap_or_default();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("HugetlbPages:")?.strip_suffix("kB"));
    kib.and_then(|kib| kib.trim().parse::<usize>().ok()).unwrap_or(0) << 10
}
