//! Shows that a group of writes has gone to this store's volume.
//!
//! A command names its namespace only by a number, which a target can give to another volume before
//! the host hears of it. So a sector of the label is read after the writes, beside their flush.

use std::io::{self, ErrorKind};

use super::label::Sample;
use super::queue::SpdkQueue;
use crate::device::nvme::loss::Loss;
use crate::device::{
    BUFFER_BYTES_MAX, Buffer, Completion, Operation, Pool, Queue, Region, Request,
};

pub(super) struct Witness {
    tag: u64,
    /// None while its read is in flight.
    buffer: Option<Buffer>,
    state: State,
}

enum State {
    Due,
    Reading(Sample),
    Done(Option<Loss>),
}

impl Witness {
    /// Its reads carry `tag`.
    pub fn new(tag: u64, sector_bytes: u32) -> io::Result<Self> {
        // A pool can be no smaller, but only the page that is used takes RAM.
        let buffer = Pool::new(Region::anonymous(BUFFER_BYTES_MAX)?).take(sector_bytes as usize);
        Ok(Self { tag, buffer, state: State::Done(None) })
    }

    /// Asks about the writes that have ended so far.
    pub fn ask(&mut self) {
        self.state = State::Due;
    }

    /// None until it is known.
    pub fn answer(&self) -> Option<io::Result<()>> {
        let State::Done(loss) = &self.state else { return None };
        Some(loss.as_ref().map_or(Ok(()), |loss| Err(loss.error())))
    }

    /// Sends the read, if it is due and the queue has room.
    pub fn send(&mut self, queue: &mut SpdkQueue) {
        let State::Due = self.state else { return };
        let Some(sample) = queue.link().label.sample() else {
            // Nothing is known before the first superblock has been written.
            self.state = State::Done(None);
            return;
        };
        let buffer = self.buffer.take().expect("no read is in flight");
        let operation = Operation::Read { offset: sample.offset(), buffer };
        match queue.submit(Request { tag: self.tag, operation }) {
            Ok(()) => self.state = State::Reading(sample),
            Err(request) => self.buffer = Some(buffer_of(request)),
        }
    }

    /// Takes in the read, and fails the device if it shows another volume.
    pub fn receive(&mut self, Completion { request, result }: Completion, queue: &SpdkQueue) {
        let buffer = self.buffer.insert(buffer_of(request));
        let State::Reading(sample) = &self.state else { unreachable!("a read was sent") };
        // A failed read proves nothing, and read errors must not stop writes.
        self.state = if result.is_err() || sample.matches(buffer) {
            State::Done(None)
        } else if !queue.link().label.still_has(sample) {
            // This process has written the page meanwhile.
            State::Due
        } else {
            let message = "another host has written to it, or its volume has been replaced";
            let loss = Loss::lasting(ErrorKind::ResourceBusy, message);
            queue.fail(loss.clone());
            State::Done(Some(loss))
        };
    }
}

fn buffer_of(request: Request) -> Buffer {
    let Operation::Read { buffer, .. } = request.operation else { unreachable!("it is a read") };
    buffer
}
