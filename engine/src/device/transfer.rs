//! A request that the kernel may carry out in several parts.

use std::fs::File;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::nvme::keeper::Keeper;
use super::{Completion, Operation, Request};

/// The descriptor that a device's queues share.
pub(super) struct OpenFile {
    pub file: File,
    pub sector_bytes: u32,
    /// As it was opened or has been enlarged. A file that is shorter has been truncated.
    pub size_bytes: AtomicU64,
    /// Set once a shared device has been claimed. It is here so that the reservation outlasts every
    /// queue's writes.
    pub keeper: OnceLock<Option<Keeper>>,
}

impl OpenFile {
    pub fn new(file: File, sector_bytes: u32, size_bytes: u64) -> Self {
        Self { file, sector_bytes, size_bytes: AtomicU64::new(size_bytes), keeper: OnceLock::new() }
    }

    pub fn keeper(&self) -> Option<&Keeper> {
        self.keeper.get()?.as_ref()
    }
}

pub(super) struct Transfer {
    pub request: Request,
    /// The whole sectors at the start of the buffer that need no more work.
    pub done_bytes: usize,
}

impl Transfer {
    pub fn new(request: Request) -> Self {
        Self { request, done_bytes: 0 }
    }

    /// Takes in the kernel's count of bytes, or its negated error number. Returns none if the rest
    /// must be submitted.
    pub fn advance(&mut self, returned: i64, file: &OpenFile) -> Option<io::Result<()>> {
        let operation = &mut self.request.operation;
        let Ok(count) = usize::try_from(returned) else {
            // A flush is never tried twice: the second could succeed after the first lost data.
            let again = matches!(-returned as i32, libc::EAGAIN | libc::EINTR)
                && !matches!(operation, Operation::Flush);
            return (!again).then(|| Err(explain(-returned as i32)));
        };
        let reached = self.done_bytes + count;
        let (end, kind) = match operation {
            Operation::Read { offset, buffer } if reached < buffer.len() => {
                let end = *offset + reached as u64;
                if end >= file.size_bytes.load(Ordering::Relaxed) {
                    buffer[reached..].fill(0);
                    return Some(Ok(()));
                }
                (end, io::ErrorKind::UnexpectedEof)
            }
            Operation::Write { offset, buffer } if reached < buffer.len() => {
                (*offset + reached as u64, io::ErrorKind::WriteZero)
            }
            _ => return Some(Ok(())),
        };
        // Direct I/O can go on only from the start of a sector.
        let whole = reached - reached % file.sector_bytes as usize;
        let is_stuck = std::mem::replace(&mut self.done_bytes, whole) == whole;
        is_stuck.then(|| Err(io::Error::new(kind, format!("the kernel stopped at byte {end}"))))
    }

    pub fn complete(self, result: io::Result<()>) -> Completion {
        Completion { request: self.request, result }
    }
}

/// Linux reports a reservation conflict as "Invalid exchange".
fn explain(error_number: i32) -> io::Error {
    match error_number {
        libc::EBADE => io::Error::new(
            io::ErrorKind::ResourceBusy,
            "another host has reserved it (a reservation conflict); stop that host, or release \
             its reservation",
        ),
        _ => io::Error::from_raw_os_error(error_number),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::device::{BUFFER_BYTES_MAX, Pool, Region};

    #[test]
    fn a_short_transfer_goes_on_from_its_last_whole_sector_until_it_gets_no_further() {
        let file = tempfile::tempfile().unwrap();
        let file = OpenFile::new(file, 512, 1 << 20);
        let pool = Pool::new(Region::anonymous(BUFFER_BYTES_MAX).unwrap());
        let operations = || {
            let [read, write] = [(); 2].map(|()| pool.take(4096).unwrap());
            [
                Operation::Read { offset: 0, buffer: read },
                Operation::Write { offset: 0, buffer: Arc::new(write) },
            ]
        };
        for (last, succeeds) in [(2560, true), (0, false), (100, false), (-5, false)] {
            for operation in operations() {
                let mut transfer = Transfer::new(Request { tag: 0, operation });
                for (returned, done_bytes) in [(1024, 1024), (-libc::EINTR, 1024), (600, 1536)] {
                    assert!(transfer.advance(returned.into(), &file).is_none());
                    assert_eq!(transfer.done_bytes, done_bytes);
                }
                assert_eq!(transfer.advance(last, &file).unwrap().is_ok(), succeeds);
            }
        }
    }
}
