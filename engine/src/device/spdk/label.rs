//! What this process last wrote to a namespace's first pages.
//!
//! Those hold the superblock, which names the store and changes each second. If a new connection finds
//! them as they were, it has reached the same volume, nobody has used that meanwhile, and it has not
//! been rolled back.

use std::io::ErrorKind;

use parking_lot::Mutex;

use super::session::Session;
use crate::device::nvme::loss::Loss;
use crate::device::{Operation, PAGE_BYTES};

const PAGES: usize = 2;

/// A page is none until it has been written, and while it is being written.
#[derive(Default)]
pub(super) struct Label(Mutex<[Option<Box<[u8]>>; PAGES]>);

impl Label {
    /// Notes that a request has started, or that it is durable.
    pub fn note(&self, operation: &Operation, is_durable: bool) {
        let Operation::Write { offset, buffer } = operation else { return };
        if *offset < (PAGES * PAGE_BYTES) as u64 {
            let mut known = self.0.lock();
            let written = known.iter_mut().skip(*offset as usize / PAGE_BYTES);
            for (page, bytes) in written.zip(buffer.chunks(PAGE_BYTES)) {
                *page = is_durable.then(|| bytes.into());
            }
        }
    }

    /// The pages as they are known now, unless neither is.
    pub fn snapshot(&self) -> Option<Snapshot> {
        Some(Snapshot(self.0.lock().clone())).filter(|pages| pages.0.iter().any(Option::is_some))
    }
}

pub(super) struct Snapshot([Option<Box<[u8]>>; PAGES]);

impl Snapshot {
    pub fn verify(&self, session: &mut Session) -> Result<(), Loss> {
        for (number, page) in (0..).zip(&self.0) {
            if let Some(page) = page
                && **page != *session.read_page(number)?
            {
                let message = "another host has used it, or it has been changed or replaced, while it \
                               was disconnected";
                return Err(Loss::lasting(ErrorKind::Other, message));
            }
        }
        Ok(())
    }
}
