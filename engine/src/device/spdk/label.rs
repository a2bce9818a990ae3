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
/// Enough for a superblock's checksum, and the salt that names its drive.
const SAMPLE_BYTES: usize = 64;

/// A page is none until it has been written, and while it is being written.
#[derive(Default)]
pub(super) struct Label(Mutex<[Option<Box<[u8]>>; PAGES]>);

impl Label {
    /// Notes that a request has started, or that it is durable.
    pub fn note(&self, operation: &Operation, is_durable: bool) {
        let (offset, bytes, written) = match operation {
            Operation::Write { offset, buffer } => (*offset, buffer.len() as u64, &buffer[..]),
            Operation::Discard { offset, bytes } => (*offset, *bytes, &[][..]),
            Operation::Read { .. } | Operation::Flush => return,
        };
        if offset >= (PAGES * PAGE_BYTES) as u64 {
            return;
        }
        for (page, start) in self.0.lock().iter_mut().zip((0..).step_by(PAGE_BYTES)) {
            if offset < start + PAGE_BYTES as u64 && start < offset.saturating_add(bytes) {
                let whole = start
                    .checked_sub(offset)
                    .and_then(|skip| written.get(skip as usize..skip as usize + PAGE_BYTES));
                *page = whole.filter(|_| is_durable).map(Box::from);
            }
        }
    }

    /// The start of a page that is known now, if either is.
    pub fn sample(&self) -> Option<Sample> {
        self.0
            .lock()
            .iter()
            .enumerate()
            .find_map(|(page, bytes)| Some(Sample { page, bytes: *bytes.as_ref()?.first_chunk()? }))
    }

    /// False if the sample's page has been written since, or is being written.
    pub fn still_has(&self, sample: &Sample) -> bool {
        self.0.lock()[sample.page].as_ref().is_some_and(|bytes| sample.matches(bytes))
    }

    /// The pages as they are known now, unless neither is.
    pub fn snapshot(&self) -> Option<Snapshot> {
        Some(Snapshot(self.0.lock().clone())).filter(|pages| pages.0.iter().any(Option::is_some))
    }
}

pub(super) struct Sample {
    page: usize,
    bytes: [u8; SAMPLE_BYTES],
}

impl Sample {
    pub fn offset(&self) -> u64 {
        (self.page * PAGE_BYTES) as u64
    }

    pub fn matches(&self, sector: &[u8]) -> bool {
        sector.starts_with(&self.bytes)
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
