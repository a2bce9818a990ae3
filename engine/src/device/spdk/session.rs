//! Commands that are waited for one at a time, on a queue pair of their own over TCP.

#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::controller::Controller;
use super::pair::Pair;
use crate::device::PAGE_BYTES;
use crate::device::nvme::loss::Loss;
use crate::device::nvme::reservation::{Command, Commands};

const READ: u8 = 0x02;

pub(super) struct Session {
    /// None after a command that has not ended.
    pair: Option<Pair>,
    buffer: Box<[u8; PAGE_BYTES]>,
    sectors_per_page: u32,
    timeout: Duration,
}

impl Session {
    pub fn new(controller: &Arc<Controller>) -> Result<Self, Loss> {
        let pair = Pair::new(Arc::clone(controller), 1).map_err(|cause| {
            Loss::passing(ErrorKind::Other, format!("it gives no queue: {cause}"))
        })?;
        Ok(Self {
            pair: Some(pair),
            buffer: Box::new([0; PAGE_BYTES]),
            sectors_per_page: PAGE_BYTES as u32 / controller.namespace().sector_bytes,
            timeout: controller.timeout(),
        })
    }

    /// One of the namespace's first pages.
    pub fn read_page(&mut self, number: u32) -> Result<Vec<u8>, Loss> {
        // A command without dword 12 reads one sector.
        let (count, mut page) = (self.sectors_per_page, Vec::with_capacity(PAGE_BYTES));
        let sector_bytes = PAGE_BYTES / count as usize;
        for sector in number * count..(number + 1) * count {
            self.run((READ, sector, 0), sector_bytes)?;
            page.extend_from_slice(&self.buffer[..sector_bytes]);
        }
        Ok(page)
    }

    fn run(&mut self, command: Command, bytes: usize) -> Result<(), Loss> {
        let mut pair = self.pair.take().ok_or_else(Loss::of_connection)?;
        // SAFETY: the pair's one slot is free, and TCP moves no more than the buffer that it is
        // given. The pair is dropped before this returns, unless the command has ended.
        unsafe { pair.start_raw(0, command, &mut self.buffer[..bytes]) }
            .map_err(|_| Loss::of_connection())?;
        let (deadline, mut ended) = (Instant::now() + self.timeout, Vec::new());
        let outcome = loop {
            pair.poll(&mut ended)?;
            match ended.pop() {
                Some((_, outcome)) => break outcome,
                None if Instant::now() > deadline => return Err(Loss::of_patience(self.timeout)),
                None => std::thread::sleep(Duration::from_micros(100)),
            }
        };
        self.pair = Some(pair);
        outcome.map_err(|status| {
            status.loss().unwrap_or(Loss::passing(ErrorKind::Other, status.error().to_string()))
        })
    }
}

impl Commands for Session {
    fn send(&mut self, command: Command, data: &[u8]) -> Result<(), Loss> {
        self.buffer[..data.len()].copy_from_slice(data);
        self.run(command, data.len())
    }

    fn receive(&mut self, command: Command) -> Result<&[u8], Loss> {
        self.buffer.fill(0);
        self.run(command, PAGE_BYTES).map(|()| &self.buffer[..])
    }
}
