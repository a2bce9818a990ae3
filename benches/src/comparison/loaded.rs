//! A server that takes turns, with the generator that knows what it holds.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use super::{Sample, Side};
use crate::host::Usage;
use crate::interrupt;
use crate::load::{Dataset, Generator, Report, Until, Workload};
use crate::peers::{Evictor, Server, open_all};
use crate::progress::Progress;

/// Time for a server to write out what it still holds, and to catch up with its timers.
const SETTLE: Duration = Duration::from_millis(25);

/// It is held by SIGSTOP between its turns, so that its polling and its upkeep cost the other
/// sides nothing.
pub(crate) struct Loaded {
    pub name: String,
    state: RefCell<(Server, Generator)>,
    /// The server's file or folder, if it reads that through the page cache.
    buffered: Option<PathBuf>,
}

impl Loaded {
    pub fn new(
        name: String,
        mut server: Server,
        generator: Generator,
        buffered: Option<PathBuf>,
    ) -> Result<Self> {
        server.signal(Signal::STOP)?;
        Ok(Self { name, state: RefCell::new((server, generator)), buffered })
    }

    /// For turns that make their own connections, and leave the generator unused.
    pub fn bare(name: String, server: Server) -> Result<Self> {
        Self::new(name, server, Generator::new(Dataset::new(1, 16, 16)?, 0), None)
    }

    /// Lets the server run during `work`.
    pub fn awake<T>(
        &self,
        work: impl FnOnce(&mut Server, &mut Generator) -> Result<T>,
    ) -> Result<T> {
        let (server, generator) = &mut *self.state.borrow_mut();
        server.signal(Signal::CONT)?;
        interrupt::sleep(SETTLE)?;
        let outcome = work(server, generator)?;
        interrupt::sleep(SETTLE)?;
        server.signal(Signal::STOP)?;
        // The kernel would otherwise write the file back during another side's turn.
        let files = self.buffered.as_deref().map(open_all).transpose()?;
        files.iter().flatten().try_for_each(|file| file.sync_data())?;
        Ok(outcome)
    }

    /// Runs a workload outside the rounds.
    pub fn prepare(&self, label: &str, workload: &Workload) -> Result<Report> {
        let progress = Progress::new(&format!("{label} {}", self.name));
        let report = self.awake(|server, generator| server.run(generator, workload, &progress))?;
        report.check()?;
        Ok(report)
    }

    pub fn stat(&self, name: &str) -> Result<u64> {
        self.awake(|server, _| server.stats()?.number(name))
    }

    /// Each turn runs `workload` for the turn's time.
    pub fn side(&self, workload: &Workload) -> Side<'_> {
        let workload = workload.clone();
        Side::new(&self.name, move |duration| {
            let workload = Workload { until: Until::Elapsed(duration), ..workload.clone() };
            self.awake(|server, generator| {
                let _evictor = self.buffered.as_deref().map(Evictor::start).transpose()?;
                Sample::take(server, generator, &workload)
            })
        })
    }
}

impl Sample {
    /// Runs a workload, and checks its values.
    pub fn take(
        server: &mut Server,
        generator: &mut Generator,
        workload: &Workload,
    ) -> Result<Self> {
        let before = Usage::of(server.pid())?;
        let report = server.run(generator, workload, &Progress::hidden())?;
        let sample = Self::of_run(&report, Usage::of(server.pid())?.since(before));
        if report.wrong > 0 || !server.may_return_older {
            report.check()?;
        }
        // An open loop's client wakes for each request, so its CPU time says little.
        Ok(match workload.rate {
            None => {
                sample.with_client(report.client_cpu_seconds / report.seconds, workload.threads)
            }
            Some(_) => sample,
        })
    }
}
