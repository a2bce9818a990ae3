//! How many cores the server has, and which CPUs they may run on.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use core_affinity::CoreId;
use windrow_engine::Config;

use crate::process::numa::Nodes;

/// memcached's default.
const THREADS_DEFAULT: usize = 4;

/// CPU numbers as `taskset` takes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<usize>);

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < Config::CORES_MAX);
        let mut cpus = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = number(first).zip(number(last)).filter(|(first, last)| first <= last);
            let (first, last) = range.ok_or("give CPU numbers and ranges, as in 0,2-5")?;
            for cpu in first..=last {
                if cpus.contains(&cpu) {
                    return Err(format!("CPU {cpu} is named twice"));
                }
                cpus.push(cpu);
            }
        }
        Ok(Self(cpus))
    }
}

pub struct Cpus {
    /// The CPUs to choose from, best first.
    pub candidates: Vec<CoreId>,
    /// How many of them are needed.
    pub cores: usize,
    pub source: Source,
}

/// Where the list of CPUs comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// `--cores`.
    Flag,
    /// The process's affinity.
    Affinity,
    /// The affinity, but the cgroup's quota is less than the time of all those CPUs.
    Quota,
}

impl Cpus {
    /// `memory_allows` is the most cores that `-m` has room for. Call this before any thread is
    /// pinned, because pinning narrows the allowed set.
    pub fn find(
        listed: Option<&CpuList>,
        threads: Option<usize>,
        memory_allows: usize,
        nodes: &Nodes,
    ) -> Result<Self> {
        let mut allowed = core_affinity::get_core_ids().context("cannot list the allowed CPUs")?;
        let (candidates, usable, source) = match listed {
            Some(CpuList(ids)) => {
                let cpus: Vec<_> = ids.iter().map(|&id| CoreId { id }).collect();
                if let Some(CoreId { id }) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
                    let allowed: Vec<_> = allowed.iter().map(|cpu| cpu.id).collect();
                    bail!("this process may not run on CPU {id}; give --cores some of {allowed:?}");
                }
                (cpus, ids.len(), Source::Flag)
            }
            None => {
                // This respects a cgroup's CPU quota, which polling cores would otherwise use up.
                let quota = std::thread::available_parallelism().map_or(1, usize::from);
                let (usable, has_quota) = (allowed.len().min(quota), quota < allowed.len());
                nodes.sort(&mut allowed);
                (allowed, usable, if has_quota { Source::Quota } else { Source::Affinity })
            }
        };
        let most = usable.min(memory_allows);
        let wanted = threads.unwrap_or(listed.map_or(THREADS_DEFAULT.min(most), |_| usable));
        if wanted > most {
            let limit =
                if most == usable { "CPUs that can be used" } else { "cores that fit in -m" };
            tracing::warn!("lowering -t from {wanted} to {most}, the number of {limit}");
        }
        Ok(Self { candidates, cores: wanted.min(most), source })
    }

    /// The CPUs that the cores get if no other server has them.
    pub fn preferred(&self) -> &[CoreId] {
        &self.candidates[..self.cores]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_take_numbers_and_ranges() {
        assert_eq!("3, 0-1,5".parse(), Ok(CpuList(vec![3, 0, 1, 5])));
        for text in ["", "1,", "2-1", "0,0-1", "a", "-1", "0-99999999"] {
            assert!(text.parse::<CpuList>().is_err(), "{text:?} was accepted");
        }
    }
}
