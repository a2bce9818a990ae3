//! A queue on kernel AIO, for hosts and containers that deny io_uring.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use slab::Slab;

use super::transfer::{OpenFile, Transfer};
use super::{Completion, Operation, Queue, QueueSetup, Request};
use crate::base::doorbell::Doorbell;

// From linux/aio_abi.h.
const IOCB_CMD_PREAD: u16 = 0;
const IOCB_CMD_PWRITE: u16 = 1;
const IOCB_CMD_FDSYNC: u16 = 3;
const IOCB_FLAG_RESFD: u32 = 1;

/// `struct iocb`, little-endian.
#[repr(C)]
#[derive(Default)]
struct ControlBlock {
    data: u64,
    key: u32,
    rw_flags: u32,
    opcode: u16,
    priority: i16,
    fd: u32,
    buffer: u64,
    bytes: u64,
    offset: u64,
    reserved: u64,
    flags: u32,
    event_fd: u32,
}

/// `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    data: u64,
    block: u64,
    result: i64,
    result2: i64,
}

pub(super) struct AioQueue {
    context: libc::c_ulong,
    in_flight: Slab<Transfer>,
    /// Requests of `in_flight` that the kernel has not taken yet.
    unsent: Vec<ControlBlock>,
    /// The addresses of `unsent`, as `io_submit` wants them.
    addresses: Vec<usize>,
    /// Requests that ended without the kernel.
    ended: Vec<Completion>,
    events: Box<[Event]>,
    file: Arc<OpenFile>,
    doorbell: Arc<Doorbell>,
    is_abandoned: bool,
}

impl AioQueue {
    pub fn new(file: Arc<OpenFile>, setup: &QueueSetup<'_>) -> io::Result<Self> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the call only writes the new context's id to `context`.
        if unsafe { libc::syscall(libc::SYS_io_setup, setup.depth, &mut context) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            context,
            in_flight: Slab::with_capacity(setup.depth),
            unsent: Vec::with_capacity(setup.depth),
            addresses: Vec::with_capacity(setup.depth),
            ended: Vec::new(),
            events: vec![Event::default(); setup.depth].into(),
            file,
            doorbell: Arc::clone(&setup.doorbell),
            is_abandoned: false,
        })
    }

    fn send(&mut self) {
        while !self.unsent.is_empty() {
            self.addresses.clear();
            self.addresses.extend(self.unsent.iter_mut().map(|block| &raw mut *block as usize));
            let (count, blocks) = (self.addresses.len(), self.addresses.as_ptr());
            // SAFETY: the kernel copies the blocks during the call. Their buffers stay in
            // `in_flight` until their events are read, and `drop` waits for those or leaks them.
            let sent = unsafe { libc::syscall(libc::SYS_io_submit, self.context, count, blocks) };
            if let Ok(sent @ 1..) = usize::try_from(sent) {
                self.unsent.drain(..sent);
                continue;
            }
            // The error is the first block's alone.
            let cause = io::Error::last_os_error();
            if cause.kind() == io::ErrorKind::WouldBlock {
                return;
            }
            let transfer = self.in_flight.remove(self.unsent.remove(0).data as usize);
            self.ended.push(transfer.complete(Err(cause)));
        }
    }

    /// Queues what is left of a request.
    fn push(&mut self, slot: usize) {
        let Transfer { request, done_bytes } = &mut self.in_flight[slot];
        let (opcode, offset, buffer, bytes) = match &mut request.operation {
            Operation::Read { offset, buffer } => {
                (IOCB_CMD_PREAD, *offset, buffer.as_mut_ptr() as u64, buffer.len())
            }
            Operation::Write { offset, buffer } => {
                (IOCB_CMD_PWRITE, *offset, buffer.as_ptr() as u64, buffer.len())
            }
            Operation::Flush => (IOCB_CMD_FDSYNC, 0, 0, 0),
            Operation::Discard { .. } => {
                return self.ended.push(self.in_flight.remove(slot).complete(Ok(())));
            }
        };
        let skip = *done_bytes as u64;
        self.unsent.push(ControlBlock {
            data: slot as u64,
            opcode,
            fd: self.file.file.as_raw_fd() as u32,
            buffer: buffer + skip,
            bytes: bytes as u64 - skip,
            offset: offset + skip,
            flags: IOCB_FLAG_RESFD,
            event_fd: self.doorbell.as_fd().as_raw_fd() as u32,
            ..ControlBlock::default()
        });
    }
}

impl Queue for AioQueue {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        if self.in_flight.len() + self.ended.len() == self.events.len() {
            return Err(request);
        }
        let slot = self.in_flight.insert(Transfer::new(request));
        self.push(slot);
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        self.send();
        done.append(&mut self.ended);
        if self.in_flight.is_empty() {
            return;
        }
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        let (room, events) = (self.events.len(), self.events.as_mut_ptr());
        // SAFETY: the call writes at most `room` events, and `events` holds that many.
        let count = unsafe {
            libc::syscall(libc::SYS_io_getevents, self.context, 0usize, room, events, &at_once)
        };
        for index in 0..usize::try_from(count).unwrap_or(0) {
            let (slot, returned) = (self.events[index].data as usize, self.events[index].result);
            match self.in_flight[slot].advance(returned, &self.file) {
                Some(result) => done.push(self.in_flight.remove(slot).complete(result)),
                None => self.push(slot),
            }
        }
    }

    fn arm(&mut self) -> bool {
        self.unsent.is_empty() && self.ended.is_empty()
    }

    fn abandon(&mut self) {
        self.is_abandoned = true;
    }
}

impl Drop for AioQueue {
    fn drop(&mut self) {
        if self.is_abandoned && !self.in_flight.is_empty() {
            // The reservation stays too, so that the next owner has the target end these requests.
            std::mem::forget(self.file.keeper().map(|_| Arc::clone(&self.file)));
            return std::mem::forget(std::mem::take(&mut self.in_flight));
        }
        // SAFETY: the context is this queue's. The call returns once its requests have ended, and
        // only then are their buffers dropped.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}
