//! The load generator: one epoll loop for each thread.
//!
//! ```text
//!   workload.rs ─▶ requests.rs ─▶ driver.rs ─▶ exchange.rs ─── bytes ───▶ connection.rs ◀─▶ server
//!                                               │  │  │  ◀── reply.rs ───
//!                                      dataset.rs  │  report.rs
//!                                              ledger.rs
//! ```

mod connection;
mod crowd;
mod dataset;
mod driver;
mod exchange;
mod ledger;
mod named;
mod reply;
mod report;
mod requests;
mod workload;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub use crowd::{Crowd, Gathered, Link, Round, Served};
pub use dataset::Dataset;
pub(crate) use named::Named;
pub(crate) use reply::Full;
pub use report::{Latency, Report};
pub use workload::{Mix, Order, Protocol, Until, Workload};

use crate::progress::Progress;
use driver::Driver;
use exchange::Exchange;
use ledger::Ledgers;
use report::Tally;
use requests::Keys;

/// Sends load, and remembers what it stored from one run to the next, in 16 bytes a key.
///
/// It must be the only writer of its keys. Each run makes its own connections, so a server may
/// restart, or move to another port, between runs.
pub struct Generator {
    dataset: Dataset,
    ledgers: Ledgers,
    seeds: SmallRng,
    login: Option<String>,
}

impl Generator {
    /// `seed` fixes the sequence of requests, though not which connection carries each.
    pub fn new(dataset: Dataset, seed: u64) -> Self {
        let ledgers = Ledgers::new(dataset.keys());
        Self { dataset, ledgers, seeds: SmallRng::seed_from_u64(seed), login: None }
    }

    /// Makes each connection log in first, as memcached's `-Y` asks.
    pub fn logging_in(self, name: &str, password: &str) -> Self {
        Self { login: Some(format!("{name} {password}")), ..self }
    }

    /// The keys and values in use.
    pub fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    /// The keys that the next run will draw, without end, if it is of `workload` on one thread.
    pub fn next_keys(&self, workload: &Workload) -> Result<impl Iterator<Item = u32> + use<>> {
        workload.validate(self.dataset.keys())?;
        let mut keys = Keys::new(workload, self.seeds.clone().random());
        Ok(std::iter::repeat_with(move || keys.draw()))
    }

    /// Runs a workload to its end. Wrong and older values are counted: see [`Report::check`].
    ///
    /// Fails if the server hangs up, stalls, refuses a request or breaks the protocol. The
    /// generator can still be used, and accepts either outcome of a set that had no reply.
    pub fn run(&mut self, server: SocketAddr, workload: &Workload) -> Result<Report> {
        self.run_showing(server, workload, &Progress::hidden())
    }

    pub(crate) fn run_showing(
        &mut self,
        server: SocketAddr,
        workload: &Workload,
        progress: &Progress,
    ) -> Result<Report> {
        workload.validate(self.dataset.keys())?;
        let parts = workload.split();
        let ledgers = self.ledgers.split(parts.iter().map(|part| part.keys.clone()));
        let drivers = parts.iter().zip(ledgers).map(|(part, ledger)| {
            let seed = self.seeds.random();
            Driver::connect(
                server,
                self.login.as_deref(),
                Exchange::new(&self.dataset, part, ledger, seed),
                seed,
            )
        });
        run_together(drivers.collect::<Result<_>>()?, progress)
            .inspect_err(|_| self.ledgers.abandon_changes())
            .with_context(|| format!("the server at {server} failed"))
    }
}

/// One driver runs on the calling thread, and shows the progress.
fn run_together(mut drivers: Vec<Driver<'_>>, progress: &Progress) -> Result<Report> {
    let own = drivers.pop().expect("a workload has a part");
    std::thread::scope(|scope| {
        let others =
            drivers.into_iter().map(|other| scope.spawn(|| other.run(&Progress::hidden())));
        let others: Vec<_> = others.collect();
        let mut tally: Tally = own.run(progress)?;
        for other in others {
            tally.add(other.join().expect("a driver does not panic")?);
        }
        Ok(tally.finish())
    })
}
