//! The size of a new file that is given none.

use std::path::Path;

use rustix::fs::StatFs;
use rustix::process::{Resource, getrlimit};
use windrow_engine::DeviceSpec;

use super::folder_of;

const MIB: u64 = 1 << 20;
/// The smallest drive that the engine takes.
const FILE_BYTES_MIN: u64 = 16 * MIB;
const USUAL_BYTES_MIN: u64 = 1 << 30;
/// With less memory, the write buffers of a file of the usual size would not fit.
const USUAL_MEMORY_BYTES_MIN: u64 = 32 * MIB;
/// How much of a file system's free space new files take at most.
const FREE_PERCENT_MAX: u64 = 80;
const TMPFS_MAGIC: u32 = 0x0102_1994;

/// The size for a server with this much RAM, lowered until each such file among `devices` fits.
pub fn file_bytes(memory_bytes: u64, devices: &[DeviceSpec]) -> u64 {
    let least_bytes = if memory_bytes < USUAL_MEMORY_BYTES_MIN { 0 } else { USUAL_BYTES_MIN };
    let unsized_paths =
        devices.iter().filter(|spec| spec.size_bytes().is_none()).filter_map(DeviceSpec::as_path);
    let new: Vec<_> = unsized_paths.filter(|path| is_new(path)).collect();
    let room_bytes = |system: StatFs| {
        let free_bytes = system.f_bavail * system.f_bsize as u64 / 100 * FREE_PERCENT_MAX;
        // A file in RAM takes no more of it than memcached would.
        free_bytes.min(if is_in_ram(&system) { memory_bytes } else { u64::MAX }) / new.len() as u64
    };
    let systems = new.iter().filter_map(|path| rustix::fs::statfs(folder_of(path)).ok());
    // Some file systems report no size at all.
    let rooms = systems.filter(|system| system.f_blocks > 0).map(room_bytes);
    let limits = rooms.chain(getrlimit(Resource::Fsize).current);
    let bytes = limits.fold((4 * memory_bytes).max(least_bytes), u64::min);
    (bytes / MIB * MIB).max(FILE_BYTES_MIN)
}

pub fn is_in_ram(system: &StatFs) -> bool {
    system.f_type as u32 == TMPFS_MAGIC
}

fn is_new(path: &Path) -> bool {
    path.metadata().map_or(true, |found| found.is_file() && found.len() == 0)
}
