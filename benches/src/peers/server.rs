//! A server, started on a free loopback port.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use super::process::Process;
use crate::control::{Control, Stats};
use crate::host::peak_memory_bytes;
use crate::interrupt;
use crate::load::{Full, Generator, Protocol, Report, Workload};
use crate::progress::Progress;

const LISTEN_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for the recovery of a large store.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
const STOP_TIMEOUT: Duration = Duration::from_secs(120);

/// A running server. Its errors carry its exit status and the end of its log.
pub(crate) struct Server {
    process: Process,
    address: SocketAddr,
    control: Control,
    /// From starting the process to its first answer.
    pub startup: Duration,
    /// Whether a value that had been replaced is counted, and not an error.
    pub may_return_older: bool,
}

impl Server {
    /// Adds an address to a command, runs it, and waits until it answers.
    pub fn start(command: Command, cores: &[usize], protocol: Protocol) -> Result<Self> {
        let [address] = Self::free_addresses()?;
        Self::start_at(address, command, cores, protocol)
    }

    pub fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
        let bind = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let listeners = (0..N).map(bind).collect::<Result<Vec<_>, _>>()?;
        let addresses = listeners.iter().map(TcpListener::local_addr);
        Ok(addresses.collect::<Result<Vec<_>, _>>()?.try_into().expect("there is one for each"))
    }

    pub fn start_at(
        address: SocketAddr,
        mut command: Command,
        cores: &[usize],
        protocol: Protocol,
    ) -> Result<Self> {
        let (host_flag, port_flag) = match protocol {
            Protocol::Memcached => ("-l", "-p"),
            Protocol::Resp => ("--bind", "--port"),
        };
        command.args([
            host_flag,
            &address.ip().to_string(),
            port_flag,
            &address.port().to_string(),
        ]);
        let start = Instant::now();
        let mut process = Process::spawn(&mut command, cores)?;
        let control =
            greet(&mut process, address, protocol).map_err(|error| process.explain(error))?;
        Ok(Self { process, address, control, startup: start.elapsed(), may_return_older: false })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn stats(&mut self) -> Result<Stats> {
        self.control.stats().map_err(|error| self.process.explain(error))
    }

    /// Sends a command that must be answered with `OK`.
    pub fn configure(&mut self, command: &str) -> Result<()> {
        self.expect(command, "OK")
    }

    pub fn expect(&mut self, command: &str, reply: &str) -> Result<()> {
        self.control.expect(command, reply).map_err(|error| self.explain(error))
    }

    /// Adds what became of the server to the error of a connection that the caller made.
    pub fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        self.process.explain(error)
    }

    pub fn run(
        &mut self,
        generator: &mut Generator,
        workload: &Workload,
        progress: &Progress,
    ) -> Result<Report> {
        let report = generator.run_showing(self.address, workload, progress);
        report.map_err(|error| self.process.explain(error))
    }

    /// Runs a workload that must be cut short by a set for which the server has no room.
    pub fn run_until_full(
        &mut self,
        generator: &mut Generator,
        workload: &Workload,
        progress: &Progress,
    ) -> Result<()> {
        match generator.run_showing(self.address, workload, progress) {
            Err(error) if error.is::<Full>() => Ok(()),
            Err(error) => Err(self.process.explain(error)),
            Ok(report) => bail!("the server took all {} sets, and was never full", report.sets),
        }
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.process.signal(signal).map_err(|error| self.process.explain(error))
    }

    /// Stops the server with SIGTERM, which must give status 0. Returns its peak memory in bytes.
    pub fn stop(mut self) -> Result<u64> {
        let (peak_bytes, status) = self.end(Signal::TERM)?;
        if !status.success() {
            return Err(self.process.explain(anyhow::anyhow!("SIGTERM was not a clean stop")));
        }
        Ok(peak_bytes)
    }

    /// Ends the server with SIGKILL. Returns its peak memory in bytes.
    pub fn kill(mut self) -> Result<u64> {
        Ok(self.end(Signal::KILL)?.0)
    }

    fn end(&mut self, signal: Signal) -> Result<(u64, std::process::ExitStatus)> {
        let pid = self.pid();
        let mut peak_bytes = peak_memory_bytes(pid).map_err(|error| self.process.explain(error))?;
        self.signal(signal)?;
        // Stopping takes memory too, and the figure vanishes with the process.
        let watch = || peak_bytes = peak_bytes.max(peak_memory_bytes(pid).unwrap_or(0));
        let status = self.process.wait(STOP_TIMEOUT, watch)?;
        Ok((peak_bytes, status))
    }
}

fn greet(process: &mut Process, address: SocketAddr, protocol: Protocol) -> Result<Control> {
    let control = interrupt::wait_for(LISTEN_TIMEOUT, || {
        process.check_running().context("the server did not start")?;
        Ok(Control::connect(address, ANSWER_TIMEOUT).ok())
    })?;
    let mut control = control.with_context(|| format!("nothing listens on {address}"))?;
    if protocol == Protocol::Resp {
        let reply = control.command("PING")?;
        ensure!(reply == "+PONG", "the server answered `PING` with {reply:?}");
        return Ok(control);
    }
    if control.command("version")? == "CLIENT_ERROR unauthenticated" {
        return Ok(control);
    }
    control.version()?;
    // The port was free only a moment ago, and a wrapper's CPU time and memory are not the server's.
    let own = process.id().to_string();
    ensure!(
        control.stats()?.text("pid").is_none_or(|pid| pid == own),
        "the server on {address} is not the process that was started; a wrapper must use exec"
    );
    Ok(control)
}
