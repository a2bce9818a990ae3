//! The work that no request asks for: recovery, writing and flushing, reclaim, discards,
//! resizing the index and releasing its RAM.
//!
//! Each is an `async` function that a core polls on every turn of its loop. Every core can recover
//! and reclaim. One core for each drive is its writer, which also does the rest.

pub mod catalog_file;
mod discard;
mod flusher;
mod index_resize;
mod lease;
mod reclaim;
pub mod recovery;
mod release;
mod writer;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use catalog_file::CatalogFile;
use parking_lot::Mutex;
use reclaim::Policy;
use recovery::Recovery;

use crate::base::task::{Task, step};
use crate::state::context::DriveContext;

/// What the tasks of all cores share.
pub(crate) struct Background {
    recovery: Recovery,
    /// By drive.
    reclaim_policies: Box<[Mutex<Policy>]>,
    /// By drive: the versions of its catalog copies at the start.
    catalog_files: Vec<CatalogFile>,
}

impl Background {
    pub fn new(recovery: Recovery, catalog_files: Vec<CatalogFile>) -> Self {
        let reclaim_policies = catalog_files.iter().map(|_| Mutex::default()).collect();
        Self { recovery, reclaim_policies, catalog_files }
    }

    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }
}

/// One core's tasks.
#[derive(Default)]
pub(crate) struct Tasks {
    /// These can be dropped at any point.
    optional: Vec<Task>,
    /// These end by themselves, once they have stopped their drives cleanly.
    writers: Vec<Task>,
}

impl Tasks {
    pub fn new(background: &Arc<Background>, drives: &[DriveContext]) -> Self {
        let (shared, all) = (Arc::clone(background), drives.to_vec());
        let mut tasks = Self::default();
        tasks.optional.push(Box::pin(async move {
            recovery::replay_partitions(&shared.recovery, &all).await
        }));
        for drive in drives {
            let is_reading = Rc::new(Cell::new(false));
            for _ in 0..reclaim::TASKS_PER_CORE {
                let (shared, cx, is_reading) =
                    (Arc::clone(background), drive.clone(), Rc::clone(&is_reading));
                tasks.optional.push(Box::pin(async move {
                    reclaim::run(&cx, &shared.reclaim_policies[cx.number()], &is_reading).await
                }));
            }
            if drive.is_writer() {
                let (shared, cx) = (Arc::clone(background), drive.clone());
                tasks.writers.push(Box::pin(async move {
                    writer::run(&cx, &shared.recovery, shared.catalog_files[cx.number()]).await;
                }));
                tasks.optional.push(Box::pin(discard::run(drive.clone())));
                tasks.optional.push(Box::pin(release::run(drive.clone())));
                tasks.optional.push(Box::pin(index_resize::run(drive.clone())));
            }
        }
        tasks
    }

    /// Runs each task as far as it can go.
    pub fn poll(&mut self) {
        for tasks in [&mut self.optional, &mut self.writers] {
            tasks.retain_mut(|task| step(task.as_mut()).is_pending());
        }
    }

    /// Drops all but the writers. Returns whether those have ended too.
    pub fn wind_down(&mut self) -> bool {
        self.optional.clear();
        self.writers.is_empty()
    }
}
