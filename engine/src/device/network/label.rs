//! What a device's first pages must hold.
//!
//! They are the start of the store's header, which names the drive. A device on which they differ
//! has been written to by another host, or is another volume.

use parking_lot::Mutex;

use crate::device::{Operation, PAGE_BYTES};

const PAGES: usize = 2;
/// Enough for a superblock's checksum, and the salt that names its drive.
const SAMPLE_BYTES: usize = 64;

/// A page is none until it has been written, and while it is being written.
pub(in crate::device) type Pages = [Option<Box<[u8]>>; PAGES];

#[derive(Default)]
pub(in crate::device) struct Label(Mutex<Known>);

#[derive(Default)]
struct Known {
    written: Pages,
    /// The start of each page that this process has left alone, as it was last read before any
    /// page was changed.
    found: [Option<[u8; SAMPLE_BYTES]>; PAGES],
    is_changed: bool,
}

impl Known {
    fn start_of(&self, page: usize) -> Option<[u8; SAMPLE_BYTES]> {
        let written = self.written[page].as_ref().and_then(|bytes| bytes.first_chunk().copied());
        written.or(self.found[page])
    }
}

impl Label {
    /// Notes that a request has started, or that it has succeeded and is durable.
    pub(super) fn note(&self, operation: &Operation, is_done: bool) {
        let (offset, bytes, data) = match operation {
            Operation::Read { offset, buffer } if is_done => (*offset, buffer.len(), &buffer[..]),
            Operation::Write { offset, buffer } => (*offset, buffer.len(), &buffer[..]),
            Operation::Discard { offset, bytes } => (*offset, *bytes as usize, &[][..]),
            Operation::Read { .. } | Operation::Flush => return,
        };
        if offset >= (PAGES * PAGE_BYTES) as u64 {
            return;
        }
        let (offset, known) = (offset as usize, &mut *self.0.lock());
        for page in
            offset / PAGE_BYTES..offset.saturating_add(bytes).div_ceil(PAGE_BYTES).min(PAGES)
        {
            let from_start = (page * PAGE_BYTES).checked_sub(offset).and_then(|at| data.get(at..));
            if !matches!(operation, Operation::Read { .. }) {
                let whole = from_start.and_then(|rest| rest.get(..PAGE_BYTES));
                known.written[page] = whole.filter(|_| is_done).map(Box::from);
                (known.found[page], known.is_changed) = (None, true);
            } else if !known.is_changed {
                known.found[page] = from_start.and_then(|rest| rest.first_chunk().copied());
            }
        }
    }

    /// The start of a page that is known now, if either is.
    pub(super) fn sample(&self) -> Option<Sample> {
        let known = self.0.lock();
        (0..PAGES).find_map(|page| Some(Sample { page, bytes: known.start_of(page)? }))
    }

    /// False if the sample's page has been written since, or is being written.
    pub(super) fn still_has(&self, sample: &Sample) -> bool {
        self.0.lock().start_of(sample.page) == Some(sample.bytes)
    }

    /// What this process last wrote.
    #[cfg(feature = "spdk")]
    pub fn written(&self) -> Pages {
        self.0.lock().written.clone()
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
