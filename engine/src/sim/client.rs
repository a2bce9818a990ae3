//! A client, which makes one call on the engine at a time, so that others can come in between.

use std::rc::Rc;
use std::task::Poll;

use super::model::{Content, Version};
use super::oracle::Oracle;
use super::scan::Scan;
use crate::api::worker::Worker;
use crate::base::clock::Expiry;
use crate::base::config::Durability;
use crate::base::ids::KeySpace;
use crate::format::record::INLINE_BYTES_MAX;
use crate::log::contents::Want;
use crate::ops::barrier::Barrier;
use crate::ops::commit::{Attributes, Body, Change};
use crate::ops::item::{Item, Value};
use crate::ops::large::{LargeReader, Lost, Upload};
use crate::ops::lookup::Lookup;
use crate::ops::refusal::Refusal;

/// Appends stop here, so that the values fit the smallest quota.
const VALUE_BYTES_MAX: usize = 230_000;

pub(super) enum Intent {
    Get,
    Store {
        flags: u32,
        expiry: Expiry,
        content: Content,
    },
    Touch(Expiry),
    /// Appends this many bytes to a large value, and then becomes a store.
    Append(usize),
    Delete,
    Clear(Expiry),
    Scan,
}

/// What a client is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Nothing,
    Read,
    Retry,
    /// It has finished.
    Done,
}

enum Stage {
    Upload {
        sent: usize,
    },
    Resolve,
    Scan(Box<Scan>),
    /// `seen` is the CAS that the lookup found.
    Commit {
        seen: Option<u64>,
    },
    Stream {
        reader: Box<LargeReader>,
        version: Version,
        read: usize,
    },
    /// The change `number` is durable once the barrier is reached.
    Acknowledge {
        number: u64,
    },
}

pub(super) struct Client {
    pub core: usize,
    pub wait: Wait,
    pub started_at_us: u64,
    token: u64,
    key: usize,
    name: Vec<u8>,
    space: KeySpace,
    intent: Intent,
    lookup: Lookup,
    upload: Option<Upload>,
    /// The CAS of the value that is being appended to.
    base: Option<u64>,
    barrier: Barrier,
    stage: Stage,
}

impl Client {
    pub fn start(worker: &Worker, oracle: &Oracle, token: u64, key: usize, intent: Intent) -> Self {
        let (name, space) = (oracle.name_of(key), oracle.space_of(key).expect("its tenant exists"));
        let want =
            if matches!(intent, Intent::Get | Intent::Touch(_)) { Want::Hit } else { Want::Header };
        let is_large = matches!(&intent, Intent::Store { content, .. } if content.bytes().len() > INLINE_BYTES_MAX);
        let stage = match intent {
            Intent::Scan => Stage::Scan(Box::new(Scan::new(oracle, space, token))),
            _ if is_large => Stage::Upload { sent: 0 },
            _ => Stage::Resolve,
        };
        let mut lookup = worker.lookup(space, &name, want, token);
        worker.start(&mut lookup, token % 3 == 2);
        Self {
            core: worker.core().number(),
            wait: Wait::Nothing,
            started_at_us: oracle.now_us,
            space,
            token,
            key,
            lookup,
            name,
            intent,
            upload: None,
            barrier: Barrier::default(),
            base: None,
            stage,
        }
    }

    pub fn is_clearing(&self) -> bool {
        matches!(self.intent, Intent::Clear(_)) && self.wait != Wait::Done
    }

    pub fn step(&mut self, worker: &Worker, oracle: &mut Oracle) {
        self.wait = match self.try_step(worker, oracle) {
            Ok(wait) => wait,
            Err(Refusal::Conflict) => {
                self.stage = Stage::Resolve;
                Wait::Nothing
            }
            Err(Refusal::Busy) => Wait::Retry,
            Err(Refusal::Full) if self.upload.as_ref().is_some_and(Upload::was_cleared) => {
                Wait::Done
            }
            Err(refusal) => {
                oracle.check_refusal(self.key, refusal, matches!(self.intent, Intent::Delete));
                Wait::Done
            }
        };
    }

