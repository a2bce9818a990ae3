//! A file or block device, reached through the kernel.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::aio::AioQueue;
use super::discard::WithDiscard;
use super::host::{Host, System};
use super::network::{Label, RESTART_TIME_MIN, ReadBack, WriteThrough};
use super::nvme::LATE_WRITE_WINDOW;
use super::nvme::keeper::{Keeper, log_unreserved};
use super::nvme::reservation::Reservation;
use super::resources::{is_under_dev, use_direct_io};
use super::sysfs::is_partition;
use super::transfer::OpenFile;
use super::uring::UringQueue;
use super::{
    Access, BUFFER_BYTES_MAX, Descriptors, Device, DeviceInfo, Disk, Health, OpenOptions,
    PAGE_BYTES, Queue, QueueSetup, Region,
};
use crate::base::device_spec::KernelBackend;
use crate::base::error::{Doing, Error, Result};

/// Locked through a descriptor that no ring ever sees, so the lock ends with its process.
const OWNER_LOCK_BYTE: i64 = 0;
/// Locked through the descriptor that does the I/O. The kernel holds that one until a killed
/// process's last write has landed, and a new owner must not read before then.
const IO_LOCK_BYTE: i64 = 1;
/// Long enough for a process that was just killed to be gone.
const OWNER_WAIT: Duration = Duration::from_secs(1);
const IO_WAIT: Duration = Duration::from_secs(30);

pub(super) struct FileDevice {
    info: DeviceInfo,
    open: Arc<OpenFile>,
    is_block: bool,
    uring: bool,
    write_unit_bytes: usize,
    /// Some if its writes must be guarded against a target's crash.
    target: Option<Target>,
    owner: File,
}

/// What is behind a device on a network.
struct Target {
    label: Arc<Label>,
    volatile_cache: bool,
}

impl FileDevice {
    pub fn open(path: &Path, options: OpenOptions) -> Result<Self> {
        let (name, access) = (path.display().to_string(), options.access);
        let metadata = std::fs::metadata(path);
        let is_absent =
            metadata.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound);
        // Opening it gives any other error, with advice.
        let kind = metadata.map(|metadata| metadata.file_type()).ok();
        let is_block = kind.is_some_and(|kind| kind.is_block_device());
        if kind.is_some_and(|kind| !is_block && !kind.is_file()) {
            return Err(Error::Invalid(format!(
                "{name} is neither a regular file nor a block device; name one of those"
            )));
        }
        if is_absent && is_under_dev(path) {
            return Err(Error::Unavailable(format!("there is no device {name}; check its name")));
        }
        // A back end that cannot be used must not leave a new file behind.
        choose_uring(options.backend)?;

