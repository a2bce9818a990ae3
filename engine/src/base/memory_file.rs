//! A file in RAM. Unlike anonymous memory, what it holds outlasts an `exec`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};

use super::memory::HUGE_PAGE_BYTES;

/// It takes RAM only where it has been written.
pub(crate) struct MemoryFile {
    file: OwnedFd,
    size_bytes: Mutex<u64>,
}

impl MemoryFile {
    pub fn new() -> io::Result<Self> {
        Self::adopt(memfd_create("windrow-index", MemfdFlags::CLOEXEC)?)
    }

    pub fn adopt(file: OwnedFd) -> io::Result<Self> {
        Ok(Self { size_bytes: Mutex::new(fstat(&file)?.st_size as u64), file })
    }

    /// Adds `bytes` of zeros, and returns their offset, which is that of a huge page.
    pub fn extend(&self, bytes: usize) -> io::Result<u64> {
        let mut size_bytes = self.size_bytes.lock();
        let end = *size_bytes + bytes.next_multiple_of(HUGE_PAGE_BYTES) as u64;
        ftruncate(&self.file, end)?;
        Ok(std::mem::replace(&mut *size_bytes, end))
    }

    pub fn size_bytes(&self) -> u64 {
        *self.size_bytes.lock()
    }
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