    fn try_step(&mut self, worker: &Worker, oracle: &mut Oracle) -> Result<Wait, Refusal> {
        match &mut self.stage {
            Stage::Upload { sent } => {
                let Intent::Store { content, .. } = &self.intent else {
                    unreachable!("only stores upload")
                };
                match &mut self.upload {
                    None => {
                        self.upload = Some(worker.begin_upload(
                            self.space,
                            &self.name,
                            content.bytes().len() as u64,
                        )?)
                    }
                    Some(upload) if upload.wants_bytes() == 0 => self.stage = Stage::Resolve,
                    Some(upload) => {
                        let piece = &content.bytes()[*sent..][..upload.wants_bytes()];
                        worker.upload(upload, piece)?;
                        *sent += piece.len();
                    }
                }
            }
            Stage::Resolve => return self.resolve(worker, oracle),
            Stage::Scan(scan) => return Ok(scan.step(worker, oracle, self.key)),
            &mut Stage::Commit { seen } => {
                self.stage = Stage::Acknowledge { number: self.commit(worker, oracle, seen)? }
            }
            Stage::Stream { reader, version, read } => match worker.read_large(reader) {
                Poll::Pending => return Ok(Wait::Read),
                Poll::Ready(Ok([])) => {
                    assert_eq!(*read, version.content.bytes().len(), "a large value ended early");
                    return Ok(Wait::Done);
                }
                Poll::Ready(Ok(chunk)) => {
                    assert!(
                        version.content.bytes()[*read..].starts_with(chunk),
                        "a chunk has wrong bytes"
                    );
                    *read += chunk.len();
                    reader.advance();
                }
                Poll::Ready(Err(Lost::ForNow)) => {
                    oracle.check_unanswered();
                    return Ok(Wait::Done);
                }
                Poll::Ready(Err(Lost::ForGood)) => {
                    // Once its reading has begun, a value stays whole unless it is cleared.
                    let is_current =
                        oracle.model.current(self.key).is_some_and(|now| now.cas == version.cas);
                    if is_current || (*read > 0 && oracle.cleared_at_us < self.started_at_us) {
                        oracle.check_miss(self.key);
                    }
                    return Ok(Wait::Done);
                }
            },
            &mut Stage::Acknowledge { number } => {
                let Poll::Ready(outcome) = worker.reached(&mut self.barrier) else {
                    return Ok(Wait::Retry);
                };
                outcome?;
                match (&self.intent, oracle.scenario.durability) {
                    (_, Durability::Shutdown) => {}
                    (Intent::Clear(_), _) => {
                        oracle.model.make_all_durable(oracle.neighbours(self.key), number)
                    }
                    (Intent::Delete, _) | (_, Durability::Always | Durability::Consistent) => {
                        oracle.model.make_durable(self.key, number)
                    }
                    (Intent::Touch(expiry) | Intent::Store { expiry, .. }, _)
                        if *expiry == Expiry::PAST =>
                    {
                        oracle.model.make_durable(self.key, number)
                    }
                    _ => {}
                }
                return Ok(Wait::Done);
            }
        }
        Ok(Wait::Nothing)
    }

