//! Decides whether the cores are pinned, so that two servers do not share a CPU by accident.
//!
//! A server claims a CPU by binding an abstract Unix socket that is named after it. That needs no
//! folder, works between users, and ends with the process. It does not reach into other
//! containers, so there the cores are pinned only if they take every CPU that they may use.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;

use core_affinity::CoreId;
use socket2::{Domain, SockAddr, Socket, Type};

use super::cpus::{Cpus, Source};

/// The kernel gives the host's own namespace of process ids this inode.
const HOST_NAMESPACE: u64 = 0xefff_fffc;

/// Holds the claims until it is dropped.
pub struct Pinning {
    /// One for each core, or none at all if the cores are not pinned.
    pub cpus: Vec<CoreId>,
    _claims: Vec<Socket>,
}

impl Pinning {
    /// Logs what it has decided.
    pub fn choose(cpus: &Cpus) -> Self {
        let namespace = std::fs::metadata("/proc/self/ns/pid");
        let in_container = namespace.is_ok_and(|namespace| namespace.ino() != HOST_NAMESPACE);
        match pick(cpus, in_container, claim) {
            Ok((cpus, claims)) => {
                let ids: Vec<_> = cpus.iter().map(|cpu| cpu.id).collect();
                tracing::info!("the cores are pinned to CPUs {ids:?}");
                Self { cpus, _claims: claims }
            }
            Err(reason) => {
                tracing::info!("the cores are not pinned, as {reason}; --cores pins them");
                Self { cpus: Vec::new(), _claims: Vec::new() }
            }
        }
    }
}

/// The CPUs and the claims on them, or the reason not to pin.
fn pick<T>(
    cpus: &Cpus,
    in_container: bool,
    claim: impl Fn(CoreId) -> io::Result<T>,
) -> Result<(Vec<CoreId>, Vec<T>), &'static str> {
    match cpus.source {
        Source::Flag => {
            let claim_or_warn = |&cpu: &CoreId| {
                let claim = claim(cpu);
                if claim.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::AddrInUse) {
                    tracing::warn!("another windrow has CPU {} too; change --cores", cpu.id);
                }
                claim.ok()
            };
            Ok((
                cpus.preferred().to_vec(),
                cpus.preferred().iter().filter_map(claim_or_warn).collect(),
            ))
        }
        Source::Quota => Err("the CPU quota is only a share of the CPUs that the server sees"),
        Source::Affinity if in_container && cpus.cores < cpus.candidates.len() => {
            Err("a container cannot tell which CPUs other servers have")
        }
        Source::Affinity => {
            let free = cpus.candidates.iter().filter_map(|&cpu| Some((cpu, claim(cpu).ok()?)));
            let (free, claims): (Vec<_>, Vec<_>) = free.take(cpus.cores).unzip();
            let is_enough = free.len() == cpus.cores;
            is_enough.then_some((free, claims)).ok_or("other windrows leave too few CPUs free")
        }
    }
}

/// The socket does not listen, so nothing can connect to it.
fn claim(cpu: CoreId) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(format!("\0windrow/cpu/{}", cpu.id))?)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_pinned_only_to_cpus_that_are_known_to_be_free() {
        let pinned = |source, cores, in_container, taken: &[usize]| {
            let candidates = [2, 3, 0, 1].map(|id| CoreId { id }).to_vec();
            let claim = |cpu: CoreId| match taken.contains(&cpu.id) {
                true => Err(ErrorKind::AddrInUse.into()),
                false => Ok(()),
            };
            let (cpus, _) = pick(&Cpus { candidates, cores, source }, in_container, claim).ok()?;
            Some(cpus.iter().map(|cpu| cpu.id).collect::<Vec<_>>())
        };
        assert_eq!(pinned(Source::Affinity, 2, false, &[]), Some(vec![2, 3]));
        assert_eq!(pinned(Source::Affinity, 2, false, &[2, 0]), Some(vec![3, 1]));
        assert_eq!(pinned(Source::Affinity, 3, false, &[2, 0]), None);
        assert_eq!(pinned(Source::Affinity, 2, true, &[]), None);
        assert_eq!(pinned(Source::Affinity, 4, true, &[]), Some(vec![2, 3, 0, 1]));
        assert_eq!(pinned(Source::Quota, 2, false, &[]), None);
        assert_eq!(pinned(Source::Flag, 2, true, &[2]), Some(vec![2, 3]));
    }
}
