//! Shows that a group of writes has gone to this store's volume.
//!
//! A command names its namespace only by a number, which a target can give to another volume before
//! the host hears of it. So a sector of the label is read after the writes, beside their flush.

use std::io::{self, ErrorKind};

use super::label::Sample;
use super::{TargetQueue, WITNESS_TAG};
use crate::device::nvme::loss::Loss;
use crate::device::{BUFFER_BYTES_MAX, Buffer, Completion, Operation, Pool, Region, Request};

pub(super) struct Witness {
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
    pub fn new(sector_bytes: u32) -> io::Result<Self> {
        // A pool can be no smaller, but only the page that is used takes RAM.
        let buffer = Pool::new(Region::anonymous(BUFFER_BYTES_MAX)?).take(sector_bytes as usize);
        Ok(Self { buffer, state: State::Done(None) })
    }

    /// Asks about the writes that have ended so far. A bad answer is final.
    pub fn ask(&mut self) {
        if let State::Done(None) = self.state {
            self.state = State::Due;
        }
    }

    /// None until it is known.
    pub fn answer(&self) -> Option<io::Result<()>> {
        let State::Done(loss) = &self.state else { return None };
        Some(loss.as_ref().map_or(Ok(()), |loss| Err(loss.error())))
    }

    /// Sends the read, if it is due and the queue has room.
    pub fn send(&mut self, queue: &mut impl TargetQueue) {
        let State::Due = self.state else { return };
        let Some(sample) = queue.label().sample() else {
            self.state = State::Done(None);
            return;
        };
        let buffer = self.buffer.take().expect("no read is in flight");
        let operation = Operation::Read { offset: sample.offset(), buffer };
        match queue.submit(Request { tag: WITNESS_TAG, operation }) {
            Ok(()) => self.state = State::Reading(sample),
            Err(request) => self.buffer = Some(buffer_of(request)),
        }
    }

    /// Takes in the read, and fails the device if it shows another volume.
    pub fn receive(
        &mut self,
        Completion { request, result }: Completion,
        queue: &impl TargetQueue,
    ) {
        let buffer = self.buffer.insert(buffer_of(request));
        let State::Reading(sample) = &self.state else { unreachable!("a read was sent") };
        self.state = match result {
            Err(cause) if queue.is_harmless(&cause) => State::Done(None),
            Err(cause) => State::Done(Some(Loss::lasting(cause.kind(), cause.to_string()))),
            Ok(()) if sample.matches(buffer) => State::Done(None),
            // This process has written the page meanwhile.
            Ok(()) if !queue.label().still_has(sample) => State::Due,
            Ok(()) => {
                let message = "another host has written to it, or its volume has been replaced";
                State::Done(Some(Loss::lasting(ErrorKind::ResourceBusy, message)))
            }
        };
        if let State::Done(Some(loss)) = &self.state {
            queue.fail(loss.clone());
        }
    }
}

fn buffer_of(request: Request) -> Buffer {
    let Operation::Read { buffer, .. } = request.operation else { unreachable!("it is a read") };
    buffer
}
