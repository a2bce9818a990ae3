//! Listing the keys of a store, a batch at a time.

use std::collections::VecDeque;
use std::fmt;

use super::Handle;
use crate::base::error::Result;
use crate::base::ids::KeySpace;
use crate::ops::key_scan::KeyScan;

/// The iterator of [`Handle::keys`]. It ends after an error.
pub struct Keys<'a> {
    handle: &'a Handle,
    batch: VecDeque<Vec<u8>>,
    /// None after the last batch.
    scan: Option<KeyScan>,
    /// The error, if any, to return after the last batch.
    outcome: Result<()>,
}

impl<'a> Keys<'a> {
    pub(super) fn new(handle: &'a Handle) -> Self {
        let scan = Some(KeyScan::new(KeySpace::DEFAULT, 0));
        Self { handle, batch: VecDeque::new(), scan, outcome: Ok(()) }
    }
}

impl Iterator for Keys<'_> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(key) = self.batch.pop_front() {
                return Some(Ok(key));
            }
            let Some(mut scan) = self.scan.take() else {
                return std::mem::replace(&mut self.outcome, Ok(())).err().map(Err);
            };
            match self.handle.call(|call| call.scan(&mut scan, &mut self.batch)) {
                Ok(has_more) => self.scan = has_more.then_some(scan),
                Err(error) => self.outcome = Err(error),
            }
        }
    }
}

impl fmt::Debug for Keys<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}