    fn resolve(&mut self, worker: &Worker, oracle: &mut Oracle) -> Result<Wait, Refusal> {
        if !worker.resolve(&mut self.lookup, &self.name) {
            return Ok(Wait::Read);
        }
        let item = self.lookup.item();
        match &item {
            Some(item) => {
                oracle.model.check_hit(self.key, item, self.lookup.want() != Want::Header)
            }
            None if self.lookup.is_inconclusive() => oracle.check_unanswered(),
            None if oracle.model.current(self.key).is_some() => oracle.check_miss(self.key),
            None => {}
        }
        self.stage = match (&self.intent, item) {
            (Intent::Get, Some(Item { value: Value::Large(large), .. })) => {
                let version = oracle.model.current(self.key).expect("the hit was checked").clone();
                Stage::Stream {
                    reader: Box::new(LargeReader::new(large, self.token)),
                    version,
                    read: 0,
                }
            }
            (
                &Intent::Append(bytes),
                Some(Item { value: Value::Large(_), cas, flags, expiry, .. }),
            ) => {
                let old =
                    oracle.model.current(self.key).expect("the hit was checked").content.bytes();
                let whole: Rc<[u8]> = [old, &old[..bytes]].concat().into();
                if whole.len() > VALUE_BYTES_MAX {
                    return Ok(Wait::Done);
                }
                let upload =
                    self.upload.insert(worker.begin_append(&self.lookup, whole.len() as u64)?);
                let content = Content(Rc::clone(&whole), 0..whole.len());
                (self.intent, self.base) = (Intent::Store { flags, expiry, content }, Some(cas));
                oracle.appends += u64::from(upload.kept_bytes() > 0);
                Stage::Upload { sent: upload.kept_bytes() as usize }
            }
            (Intent::Get | Intent::Append(_), _) | (Intent::Touch(_), None) => {
                return Ok(Wait::Done);
            }
            (_, item)
                if self
                    .base
                    .is_some_and(|base| item.as_ref().is_none_or(|item| item.cas != base)) =>
            {
                return Ok(Wait::Done);
            }
            (_, item) => Stage::Commit { seen: item.map(|item| item.cas) },
        };
        Ok(Wait::Nothing)
    }

    /// Returns the number of the change in the model.
    fn commit(
        &mut self,
        worker: &Worker,
        oracle: &mut Oracle,
        seen: Option<u64>,
    ) -> Result<u64, Refusal> {
        let change = match &self.intent {
            Intent::Store { flags, expiry, content } => {
                let body = self.upload.as_ref().map_or(Body::Bytes(content.bytes()), Body::Upload);
                Change::Store(Attributes::new(*flags, *expiry), body)
            }
            Intent::Touch(expiry) => Change::Amend(Attributes {
                expiry: *expiry,
                ..self.lookup.item().expect("it was found").attributes()
            }),
            Intent::Delete => Change::Delete,
            Intent::Get | Intent::Scan | Intent::Append(_) => unreachable!("it commits nothing"),
            &Intent::Clear(at) => {
                let outcome = worker.clear(self.space, at, &mut self.barrier);
                let now = at.has_passed(oracle.model.seconds);
                if oracle.delays_clearing(self.key) {
                    oracle.model.clear_at = if now { Expiry::NEVER } else { at };
                }
                let number = if now {
                    oracle.cleared_at_us = oracle.now_us;
                    oracle.model.clear(oracle.neighbours(self.key), oracle.now_us)
                } else {
                    0
                };
                return outcome.map(|()| number);
            }
        };
        // A cache drops an unreadable record, whichever key it belongs to.
        oracle.harmed |= oracle.scenario.evict && self.lookup.is_inconclusive();
        let cas = worker.commit(&self.lookup, &self.name, change, &mut self.barrier)?;
        let before = oracle.model.stored(self.key).cloned();
        match seen {
            Some(seen) => assert_eq!(
                before.as_ref().map(|version| version.cas),
                Some(seen),
                "a stale commit went through"
            ),
            None if self.lookup.is_inconclusive() => {}
            None if oracle.model.current(self.key).is_some() => oracle.check_miss(self.key),
            None => {}
        }
        let version = match &self.intent {
            Intent::Store { flags, expiry, content } => {
                oracle.model.check_cas_is_new(cas);
                let version =
                    Version { cas, flags: *flags, expiry: *expiry, content: content.clone() };
                Some(version).filter(|_| !self.upload.as_ref().is_some_and(Upload::was_cleared))
            }
            Intent::Touch(expiry) => before.map(|version| Version { expiry: *expiry, ..version }),
            _ => None,
        };
        Ok(oracle.note_change(self.key, version))
    }
}
