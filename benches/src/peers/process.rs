//! A child process that does not outlive its owner.

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::host::Pinned;
use crate::interrupt;

const LOG_TAIL_BYTES: u64 = 2000;
const GRACE: Duration = Duration::from_secs(60);

pub(super) struct Process {
    name: String,
    child: Child,
    log: File,
}

impl Process {
    /// Every thread of the process runs on `cores`, from its first instruction.
    pub fn spawn(command: &mut Command, cores: &[usize]) -> Result<Self> {
        let name = command.get_program().display().to_string();
        let log = tempfile::tempfile().context("cannot make a temporary log")?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        let _pinned = Pinned::among(cores)?;
        let child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        Ok(Self { name, child, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn check_running(&mut self) -> Result<()> {
        ensure!(self.child.try_wait()?.is_none(), "the process has ended");
        Ok(())
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once a process has been reaped, its id may be another's.
        self.check_running()?;
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Waits for the process to end, and calls `meanwhile` every so often until it does.
    pub fn wait(&mut self, timeout: Duration, mut meanwhile: impl FnMut()) -> Result<ExitStatus> {
        let status = interrupt::wait_for(timeout, || {
            meanwhile();
            Ok(self.child.try_wait()?)
        })?;
        status.with_context(|| format!("{} did not end in {timeout:?}", self.name))
    }

    /// Waits for a program that keeps its own time, and must succeed. Returns all that it wrote.
    pub fn finish(mut self, duration: Duration) -> Result<String> {
        // Looking for its end meanwhile could disturb it.
        interrupt::sleep(duration)?;
        if !self.wait(GRACE, || {})?.success() {
            return Err(self.explain(anyhow::anyhow!("{} failed", self.name)));
        }
        self.log.rewind()?;
        Ok(std::io::read_to_string(&self.log)?)
    }

    /// Adds to an error what became of the process, and the last that it wrote.
    pub fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        // A dying process closes its sockets a moment before it has a status.
        let state = match self.wait(interrupt::TICK, || {}) {
            Ok(status) => format!("ended with {status}"),
            Err(_) => "was still running".to_owned(),
        };
        let length = self.log.metadata().map_or(0, |metadata| metadata.len());
        let mut tail = vec![0; length.min(LOG_TAIL_BYTES) as usize];
        let log = match self.log.read_exact_at(&mut tail, length.saturating_sub(LOG_TAIL_BYTES)) {
            Ok(()) if length > 0 => format!("; it wrote:\n{}", String::from_utf8_lossy(&tail)),
            _ => String::new(),
        };
        anyhow::anyhow!("{error:#}\n{} {state}{}", self.name, log.trim_end())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
