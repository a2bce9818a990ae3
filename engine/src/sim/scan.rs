//! A key scan, which must list every key that is there throughout, and no value that is not.

use std::collections::BTreeSet;

use super::client::Wait;
use super::oracle::Oracle;
use crate::api::worker::Worker;
use crate::base::ids::KeySpace;
use crate::ops::key_scan::{KeyScan, ScanStep};

pub(super) struct Scan {
    scan: KeyScan,
    /// The last change before it began.
    since: u64,
    listed: BTreeSet<usize>,
}

impl Scan {
    pub fn new(oracle: &Oracle, space: KeySpace, token: u64) -> Self {
        Self {
            scan: KeyScan::new(space, token),
            since: oracle.model.changes(),
            listed: BTreeSet::new(),
        }
    }

    /// `key` is any key of the key space.
    pub fn step(&mut self, worker: &Worker, oracle: &mut Oracle, key: usize) -> Wait {
        let step = worker.scan(&mut self.scan, |item| {
            let own = |&found: &usize| {
                oracle.id_of(found) == oracle.id_of(key) && oracle.name_of(found) == item.key
            };
            let found = oracle.model.key_with(item.cas, self.since).filter(own);
            self.listed.insert(found.expect("a scan listed a value that its key did not have"));
        });
        match step {
            ScanStep::Paused => Wait::Nothing,
            ScanStep::Reading => Wait::Read,
            ScanStep::Busy => Wait::Retry,
            ScanStep::Ended { whole: false } => {
                oracle.check_unanswered();
                Wait::Done
            }
            ScanStep::Ended { whole: true } => {
                for key in oracle.neighbours(key).filter(|key| !self.listed.contains(key)) {
                    if oracle.model.is_present_since(key, self.since) {
                        oracle.check_miss(key);
                    }
                }
                oracle.scans += 1;
                Wait::Done
            }
        }
    }
}
