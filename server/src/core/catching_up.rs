//! A core's part in catching up: noticing that it was paused, and on core 0 keeping the record of
//! changes and dropping stale copies.

use std::task::Poll;
use std::time::Duration;

use windrow_engine::nonblocking::{Events, Now, Worker};

use super::Core;
use crate::catch_up::{CatchUp, Dropper, Eraser, Outage, PAUSE, Recorder};
use crate::net::Net;

/// A core wakes this often, so that a pause can be told from its sleep, and so that no wait for a
/// peer is overlong.
const TICK: Duration = Duration::from_millis(50);
/// How long the cores keep trying to make the record durable at a stop.
const CLOSING_US: u64 = 10_000_000;

#[derive(Default)]
pub(super) struct Watch {
    /// When the core was last seen to run, since the node opened.
    running_us: Option<u64>,
    progress: u64,
    ticked_us: u64,
    /// When the core last said that it keeps no client waiting.
    noted_us: u64,
    work: Work,
}

#[derive(Default)]
enum Work {
    /// The store is still recovering.
    #[default]
    Undecided,
    Nothing,
    Recording(Box<(Recorder, Dropper)>),
    Erasing(Box<Eraser>),
}

impl<N: Net> Core<'_, N> {
    /// Whether requests may be served. Call it after they have been read, and before they are carried
    /// out, so that none that came during a pause sees an item from before it.
    #[inline]
    pub(super) fn may_serve(&mut self, now_us: u64) -> bool {
        let Some(catch_up) = &self.instance.catch_up else { return true };
        if self.watch.running_us.is_none() && !catch_up.is_open() {
            return false;
        }
        let began_us = self.watch.running_us.replace(now_us).unwrap_or(now_us);
        if Duration::from_micros(now_us.saturating_sub(began_us)) >= PAUSE {
            catch_up.note_outage(Outage::Pause { began_us });
        }
        true
    }

    pub(super) fn sleep_max(&self) -> Duration {
        if self.instance.catch_up.is_some() { TICK } else { Duration::MAX }
    }

    /// Does the background work, and wakes the connections that wait for it. Returns whether there
    /// may be more at once.
    #[inline]
    pub(super) fn catch_up(&mut self, worker: &Worker) -> bool {
        let worked = !matches!(self.watch.work, Work::Nothing) && self.work(worker);
        let Some(catch_up) = &self.instance.catch_up else { return worked };
        // This core's own sleep may have been the pause.
        self.may_serve(self.now_us.max(self.watch.running_us.unwrap_or(0)));
        let (watch, progress) = (&mut self.watch, catch_up.progress());
        if self.now_us >= watch.noted_us + TICK.as_micros() as u64 {
            let waits_since_us = match &watch.work {
                Work::Recording(both) => both.0.waits_since_us(),
                _ => None,
            };
            catch_up.note_prompt(self.number, waits_since_us.unwrap_or(self.now_us));
            watch.noted_us = self.now_us;
        }
        if progress != watch.progress || self.now_us >= watch.ticked_us + TICK.as_micros() as u64 {
            (watch.progress, watch.ticked_us) = (progress, self.now_us);
            let has_waiters = !self.await_engine.is_empty();
            self.await_engine.drain().for_each(|id| self.runnable.add(id));
            return worked || has_waiters;
        }
        worked
    }

    fn work(&mut self, worker: &Worker) -> bool {
        let instance = self.instance;
        match (&mut self.watch.work, instance.catch_up.as_deref()) {
            (Work::Undecided, catch_up) if worker.is_ready() => {
                self.watch.work = match catch_up {
                    _ if self.number > 0 => Work::Nothing,
                    Some(it) => Work::Recording(Box::new((Recorder::new(it), Dropper::default()))),
                    None if instance.store.reserved_bytes() > 0 => {
                        Work::Erasing(Eraser::new().into())
                    }
                    None => Work::Nothing,
                };
                true
            }
            (Work::Recording(both), Some(catch_up)) => {
                let (recorder, dropper) = &mut **both;
                dropper.poll(catch_up, worker, instance.access.tenants.as_ref())
                    | recorder.poll(catch_up, worker, self.now_us)
            }
            (Work::Erasing(eraser), _) => {
                let step = eraser.poll(worker);
                if step == Poll::Ready(false) {
                    self.watch.work = Work::Nothing;
                }
                step.is_ready()
            }
            _ => false,
        }
    }

    /// Waits until all cores have stopped serving and their changes are recorded. Meanwhile every core
    /// goes on with its reclaim, as the record may need room.
    pub(super) fn close_record(&mut self, worker: &mut Worker) {
        let Some(catch_up) = &self.instance.catch_up else { return };
        catch_up.note_stopped();
        let until_us = self.now_us + CLOSING_US;
        while !catch_up.is_closed() && self.now_us < until_us {
            let now = Now::read();
            self.now_us = now.monotonic_us();
            let worked = worker.poll(now, &mut Events::default());
            if !(self.number == 0 && self.finish_record(catch_up, worker) || worked) {
                worker.idle();
            }
        }
    }

    /// Returns whether there may be more at once.
    fn finish_record(&mut self, catch_up: &CatchUp, worker: &Worker) -> bool {
        let (store, is_upgrade) = (&self.instance.store, self.instance.cores.is_handing_over());
        if let Work::Recording(both) = &mut self.watch.work
            && !both.0.is_closed()
        {
            let worked = both.0.poll(catch_up, worker, self.now_us);
            if is_upgrade && both.0.lacks_room() {
                store.resume_upkeep();
            }
            return worked || both.0.is_closed();
        }
        if is_upgrade {
            store.pause_upkeep();
        }
        if !is_upgrade || store.is_at_rest() {
            catch_up.note_closed();
        }
        true
    }
}
