//! What Linux knows of a process, and which core it runs on.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// What all the threads of a process have used so far.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub cpu_seconds: f64,
    /// Fetched from a block device. Reads that the page cache served do not count.
    pub read_bytes: u64,
}

impl Usage {
    pub fn of(pid: u32) -> Result<Self> {
        let ticks = cpu_ticks(&read(pid, "stat")?).context("a process's stat has no CPU time")?;
        Ok(Self {
            cpu_seconds: ticks as f64 / rustix::param::clock_ticks_per_second() as f64,
            read_bytes: field(&read(pid, "io")?, "read_bytes:").context("no I/O accounting")?,
        })
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            cpu_seconds: self.cpu_seconds - earlier.cpu_seconds,
            read_bytes: self.read_bytes - earlier.read_bytes,
        }
    }
}

pub(crate) fn thread_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The most RAM that a running process has held: `VmHWM`, and the reserved huge pages that it omits.
pub fn peak_memory_bytes(pid: u32) -> Result<u64> {
    let status = read(pid, "status")?;
    let peak_kib = field(&status, "VmHWM:").with_context(|| format!("process {pid} has ended"))?;
    Ok((peak_kib + field(&status, "HugetlbPages:").unwrap_or(0)) << 10)
}

/// What all the threads of a process have sent to block devices, or left in the page cache for them.
pub(crate) fn written_bytes(pid: u32) -> Result<u64> {
    field(&read(pid, "io")?, "write_bytes:").context("no I/O accounting")
}

fn read(pid: u32, name: &str) -> Result<String> {
    let path = format!("/proc/{pid}/{name}");
    fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

fn cpu_ticks(stat: &str) -> Option<u64> {
    // The program's name, in brackets, may itself hold spaces and brackets.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    Some(fields.next()?.parse::<u64>().ok()? + fields.next()?.parse::<u64>().ok()?)
}

pub(crate) fn allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None).context("cannot list the allowed cores")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// Holds the calling thread on some cores until dropped. Threads and processes that it starts
/// meanwhile stay there for good.
pub(crate) struct Pinned {
    before: CpuSet,
}

impl Pinned {
    pub fn among(cores: &[usize]) -> Result<Self> {
        let before = sched_getaffinity(None)?;
        let mut only = CpuSet::new();
        for &core in cores {
            ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
            only.set(core);
        }
        sched_setaffinity(None, &only).with_context(|| format!("cannot run on cores {cores:?}"))?;
        Ok(Self { before })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.before);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_is_user_and_system_time_whatever_the_name() {
        assert_eq!(cpu_ticks("7 (a) b (c) S 1 7 7 0 -1 4 5 6 7 8 100 23 9 9 20 0"), Some(123));
    }

    #[test]
    fn a_pin_ends_with_its_guard() {
        let before = allowed_cores().unwrap();
        let pinned = Pinned::among(&before[..1]).unwrap();
        assert_eq!(allowed_cores().unwrap(), [before[0]]);
        drop(pinned);
        assert_eq!(allowed_cores().unwrap(), before);
    }
}
