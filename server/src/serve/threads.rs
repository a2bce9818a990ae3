//! A server's cores and its watch on the drives' health: starting them, and waiting for their end.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::core::{self, Handed, Start};
use crate::instance::Instance;
use crate::process::stall_detector::StallDetector;

pub struct Threads {
    cores: Vec<JoinHandle<Result<Vec<Handed>>>>,
    health: JoinHandle<()>,
    /// The health thread ends when this is dropped.
    watching: Sender<()>,
}

impl Threads {
    pub fn start(instance: &Arc<Instance>, cores: Vec<Start>) -> Result<Self> {
        let ((watching, stop), watched) = (channel(), Arc::clone(instance));
        let health = Builder::new().name("health".to_owned());
        let health = health.spawn(move || watched.drive_health.run(&watched.store, &stop));
        let health = health.context("cannot start a thread")?;
        let spawn = |start: Start| {
            let (thread, instance) =
                (Builder::new().name(format!("core-{}", start.number)), Arc::clone(instance));
            thread
                .spawn(move || core::run(&instance, start))
                .context("cannot start a core's thread")
        };
        Ok(Self { cores: cores.into_iter().map(spawn).collect::<Result<_>>()?, health, watching })
    }

    /// The cores must have been told to end. Returns the connections that they have handed over.
    pub fn join(self, instance: &Instance) -> Result<Vec<Handed>> {
        drop(self.watching);
        let mut stall_detector = StallDetector::new(instance.cores.count());
        while !self.health.is_finished() || !self.cores.iter().all(JoinHandle::is_finished) {
            stall_detector.check(instance.cores.turns());
            std::thread::sleep(Duration::from_millis(1));
        }
        self.health.join().expect("a panic aborts");
        let outcomes = self.cores.into_iter().map(|thread| thread.join().expect("a panic aborts"));
        Ok(outcomes.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}
