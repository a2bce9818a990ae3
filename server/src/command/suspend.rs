//! A step's work on a large value or a listing, across an upgrade in place.

use serde::{Deserialize, Serialize};
use windrow_engine::nonblocking::{KeySpace, SuspendedRead, SuspendedUpload, Worker};

use super::Transfer;
use super::dump::{Dumping, SuspendedDump};
use crate::protocol::Fault;

/// Only what the client has already sent or been sent counts. All other work starts over.
#[derive(Serialize, Deserialize)]
pub struct SuspendedTransfer {
    item_bytes: u64,
    upload: Option<SuspendedUpload>,
    incoming_bytes: usize,
    refused: Option<Refused>,
    outgoing: Option<SuspendedRead>,
    dump: Option<SuspendedDump>,
}

/// Why a value is refused.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Refused {
    TooLarge,
    OutOfMemory,
    BadChunk,
    DeviceFailed,
}

impl Transfer {
    /// The `-I` that the first step must be parsed under, if that is not the server's.
    pub fn item_bytes(&self) -> Option<u64> {
        self.item_bytes
    }

    /// None if the whole step can start over. `item_bytes` is the server's `-I`.
    pub fn suspend(self, item_bytes: u64) -> Option<SuspendedTransfer> {
        let Self { upload, incoming_bytes, refused, outgoing, dumping, .. } = self;
        let has_begun =
            upload.is_some() || refused.is_some() || outgoing.is_some() || dumping.is_some();
        has_begun.then(|| SuspendedTransfer {
            item_bytes: self.item_bytes.unwrap_or(item_bytes),
            upload: upload.map(|upload| upload.suspend()),
            incoming_bytes,
            refused: refused.map(|fault| match fault {
                Fault::TooLarge => Refused::TooLarge,
                Fault::OutOfMemory => Refused::OutOfMemory,
                Fault::BadChunk => Refused::BadChunk,
                _ => Refused::DeviceFailed,
            }),
            outgoing: outgoing.map(|reader| reader.suspend()),
            dump: dumping.map(|dumping| dumping.suspend()),
        })
    }
}

impl SuspendedTransfer {
    /// None if it cannot go on.
    pub fn resume(&self, worker: &Worker, space: KeySpace, token: u64) -> Option<Transfer> {
        let upload =
            self.upload.as_ref().map(|upload| worker.resume_upload(space, upload).ok_or(()));
        let outgoing = self.outgoing.as_ref().map(|read| worker.resume_read(read, token).ok_or(()));
        Some(Transfer {
            item_bytes: Some(self.item_bytes),
            upload: upload.transpose().ok()?,
            incoming_bytes: self.incoming_bytes,
            refused: self.refused.map(|refused| match refused {
                Refused::TooLarge => Fault::TooLarge,
                Refused::OutOfMemory => Fault::OutOfMemory,
                Refused::BadChunk => Fault::BadChunk,
                Refused::DeviceFailed => Fault::DeviceFailed,
            }),
            outgoing: outgoing.transpose().ok()?,
            dumping: self.dump.as_ref().map(|dump| Dumping::resume(dump, space, token).into()),
            ..Transfer::default()
        })
    }
}
