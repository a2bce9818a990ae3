//! Discards on a block device. AIO has no such request and io_uring only lately, so a thread makes
//! the blocking call.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, channel, sync_channel};
use std::thread::JoinHandle;

use super::transfer::OpenFile;
use super::{Completion, Operation, Queue, Request};
use crate::base::doorbell::Doorbell;

const BLKDISCARD: u32 = 0x1277;
const WAITING_MAX: usize = 16;

/// A queue that passes everything but discards to another.
pub(super) struct WithDiscard {
    inner: Box<dyn Queue>,
    thread: Option<(SyncSender<Request>, JoinHandle<()>)>,
    finished: Receiver<Completion>,
}

impl WithDiscard {
    pub fn new(
        inner: Box<dyn Queue>,
        file: Arc<OpenFile>,
        bell: Arc<Doorbell>,
    ) -> io::Result<Self> {
        let (requests, waiting) = sync_channel::<Request>(WAITING_MAX);
        let (report, finished) = channel();
        let thread = std::thread::Builder::new().name("discard".to_owned()).spawn(move || {
            for request in waiting {
                let result = discard(&file.file, &request.operation);
                let _ = report.send(Completion { request, result });
                bell.ring();
            }
        })?;
        Ok(Self { inner, thread: Some((requests, thread)), finished })
    }
}

fn discard(file: &File, operation: &Operation) -> io::Result<()> {
    let &Operation::Discard { offset, bytes } = operation else {
        unreachable!("only discards are sent to this thread");
    };
    // SAFETY: the descriptor is open, and the call only reads the two words of the range.
    match unsafe { libc::ioctl(file.as_raw_fd(), BLKDISCARD as _, &[offset, bytes]) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Queue for WithDiscard {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        match (&request.operation, &self.thread) {
            (Operation::Discard { .. }, Some((requests, _))) => requests
                .try_send(request)
                .map_err(|(TrySendError::Full(back) | TrySendError::Disconnected(back))| back),
            _ => self.inner.submit(request),
        }
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        self.inner.poll(done);
        done.extend(self.finished.try_iter());
    }

    fn arm(&mut self) -> bool {
        self.inner.arm()
    }

    fn abandon(&mut self) {
        self.thread = None;
        self.inner.abandon();
    }
}

impl Drop for WithDiscard {
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.thread.take() {
            drop(requests);
            let _ = thread.join();
        }
    }
}
