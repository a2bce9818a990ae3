//! Clients that wait for each reply, for the commands that the load generator does not send.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::comparison::{Cost, Sample};
use crate::control::Control;
use crate::host::Usage;
use crate::peers::Server;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Each client has a connection and a thread.
#[derive(Clone, Copy)]
pub(super) struct Clients {
    pub count: u32,
    pub duration: Duration,
    /// A client also stops after this many steps.
    pub steps_max: u64,
}

/// Which client is to act, and how many steps it has done.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub client: u32,
    pub done: u64,
}

pub(super) fn connect(server: SocketAddr) -> Result<Control> {
    Control::connect(server, TIMEOUT)
}

impl Clients {
    pub fn one(duration: Duration) -> Self {
        Self { count: 1, duration, steps_max: u64::MAX }
    }

    /// Has each client repeat `step`. Returns the steps of all, and a sample in which a step is an
    /// operation.
    pub fn repeat(
        self,
        server: &mut Server,
        step: impl Fn(&mut Control, Step) -> Result<()> + Sync,
    ) -> Result<(u64, Sample)> {
        let controls: Vec<_> =
            (0..self.count).map(|_| connect(server.address())).collect::<Result<_>>()?;
        let (before, start) = (Usage::of(server.pid())?, Instant::now());
        let run = |(mut control, client)| {
            let mut done = 0;
            while done == 0 || (done < self.steps_max && start.elapsed() < self.duration) {
                step(&mut control, Step { client, done })?;
                done += 1;
            }
            Ok(done)
        };
        let steps: Result<u64> = std::thread::scope(|scope| {
            let threads: Vec<_> = controls
                .into_iter()
                .zip(0..)
                .map(|client| scope.spawn(move || run(client)))
                .collect();
            threads.into_iter().map(|thread| thread.join().expect("a client does not panic")).sum()
        });
        let seconds = start.elapsed().as_secs_f64();
        let steps = steps.map_err(|error| server.explain(error))?;
        let usage = Usage::of(server.pid())?.since(before);
        Ok((steps, Sample::new(steps, Cost { seconds, usage })))
    }
}

/// Takes the client's own lock and releases it.
pub(super) fn lock_cycle(control: &mut Control, Step { client, .. }: Step) -> Result<()> {
    control.expect(&format!("add lock{client} 0 30 1\r\n1"), "STORED")?;
    control.expect(&format!("delete lock{client}"), "DELETED")
}

/// Letters and digits at random, which LZ4 does not shrink.
pub(super) fn noise(bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(0);
    (0..bytes).map(|_| random.alphanumeric()).collect()
}

pub(super) fn append_byte(control: &mut Control, key: &str) -> Result<()> {
    control.expect(&format!("append {key} 0 0 1\r\n+"), "STORED")
}

pub(super) fn check_size(control: &mut Control, key: &str, bytes: u64) -> Result<()> {
    control.expect(&format!("mg {key} s"), &format!("HD s{bytes}"))
}
