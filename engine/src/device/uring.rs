//! A queue on io_uring: one system call submits a whole turn's requests, and completions are read
//! from shared memory.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering, fence};

use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};
use slab::Slab;

use super::resources::locked_bytes_max;
use super::transfer::{OpenFile, Transfer};
use super::{Buffer, Completion, Operation, Pool, Queue, QueueSetup, Request};

const FILE: Fixed = Fixed(0);

/// By all of the process's queues.
static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct UringQueue {
    ring: IoUring,
    in_flight: Slab<Transfer>,
    depth: usize,
    /// The pools that the ring has pinned, by their index in it.
    registered: Vec<Arc<Pool>>,
    file: Arc<OpenFile>,
    is_abandoned: bool,
}

impl UringQueue {
    /// Whether this process may use io_uring, and the kernel has the requests that are needed.
    pub fn probe() -> io::Result<()> {
        let mut probe = Probe::new();
        IoUring::new(2)?.submitter().register_probe(&mut probe)?;
        if probe.is_supported(opcode::Read::CODE) {
            Ok(())
        } else {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    pub fn new(file: Arc<OpenFile>, setup: &QueueSetup<'_>) -> io::Result<Self> {
        let entries = setup.depth.next_power_of_two() as u32;
        // A polling core needs no interrupt to learn of completions. Kernels before 5.19 refuse
        // these flags.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .build(entries)
            .or_else(|_| IoUring::new(entries))?;
        ring.submitter().register_files(&[file.file.as_raw_fd()])?;
        ring.submitter().register_eventfd(setup.doorbell.as_fd().as_raw_fd())?;
        let registered = register_pools(&ring, setup.pools);
        PINNED_BYTES.fetch_add(bytes_of(&registered), Ordering::Relaxed);
        let in_flight = Slab::with_capacity(setup.depth);
        Ok(Self { ring, in_flight, depth: setup.depth, registered, file, is_abandoned: false })
    }

    fn pool_index(registered: &[Arc<Pool>], buffer: &Buffer) -> Option<u16> {
        registered.iter().position(|pool| buffer.is_from(pool)).map(|index| index as u16)
    }

    fn entry(&mut self, slot: usize) -> squeue::Entry {
        let Transfer { request, done_bytes } = &mut self.in_flight[slot];
        match &mut request.operation {
            Operation::Read { offset, buffer } => {
                let (rest, offset) = (&mut buffer[*done_bytes..], *offset + *done_bytes as u64);
                let (start, len) = (rest.as_mut_ptr(), rest.len() as u32);
                match Self::pool_index(&self.registered, buffer) {
                    Some(pool) => {
                        opcode::ReadFixed::new(FILE, start, len, pool).offset(offset).build()
                    }
                    None => opcode::Read::new(FILE, start, len).offset(offset).build(),
                }
            }
            Operation::Write { offset, buffer } => {
                let (rest, offset) = (&buffer[*done_bytes..], *offset + *done_bytes as u64);
                let (start, len) = (rest.as_ptr(), rest.len() as u32);
                match Self::pool_index(&self.registered, buffer) {
                    Some(pool) => {
                        opcode::WriteFixed::new(FILE, start, len, pool).offset(offset).build()
                    }
                    None => opcode::Write::new(FILE, start, len).offset(offset).build(),
                }
            }
            Operation::Flush => opcode::Fsync::new(FILE).flags(FsyncFlags::DATASYNC).build(),
            Operation::Discard { .. } => opcode::Nop::new().build(),
        }
    }

    fn push(&mut self, slot: usize) {
        let entry = self.entry(slot).user_data(slot as u64);
        // SAFETY: the request, and so its buffer, stays in `in_flight` until its completion is
        // read, and `drop` waits for that or leaks it.
        unsafe { self.ring.submission().push(&entry) }.expect("the ring holds `depth` entries");
    }
}

/// Half of the locked-memory limit, as many kernels charge the rings themselves to it.
fn pinned_bytes_max() -> usize {
    locked_bytes_max().map_or(usize::MAX, |bytes| bytes as usize / 2)
}

fn bytes_of(pools: &[Arc<Pool>]) -> usize {
    pools.iter().map(|pool| pool.span().1).sum()
}

/// Pins as many of the pools as there is room for.
fn register_pools(ring: &IoUring, pools: &[Arc<Pool>]) -> Vec<Arc<Pool>> {
    let room_bytes = pinned_bytes_max().saturating_sub(PINNED_BYTES.load(Ordering::Relaxed));
    for count in (1..=pools.len()).rev().filter(|&count| bytes_of(&pools[..count]) <= room_bytes) {
        let spans: Vec<_> = pools[..count]
            .iter()
            .map(|pool| pool.span())
            .map(|(start, iov_len)| libc::iovec { iov_base: start.cast(), iov_len })
            .collect();
        // SAFETY: the queue keeps these pools for as long as it keeps the ring.
        match unsafe { ring.submitter().register_buffers(&spans) } {
            Ok(()) => return pools[..count].to_vec(),
            Err(cause) => tracing::debug!("cannot register {count} buffer pools: {cause}"),
        }
    }
    Vec::new()
}

impl Queue for UringQueue {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        if self.in_flight.len() == self.depth {
            return Err(request);
        }
        let slot = self.in_flight.insert(Transfer::new(request));
        self.push(slot);
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        if self.in_flight.is_empty() {
            return;
        }
        self.ring.completion().disable_eventfd();
        let submission = self.ring.submission();
        let enter = !submission.is_empty() || submission.taskrun();
        drop(submission);
        if enter {
            // A refusal for want of memory leaves the entries in the ring for the next turn.
            let _ = self.ring.submit();
        }
        loop {
            let Some(entry) = self.ring.completion().next() else { break };
            let slot = entry.user_data() as usize;
            match self.in_flight[slot].advance(entry.result().into(), &self.file) {
                Some(result) => done.push(self.in_flight.remove(slot).complete(result)),
                None => self.push(slot),
            }
        }
    }

    fn arm(&mut self) -> bool {
        self.ring.completion().enable_eventfd();
        fence(Ordering::SeqCst);
        let (_, submission, completion) = self.ring.split();
        submission.is_empty() && !submission.taskrun() && completion.is_empty()
    }

    fn abandon(&mut self) {
        self.is_abandoned = true;
    }
}

impl Drop for UringQueue {
    fn drop(&mut self) {
        if self.is_abandoned && !self.in_flight.is_empty() {
            // The reservation stays too, so that the next owner has the target end these requests.
            std::mem::forget(self.file.keeper().map(|_| Arc::clone(&self.file)));
            return std::mem::forget(std::mem::take(&mut self.in_flight));
        }
        while !self.in_flight.is_empty() {
            let _ = self.ring.submit_and_wait(1);
            for entry in self.ring.completion() {
                self.in_flight.remove(entry.user_data() as usize);
            }
        }
        // The kernel tears a ring down in the background, and would hold the file's lock meanwhile.
        let _ = self.ring.submitter().unregister_files();
        PINNED_BYTES.fetch_sub(bytes_of(&self.registered), Ordering::Relaxed);
    }
}
