//! What the host allows a process that drives devices: huge pages, locked memory, direct I/O, and
//! where it may make files. A start and `windrow doctor` judge by the same answers.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, OFlags, StatxFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::sysfs::read;

/// Some Arm kernels offer smaller ones too, which DPDK cannot make a large buffer of.
const HUGE_PAGE_BYTES_MIN: usize = 2 << 20;
/// The kernel follows no longer chain of symbolic links.
const LINKS_MAX: usize = 40;

/// The reserved huge pages of one size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HugePagePool {
    /// The size of each.
    pub page_bytes: usize,
    /// How many there are.
    pub reserved: usize,
    /// How many of those nobody has taken or been promised.
    pub free: usize,
    /// The file that sets how many there are.
    pub setting: PathBuf,
}

impl HugePagePool {
    /// The pool that DPDK would take `bytes` from, which is that of the smallest pages with so much
    /// free. If none has, it is the largest. A kernel without huge pages has none.
    pub fn for_bytes(bytes: usize) -> Option<Self> {
        Self::among(Path::new("/sys/kernel/mm/hugepages"), bytes)
    }

    fn among(folder: &Path, bytes: usize) -> Option<Self> {
        let entries = folder.read_dir().ok()?.flatten();
        let mut pools: Vec<_> = entries.filter_map(|entry| Self::at(&entry.path())).collect();
        pools.sort_by_key(|pool| pool.page_bytes);
        let has_room =
            pools.iter().find(|pool| pool.free > 0 && pool.free * pool.page_bytes >= bytes);
        let largest = || pools.iter().rev().max_by_key(|pool| pool.reserved * pool.page_bytes);
        has_room.or_else(largest).cloned()
    }

    fn at(folder: &Path) -> Option<Self> {
        let kib = folder.file_name()?.to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?;
        let count = |file| read(folder.join(file))?.parse::<usize>().ok();
        Some(Self {
            page_bytes: Some(kib.parse::<usize>().ok()? << 10)
                .filter(|&bytes| bytes >= HUGE_PAGE_BYTES_MIN)?,
            reserved: count("nr_hugepages")?,
            free: count("free_hugepages")?.saturating_sub(count("resv_hugepages")?),
            setting: folder.join("nr_hugepages"),
        })
    }
}

/// How much memory the process may pin for devices, or none if that has no limit.
pub fn locked_bytes_max() -> Option<u64> {
    // The kernel heeds the capability only in the first user namespace, which maps every user.
    let is_first = read("/proc/self/uid_map").is_none_or(|map| map.ends_with(" 4294967295"));
    let is_exempt = is_first
        && capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

/// Turns direct I/O on. Returns the alignment that it needs, if the kernel says.
pub fn use_direct_io(file: &File) -> io::Result<Option<u32>> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    // Kernels before 6.1, and some file systems, do not say.
    let status = status.filter(|status| status.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    let alignment = status.map(|status| status.stx_dio_offset_align);
    // ext4 with `data=journal` takes the flag all the same, and ignores it.
    if alignment == Some(0) {
        return Err(io::Error::other("its file system does not support it"));
    }
    rustix::fs::fcntl_setfl(file, OFlags::DIRECT)?;
    Ok(alignment)
}

/// Whether a file that was made at `path` would be under `/dev`. That is in RAM, so a name there
/// can only mean a device. `/dev/shm` is meant for files.
pub fn is_under_dev(path: &Path) -> bool {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let chain = std::iter::successors(std::path::absolute(path).ok(), follow);
    let end = chain.take(LINKS_MAX).last().unwrap_or_default();
    let folder = end.ancestors().skip(1).find_map(|folder| folder.canonicalize().ok());
    folder.is_some_and(|folder| folder.starts_with("/dev") && !folder.starts_with("/dev/shm"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_huge_pages_that_suffice_are_chosen() {
        let root = tempfile::tempdir().unwrap();
        let reserve = |kib: usize, reserved: usize, free: usize| {
            let folder = root.path().join(format!("hugepages-{kib}kB"));
            std::fs::create_dir_all(&folder).unwrap();
            for (name, count) in [("nr", reserved), ("free", free), ("resv", 0)] {
                std::fs::write(folder.join(format!("{name}_hugepages")), count.to_string())
                    .unwrap();
            }
        };
        let chosen_mib =
            |mib: usize| Some(HugePagePool::among(root.path(), mib << 20)?.page_bytes >> 20);
        reserve(64, 10_000, 10_000);
        assert_eq!(chosen_mib(1), None);
        reserve(2048, 0, 0);
        reserve(512 << 10, 0, 0);
        assert_eq!(chosen_mib(40), Some(2));
        reserve(2048, 30, 20);
        reserve(512 << 10, 1, 1);
        assert_eq!([40, 41, 600].map(chosen_mib), [Some(2), Some(512), Some(512)]);
    }

    #[test]
    fn a_path_is_under_dev_however_it_gets_there() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        std::os::unix::fs::symlink("/dev/mapper/absent", &link).unwrap();
        for path in ["/dev/absent", "/dev/disk/by-id/absent", "/usr/../dev/absent/too"] {
            assert!(is_under_dev(Path::new(path)), "{path}");
        }
        assert!(is_under_dev(&link));
        assert!(!is_under_dev(&file) && !is_under_dev(Path::new("/device")));
        assert!(!is_under_dev(Path::new("/dev/shm/memcached.windrow")));
    }
}