        let open = |flags: i32| {
            let mut options = File::options();
            options
                .read(true)
                .write(access != Access::Read)
                .create(access == Access::Create && !is_block)
                .mode(0o600)
                .custom_flags(flags);
            options.open(path)
        };
        let owner = lock(&name, OWNER_WAIT, OWNER_LOCK_BYTE, access, || open(0))?;
        let mut file = lock(&name, IO_WAIT, IO_LOCK_BYTE, access, || open(0))?;
        if is_block {
            // Those locks are a node's, and each container has its own. O_EXCL is the device's, and
            // also shuts out mounts, RAID and LVM.
            drop(file);
            file = lock(&name, OWNER_WAIT, IO_LOCK_BYTE, access, || open(libc::O_EXCL))?;
        }
        if kind.is_none() {
            sync_parent(path).doing(|| format!("flush the folder of {name}"))?;
        }
        Self::new(name, [owner, file], options)
    }

    /// Both descriptors have their locks.
    pub fn new(name: String, [owner, file]: [File; 2], options: OpenOptions) -> Result<Self> {
        let (access, uring) = (options.access, choose_uring(options.backend)?);
        let metadata = file.metadata().doing(|| format!("examine {name}"))?;
        let is_block = metadata.file_type().is_block_device();
        let alignment = use_direct_io(&file).unwrap_or_else(|cause| {
            tracing::warn!(
                "{name} refuses direct I/O ({cause}), so it goes through the page cache: slower, \
                 and outside the memory limit"
            );
            None
        });
        let describe = || format!("read the size of {name}");
        let sector_bytes = match is_block {
            true => rustix::fs::ioctl_blksszget(&file).doing(describe)?,
            false => alignment.map_or(PAGE_BYTES as u32, |bytes| bytes.max(512)),
        };
        if sector_bytes as usize > PAGE_BYTES {
            return Err(Error::Invalid(format!(
                "{name} has sectors of {sector_bytes} bytes; format it with 512 or 4096"
            )));
        }
        let size_bytes = rustix::fs::seek(&file, SeekFrom::End(0)).doing(describe)?;
        if !is_block && access != Access::Read {
            check_size_limit(&name, size_bytes)?;
        }
        let disk = Disk::of(&file);
        let volatile_cache = disk.as_ref().is_none_or(Disk::has_volatile_cache);
        let shared = disk.as_ref().is_some_and(Disk::is_on_a_fabric);
        let holder = Disk::holding(&metadata);
        // If a file's disk cannot lose writes, a flush for each group of them would be all cost.
        let target = (holder.as_ref())
            .filter(|disk| disk.is_on_a_network() && (is_block || disk.has_volatile_cache()))
            .map(|_| Target { label: Arc::default(), volatile_cache });
        // A killed process's last writes may be unflushed, and the engine will ask for no flush. A
        // shared device may be another host's yet, and is written to before its log is read.
        if target.is_some() && !shared && access != Access::Read {
            flush_at_opening(&name, &file)?;
        }

        let info = DeviceInfo {
            backend: if uring { "uring" } else { "aio" },
            size_bytes,
            sector_bytes,
            volatile_cache: volatile_cache && target.is_none(),
            shared,
            times_out: false,
            // A hole in a file would give up the space that `reserve` set aside.
            discards: disk.as_ref().is_some_and(Disk::discards),
            // Only one queue writes, and so reads back and reads the label.
            overhead_bytes: target.as_ref().map_or(0, |_| BUFFER_BYTES_MAX + PAGE_BYTES),
            name,
        };
        let open = Arc::new(OpenFile::new(file, sector_bytes, size_bytes));
        let write_unit_bytes = holder.as_ref().map_or(PAGE_BYTES, Disk::write_unit_bytes);
        Ok(Self { info, open, is_block, uring, write_unit_bytes, target, owner })
    }
}

impl Device for FileDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Region> {
        Region::anonymous(bytes).doing(|| format!("allocate {bytes} bytes of I/O buffers"))
    }

    fn queue(&self, setup: QueueSetup<'_>) -> Result<Box<dyn Queue>> {
        let file = || Arc::clone(&self.open);
        let mut queue: Box<dyn Queue> = if self.uring {
            Box::new(UringQueue::new(file(), &setup).doing(|| {
                "make an io_uring queue (raise `ulimit -l`, or use `--backend aio`)".to_owned()
            })?)
        } else {
            Box::new(AioQueue::new(file(), &setup).doing(|| {
                "make an AIO queue (raise fs.aio-max-nr, or use fewer cores)".to_owned()
            })?)
        };
        if self.info.discards {
            let with_discard = WithDiscard::new(queue, file(), setup.doorbell);
            queue = Box::new(with_discard.doing(|| "start a thread for discards".to_owned())?);
        }
        let Some(Target { label, volatile_cache }) = &self.target else { return Ok(queue) };
        let label = Arc::clone(label);
        let queue = ReadBack::new(queue, setup.depth, label, *volatile_cache, RESTART_TIME_MIN)
            .and_then(|queue| WriteThrough::new(queue, self.info.sector_bytes));
        Ok(Box::new(queue.doing(|| format!("allocate I/O buffers for {}", self.info.name))?))
    }

    fn reserve(&self, size_bytes: u64) -> Result<u64> {
        if self.is_block {
            return Ok(self.info.size_bytes);
        }
        let (file, name) = (&self.open.file, &self.info.name);
        check_size_limit(name, size_bytes)?;
        let had_bytes = self.open.size_bytes.load(Ordering::Relaxed);
        let grown = match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size_bytes) {
            Err(Errno::OPNOTSUPP) => file.set_len(size_bytes.max(had_bytes)),
            Err(cause) => {
                // A failed call keeps what it got, which would leave the file system full.
                let _ = file.set_len(had_bytes);
                Err(cause.into())
            }
            Ok(()) => Ok(()),
        };
        grown.and_then(|()| file.sync_all()).doing(|| {
            format!(
                "reserve {size_bytes} bytes for {name} (free some space, or give a smaller size)"
            )
        })?;
        self.open.size_bytes.store(size_bytes.max(had_bytes), Ordering::Relaxed);
        Ok(size_bytes.max(had_bytes))
    }

    fn claim(&self) -> Result<()> {
        let (OpenFile { file, keeper, .. }, name) = (&*self.open, &self.info.name);
        if !self.info.shared || keeper.get().is_some() {
            return Ok(());
        }
        let started = if is_partition(file) {
            // Other hosts may be using the namespace's other partitions.
            log_unreserved(name, "it is only a partition");
            None
        } else {
            Keeper::start(name, file, Reservation::new(System.random()? as u32)).doing(|| {
                format!("reserve {name} (stop its other user, or release that reservation)")
            })?
        };
        keeper.get_or_init(|| started);
        Ok(())
    }

    fn late_write_window(&self) -> Option<Duration> {
        (self.info.shared && self.open.keeper().is_none()).then_some(LATE_WRITE_WINDOW)
    }

    fn check(&self) -> io::Result<()> {
        if self.is_block {
            return self.open.keeper().map_or(Ok(()), Keeper::check);
        }
        let (metadata, size_bytes) =
            (self.open.file.metadata()?, self.open.size_bytes.load(Ordering::Relaxed));
        if metadata.nlink() == 0 {
            Err(io::Error::other("its file has been deleted"))
        } else if metadata.len() < size_bytes {
            let left = metadata.len();
            Err(io::Error::other(format!(
                "its file has been truncated from {size_bytes} bytes to {left}"
            )))
        } else {
            Ok(())
        }
    }

    fn write_unit_bytes(&self) -> usize {
        self.write_unit_bytes
    }

    fn health(&self) -> Option<Health> {
        Health::through_kernel(&self.open.file)
    }

    fn descriptors(&self) -> io::Result<Option<Descriptors>> {
        Ok(Some([self.owner.try_clone()?.into(), self.open.file.try_clone()?.into()]))
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        match rustix::fs::seek(&self.open.file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => None,
            found => Some(found.unwrap_or(offset)),
        }
    }
}

