//! Which CPUs the cores run on. A private network keeps other tests' claims on CPUs out of sight.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::support::{Server, in_private_network, status_field};

/// The CPUs that each core may run on, as the kernel lists them.
fn affinities(server: &Server) -> Vec<String> {
    let threads = server.client().stat("threads") as usize;
    // A connection to each core makes sure that all have started.
    let _clients: Vec<_> =
        (0..=threads).map(|_| server.client()).map(|mut one| (one.ask("version"), one)).collect();
    let tasks = fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.unwrap().path().join("status")).ok());
    let cores = statuses.filter(|status| status_field(status, "Name").starts_with("core-"));
    cores.map(|status| status_field(&status, "Cpus_allowed_list").to_owned()).collect()
}

fn allowed() -> Vec<String> {
    let set = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu.to_string()).collect()
}

fn assert_unpinned(server: &mut Server) {
    server.await_log("the cores are not pinned");
    let own = fs::read_to_string("/proc/thread-self/status").unwrap();
    let lists = affinities(server);
    assert!(
        !lists.is_empty()
            && lists.iter().all(|list| list == status_field(&own, "Cpus_allowed_list"))
    );
}

fn has_quota() -> bool {
    std::thread::available_parallelism().unwrap().get() < allowed().len()
}

#[test]
fn cores_are_pinned_one_to_a_cpu_until_another_server_has_them_all() {
    in_private_network(|| {
        let mut first = Server::fresh("-t 1000 -m 4096");
        first.await_log("lowering -t from 1000");
        if has_quota() {
            return assert_unpinned(&mut first);
        }
        let mut pinned = affinities(&first);
        pinned.sort_by_key(|cpu| cpu.parse::<usize>().unwrap());
        assert_eq!(pinned, allowed());
        assert_unpinned(&mut Server::fresh("-t 1"));

        let mut told = Server::fresh(&format!("--cores {}", pinned[0]));
        told.await_log("another windrow has CPU");
        assert_eq!(affinities(&told), pinned[..1]);
    });
}

#[test]
fn a_server_takes_a_cpu_that_no_other_has() {
    in_private_network(|| {
        let cpus = allowed();
        let first = Server::fresh(&format!("--cores {}", cpus[0]));
        let mut second = Server::fresh("-t 1");
        let is_on_host = fs::metadata("/proc/self/ns/pid").unwrap().ino() == 0xefff_fffc;
        if !is_on_host || has_quota() || cpus.len() == 1 {
            return assert_unpinned(&mut second);
        }
        assert_eq!(affinities(&second), cpus[1..2]);
        first.kill();
        assert_eq!(affinities(&Server::fresh("-t 1")), cpus[..1]);
    });
}
