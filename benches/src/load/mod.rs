//! The load generator: one thread, one epoll loop.
//!
//! ```text
//!   workload.rs ─ requests ─▶ exchange.rs ─── bytes ───▶ connection.rs ◀─▶ server
//!                              │  │  │  ◀── reply.rs ───
//!                     dataset.rs  │  report.rs
//!                             ledger.rs
//! ```

mod connection;
mod dataset;
mod exchange;
mod ledger;
mod reply;
mod report;
mod workload;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mio::{Events, Poll, Token};

pub use dataset::Dataset;
pub(crate) use reply::Full;
pub use report::{Latency, Report};
pub use workload::{Order, Until, Workload};

use crate::interrupt::{self, TICK};
use crate::progress::Progress;
use connection::Connection;
use exchange::Exchange;
use ledger::Ledger;
use workload::Requests;

/// Sends load, and remembers what it stored from one run to the next, in 16 bytes a key.
///
/// It must be the only writer of its keys. Each run makes its own connections, so a server may
/// restart, or move to another port, between runs.
pub struct Generator {
    dataset: Dataset,
    ledger: Ledger,
    random: fastrand::Rng,
}

impl Generator {
    /// `seed` fixes the sequence of requests, though not which connection carries each.
    pub fn new(dataset: Dataset, seed: u64) -> Self {
        let ledger = Ledger::new(dataset.keys());
        Self { dataset, ledger, random: fastrand::Rng::with_seed(seed) }
    }

    /// The keys and values in use.
    pub fn dataset(&self) -> &Dataset {
        &self.dataset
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
        let mut poll = Poll::new().context("cannot make an epoll instance")?;
        let mut connections = (0..workload.connections)
            .map(|index| Connection::open(server, workload, poll.registry(), Token(index)))
            .collect::<Result<Vec<_>, _>>()
            .with_context(|| format!("cannot connect to {server}"))?;
        self.drive(&mut poll, &mut connections, workload, progress)
            .inspect_err(|_| self.ledger.abandon_sets())
            .with_context(|| format!("the server at {server} failed"))
    }

    fn drive(
        &mut self,
        poll: &mut Poll,
        connections: &mut [Connection],
        workload: &Workload,
        progress: &Progress,
    ) -> Result<Report> {
        let mut events = Events::with_capacity(connections.len());
        let mut exchange = Exchange::new(&self.dataset, &mut self.ledger);
        let start = Instant::now();
        let mut requests = Requests::new(workload, self.random.fork(), start);
        for connection in connections.iter_mut() {
            connection.send(&mut requests, &mut exchange)?;
        }
        let mut last_tick = start;
        // A connection falls idle only when there are no more requests to draw.
        while connections.iter().any(|connection| connection.waiting_since().is_some()) {
            match poll.poll(&mut events, Some(TICK)) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in &events {
                let connection = &mut connections[event.token().0];
                connection.receive(&mut exchange, event.is_read_closed())?;
                connection.send(&mut requests, &mut exchange)?;
            }
            let now = Instant::now();
            if now - last_tick >= TICK {
                last_tick = now;
                interrupt::check()?;
                progress.show(requests.share_done(now));
                let oldest = connections.iter().filter_map(Connection::waiting_since).min();
                ensure!(
                    oldest.is_none_or(|sent| now - sent < workload.timeout),
                    "it stalled: a request had no whole reply in {:?}",
                    workload.timeout
                );
            }
        }
        Ok(exchange.finish(start.elapsed()))
    }
}
