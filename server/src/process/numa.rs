//! Keeps the cores and their memory on the NUMA nodes that the drives are attached to.

#![allow(unsafe_code)]

use std::collections::BTreeSet;

use core_affinity::CoreId;
use windrow_engine::DeviceSpec;
use windrow_engine::host::{numa_node_of, read_sysfs};

use crate::process::cpus::CpuList;

const MPOL_PREFERRED: libc::c_long = 1;
const NODES_MAX: usize = 1024;

/// The drives' NUMA nodes, each with its CPUs. The list is empty on a host with a single node.
#[derive(Default)]
pub struct Nodes(Vec<(usize, Vec<usize>)>);

impl Nodes {
    pub fn of(devices: &[DeviceSpec]) -> Self {
        let list = |name: &str| {
            let text = read_sysfs(format!("/sys/devices/system/node/{name}"));
            text.and_then(|text| text.parse::<CpuList>().ok()).map_or(Vec::new(), |list| list.0)
        };
        if list("online").len() < 2 {
            return Self::default();
        }
        let nodes: BTreeSet<_> = devices.iter().filter_map(numa_node_of).collect();
        Self(nodes.into_iter().map(|node| (node, list(&format!("node{node}/cpulist")))).collect())
    }

    /// Moves these nodes' CPUs to the front, taking one from each node in turn.
    pub fn sort(&self, cpus: &mut [CoreId]) {
        let allowed: BTreeSet<_> = cpus.iter().map(|cpu| cpu.id).collect();
        let rank = |cpu: &CoreId| {
            let place = |(_, own): &(usize, Vec<usize>)| {
                own.iter().filter(|id| allowed.contains(id)).position(|&id| id == cpu.id)
            };
            self.0.iter().find_map(place).unwrap_or(usize::MAX)
        };
        cpus.sort_by_cached_key(rank);
    }

    /// The CPUs in `cpus` that are on none of the drives' nodes.
    pub fn remote(&self, cpus: &[CoreId]) -> Vec<usize> {
        let is_remote = |id: &usize| self.0.iter().all(|(_, own)| !own.contains(id));
        cpus.iter().map(|cpu| cpu.id).filter(|id| !self.0.is_empty() && is_remote(id)).collect()
    }

    /// If the drives and `cpus` are all on one node, makes this thread and the threads that it
    /// starts prefer that node's memory. Otherwise each page goes to the node that first touches
    /// it.
    pub fn prefer_memory(&self, cpus: &[CoreId]) {
        let remote = self.remote(cpus);
        if !remote.is_empty() {
            return tracing::info!("CPUs {remote:?} are on another NUMA node than the drives");
        }
        let [(node @ ..NODES_MAX, _)] = self.0[..] else { return };
        let (mut mask, bits) = ([0 as libc::c_ulong; NODES_MAX / 32], libc::c_ulong::BITS as usize);
        mask[node / bits] = 1 << (node % bits);
        // SAFETY: the call only reads the mask, which has at least as many bits as it is told.
        match unsafe {
            libc::syscall(libc::SYS_set_mempolicy, MPOL_PREFERRED, mask.as_ptr(), NODES_MAX + 1)
        } {
            0 => tracing::info!("the cores and their memory are on the drives' NUMA node, {node}"),
            _ => tracing::info!(
                "cannot prefer the memory of NUMA node {node}: {}",
                std::io::Error::last_os_error()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drives_nodes_come_first_and_take_turns() {
        let nodes = Nodes(vec![(1, vec![2, 3, 4]), (2, vec![6, 7])]);
        let mut cpus = [0, 1, 3, 4, 5, 6, 7].map(|id| CoreId { id });
        nodes.sort(&mut cpus);
        assert_eq!(cpus.map(|cpu| cpu.id), [3, 6, 4, 7, 0, 1, 5]);
        assert_eq!(nodes.remote(&cpus[..5]), [0]);
        assert!(Nodes::default().remote(&cpus).is_empty());
    }
}