/// The kernel refuses every write past this limit, however long the file is already.
fn check_size_limit(name: &str, size_bytes: u64) -> Result<()> {
    match getrlimit(Resource::Fsize).current.filter(|&most| most < size_bytes) {
        Some(most) => Err(Error::Invalid(format!(
            "{name} needs {size_bytes} bytes, but this process may write files of only {most}; \
             raise `ulimit -f`, or LimitFSIZE"
        ))),
        None => Ok(()),
    }
}

fn flush_at_opening(name: &str, file: &File) -> Result<()> {
    let flushed = file.sync_data();
    let may_have_died =
        flushed.as_ref().is_err_and(|cause| cause.raw_os_error() == Some(libc::EIO));
    let flushed = flushed.doing(|| format!("flush {name}"));
    if may_have_died { flushed.map_err(Error::unavailable) } else { flushed }
}

pub(super) fn choose_uring(backend: KernelBackend) -> Result<bool> {
    match backend {
        KernelBackend::Aio => Ok(false),
        KernelBackend::Uring => UringQueue::probe()
            .map(|()| true)
            .doing(|| "use io_uring (allow it, or use `--backend aio`)".to_owned()),
        KernelBackend::Auto => Ok(UringQueue::probe()
            .inspect_err(|cause| {
                static NOTICE: Once = Once::new();
                NOTICE
                    .call_once(|| tracing::info!("io_uring is not available ({cause}); using AIO"));
            })
            .is_ok()),
    }
}

/// Opens a descriptor and locks one byte through it, trying for up to `wait`.
fn lock(
    name: &str,
    wait: Duration,
    byte: i64,
    access: Access,
    open: impl Fn() -> io::Result<File>,
) -> Result<File> {
    let deadline = Instant::now() + wait;
    loop {
        let locked = open().and_then(|file| {
            let range = libc::flock {
                l_type: if access == Access::Read { libc::F_RDLCK } else { libc::F_WRLCK } as _,
                l_whence: libc::SEEK_SET as _,
                l_start: byte,
                l_len: 1,
                l_pid: 0,
            };
            // SAFETY: the descriptor is open, and the call only reads `range`.
            match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &range) } {
                0 => Ok(file),
                _ => Err(io::Error::last_os_error()),
            }
        });
        match locked.as_ref().err().and_then(io::Error::raw_os_error) {
            Some(libc::EAGAIN | libc::EBUSY) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Some(libc::EAGAIN | libc::EBUSY) => return Err(Error::InUse(name.to_owned())),
            Some(libc::ENXIO | libc::ENODEV | libc::ENOMEDIUM | libc::EIO) => {
                return locked.doing(|| format!("open {name}")).map_err(Error::unavailable);
            }
            _ => return locked.doing(|| format!("open {name}")),
        }
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}
