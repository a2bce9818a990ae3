//! libmemcached's load generator, with its default keys, values and mix.
//!
//! It counts time in whole seconds, and takes a while to start and to stop. So it is left running,
//! and the work is counted by the server, over a window in which all its clients are busy.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Server;
use super::process::Process;
use crate::comparison::{Cost, Sample};
use crate::host::Usage;
use crate::interrupt;

pub(crate) const CLIENTS: usize = 128;
const START_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn run(
    program: &Path,
    cores: &[usize],
    server: &mut Server,
    duration: Duration,
) -> Result<Sample> {
    // Its threads must divide its clients.
    let threads = 1 << cores.len().min(CLIENTS).ilog2();
    let mut command = Command::new(program);
    command.args(["-s", &server.address().to_string(), "-T", &threads.to_string()]);
    let limit_seconds = (duration + START_TIMEOUT).as_secs();
    command.args(["-c", &CLIENTS.to_string(), "-t", &format!("{limit_seconds}s")]);
    let hits_before = server.stats()?.number("get_hits")?;
    let mut process = Process::spawn(&mut command, cores)?;
    let mut measure = || {
        let started = interrupt::wait_for(START_TIMEOUT, || {
            process.check_running()?;
            Ok((server.stats()?.number("get_hits")? > hits_before + CLIENTS as u64).then_some(()))
        })?;
        started.context("none of its gets hit")?;
        let mut read = || {
            let (stats, now) = (server.stats()?, Instant::now());
            anyhow::Ok((stats, now, Usage::of(server.pid())?, Usage::of(process.id())?))
        };
        let (before, start, server_before, client_before) = read()?;
        interrupt::sleep(duration)?;
        let (after, end, server_after, client_after) = read()?;
        process.check_running()?;

        let growth = |name| anyhow::Ok(after.number(name)? - before.number(name)?);
        let (hits, misses) = (growth("get_hits")?, growth("get_misses")?);
        ensure!(hits > 0, "none of its gets hit");
        let seconds = (end - start).as_secs_f64();
        let cost = Cost { seconds, usage: server_after.since(server_before) };
        let sample = Sample {
            miss_share: Some(misses as f64 / (hits + misses) as f64),
            ..Sample::new(hits + growth("cmd_set")?, cost)
        };
        Ok(sample.with_client(client_after.since(client_before).cpu_seconds / seconds, threads))
    };
    measure().map_err(|error| process.explain(error))
}
