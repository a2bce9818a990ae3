//! A file or block device, reached through the kernel.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FallocateFlags, OFlags, SeekFrom, StatxFlags};
use rustix::io::Errno;

use super::aio::AioQueue;
use super::discard::WithDiscard;
use super::uring::UringQueue;
use super::{
    Access, Completion, Device, DeviceInfo, Disk, Health, KernelBackend, OpenOptions, Operation,
    PAGE_BYTES, Queue, QueueSetup, Region, Request,
};
use crate::error::{Doing, Error, Result};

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
    file: Arc<File>,
    is_block: bool,
    uring: bool,
    _owner: File,
}

impl FileDevice {
    pub fn open(path: &Path, OpenOptions { access, backend, .. }: OpenOptions) -> Result<Self> {
        let name = path.display().to_string();
        let kind = std::fs::metadata(path).map(|metadata| metadata.file_type()).ok();
        let is_block = kind.is_some_and(|kind| kind.is_block_device());
        if kind.is_some_and(|kind| !is_block && !kind.is_file()) {
            return Err(Error::Invalid(format!(
                "{name} is neither a regular file nor a block device; name one of those"
            )));
        }
        if kind.is_none() && path.parent() == Some(Path::new("/dev")) {
            return Err(Error::Invalid(format!("there is no device {name}; check its name")));
        }
        let uring = choose_uring(backend)?;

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

        if let Err(cause) = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT) {
            tracing::warn!(
                "{name} refuses direct I/O ({cause}), so it goes through the page cache: slower, \
                 and outside the memory limit"
            );
        }
        let describe = || format!("read the size of {name}");
        let sector_bytes = sector_bytes(&file, is_block).doing(describe)?;
        if sector_bytes as usize > PAGE_BYTES {
            return Err(Error::Invalid(format!(
                "{name} has sectors of {sector_bytes} bytes; format it with 512 or 4096"
            )));
        }
        let disk = Disk::of(&file);

        let info = DeviceInfo {
            backend: if uring { "uring" } else { "aio" },
            size_bytes: rustix::fs::seek(&file, SeekFrom::End(0)).doing(describe)?,
            sector_bytes,
            volatile_cache: disk.as_ref().is_none_or(Disk::has_volatile_cache),
            // A hole in a file would give up the space that `reserve` set aside.
            discards: disk.as_ref().is_some_and(Disk::discards),
            overhead_bytes: 0,
            name,
        };
        Ok(Self { info, file: Arc::new(file), is_block, uring, _owner: owner })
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
        let file = || Arc::clone(&self.file);
        let queue: Box<dyn Queue> = if self.uring {
            Box::new(UringQueue::new(file(), &setup).doing(|| {
                "make an io_uring queue (raise `ulimit -l`, or use `--backend aio`)".to_owned()
            })?)
        } else {
            Box::new(AioQueue::new(file(), &setup).doing(|| {
                "make an AIO queue (raise fs.aio-max-nr, or use fewer cores)".to_owned()
            })?)
        };
        if !self.info.discards {
            return Ok(queue);
        }
        let queue = WithDiscard::new(queue, file(), setup.doorbell);
        Ok(Box::new(queue.doing(|| "start a thread for discards".to_owned())?))
    }

    fn reserve(&self, size_bytes: u64) -> Result<u64> {
        if self.is_block {
            return Ok(self.info.size_bytes);
        }
        let grown = match rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, size_bytes)
        {
            Err(Errno::OPNOTSUPP) => self.file.set_len(size_bytes.max(self.info.size_bytes)),
            Err(cause) => {
                // A failed call keeps what it got, which would leave the file system full.
                let _ = self.file.set_len(self.info.size_bytes);
                Err(cause.into())
            }
            Ok(()) => Ok(()),
        };
        grown.and_then(|()| self.file.sync_all()).doing(|| {
            let name = &self.info.name;
            format!(
                "reserve {size_bytes} bytes for {name} (free some space, or give a smaller size)"
            )
        })?;
        Ok(size_bytes.max(self.info.size_bytes))
    }

    fn health(&self) -> Option<Health> {
        Health::through_kernel(&self.file)
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        match rustix::fs::seek(&self.file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => None,
            found => Some(found.unwrap_or(offset)),
        }
    }
}

/// Turns the kernel's count of bytes, or its negated error number, into a completion.
pub(super) fn complete(mut request: Request, returned: i64) -> Completion {
    let result = match (usize::try_from(returned), &mut request.operation) {
        (Err(_), _) => Err(io::Error::from_raw_os_error(-returned as i32)),
        (Ok(read), Operation::Read { buffer, .. }) => {
            buffer[read..].fill(0);
            Ok(())
        }
        (Ok(written), Operation::Write { buffer, .. }) if written < buffer.len() => {
            Err(io::Error::other(format!("only {written} of {} bytes written", buffer.len())))
        }
        (Ok(_), _) => Ok(()),
    };
    Completion { request, result }
}

fn choose_uring(backend: KernelBackend) -> Result<bool> {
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
            _ => return locked.doing(|| format!("open {name}")),
        }
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

fn sector_bytes(file: &File, is_block: bool) -> io::Result<u32> {
    if is_block {
        return Ok(rustix::fs::ioctl_blksszget(file)?);
    }
    // Kernels before 6.1, and some file systems, do not say. A page suits them all.
    let stated = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        .map_or(0, |status| status.stx_dio_offset_align);
    Ok(if stated == 0 { PAGE_BYTES as u32 } else { stated.max(512) })
}
