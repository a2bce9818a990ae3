//! The upgrade in place on SIGUSR2.

mod connections;
mod flags;

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::process::Signal;
use windrow_bench::{Dataset, Generator, Until, Workload};

use crate::support::{CODE_MIB, Client, PATHS, Server, Setup, WINDROW, eventually, noise};

/// Changes its own keys and a shared counter until `stop`, and checks every reply. Returns how often
/// it has raised the counter.
fn work(mut client: Client, seed: u64, stop: &AtomicBool, rounds: &AtomicU64) -> u64 {
    let (mut random, mut held, mut raised) = (fastrand::Rng::with_seed(seed), vec![None; 20], 0);
    while !stop.load(Ordering::Relaxed) {
        let number = random.usize(..held.len());
        let key = format!("{seed}-{number}");
        match random.u8(..8) {
            0 => {
                let reply = if held[number].take().is_some() { "DELETED" } else { "NOT_FOUND" };
                assert_eq!(client.ask(&format!("delete {key}")), reply);
            }
            1 => {
                let burst = "incr counter 1 noreply|".repeat(50);
                assert_eq!(client.converse(&burst), "");
                raised += 50;
            }
            2 if held[number].as_ref().is_some_and(|old: &Vec<u8>| old.len() < 400_000) => {
                let more = noise(random.u64(..), 1 << random.u32(..18));
                assert_eq!(client.store(&format!("append {key} 0 0"), &more), "STORED");
                held[number].iter_mut().for_each(|value| value.extend(&more));
            }
            3..5 => {
                client.set(&key, held[number].insert(noise(random.u64(..), 1 << random.u32(..19))))
            }
            _ => assert!(client.get(&key) == held[number], "{key}"),
        }
        rounds.fetch_add(1, Ordering::Relaxed);
    }
    raised
}

#[test]
fn every_request_is_carried_out_once_through_upgrades_under_load() {
    for paths in PATHS {
        let setup = Setup::new();
        let mut server = setup.start(&format!("--device a:32M --device b:32M {paths}"));
        server.client().set("counter", b"0");
        let (stop, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
        let raised: u64 = std::thread::scope(|scope| {
            let (stop, rounds, address) = (&stop, &rounds, server.address());
            let start =
                |seed| scope.spawn(move || work(Client::connect(address), seed, stop, rounds));
            let workers: Vec<_> = (0..4).map(start).collect();
            let upgrader = scope.spawn(|| {
                // Reclaim is at work by the last of these.
                for upgrades in 1..=6 {
                    eventually("the clients work", || {
                        rounds.load(Ordering::Relaxed) > upgrades * 1200
                    });
                    server.upgrade();
                    assert_eq!(server.client().stat("pid"), u64::from(server.pid()));
                }
            });
            let upgraded = upgrader.join();
            stop.store(true, Ordering::Relaxed);
            let raised = workers.into_iter().map(|worker| worker.join().unwrap()).sum();
            upgraded.map(|()| raised).unwrap()
        });
        assert_eq!(server.client().get("counter").unwrap(), raised.to_string().as_bytes());
        server.check_peak_memory(64);
        server.stop();
        assert!(setup.run("check --device a --device b").contains("sound: no findings"));
    }
}

#[test]
fn the_index_is_taken_over_without_reading_the_logs_and_a_crash_afterwards_loses_nothing() {
    const LIMIT_MIB: u64 = CODE_MIB + 12;
    let (setup, flags) = (Setup::new(), &format!("--device store:128M -m {LIMIT_MIB} -t 1 -M"));
    let mut server = setup.start(flags);
    let keys = 0..server.client().stat("index_capacity") as u32 / 10 * 9;
    let mut load = Generator::new(Dataset::new(keys.end, 16, 16).unwrap(), 1);
    load.run(server.address(), &Workload::fill(keys.clone())).unwrap();
    let mut client = server.client();
    assert_eq!(client.converse("set brief 0 1 1|v|"), "STORED|");
    client.set("touched", &noise(1, 5000));
    assert_eq!(client.ask("touch touched 1000"), "TOUCHED");
    eventually("an item expires", || client.stat("curr_items") == u64::from(keys.end) + 1);
    let figures = |client: &mut Client| {
        ["curr_items", "bytes", "index_bytes", "index_capacity"].map(|name| client.stat(name))
    };
    let before = figures(&mut client);

    server.upgrade();
    assert_eq!(figures(&mut client), before);
    assert!(client.stat("device_reads") < 10);
    assert!((990..=1000).contains(&client.ask("mg touched t")[4..].parse().unwrap()));
    let changes = Workload::uniform(keys.clone(), 0.5, Until::Sets(5000)).pipelined(8, 16);
    load.run(server.address(), &changes).unwrap().check_all_hit().unwrap();
    server.check_peak_memory(LIMIT_MIB);
    server.kill();

    let server = setup.start(flags);
    let sample = Workload::uniform(keys, 0.0, Until::Requests(30_000)).pipelined(8, 16);
    load.run(server.address(), &sample).unwrap().check_all_hit().unwrap();
    assert_eq!(server.client().stat("curr_items"), before[0]);
}

/// A server whose path is the symbolic link `windrow`, as with releases that are kept side by side.
fn start_by_link(setup: &Setup, flags: &str) -> Server {
    symlink(WINDROW, setup.path("windrow")).unwrap();
    let mut command = std::process::Command::new("./windrow");
    command.args(format!("-p -1 --device store:32M {flags}").split_whitespace());
    command.current_dir(setup.path(""));
    Server::spawn(command)
}

fn install(setup: &Setup, binary: &str) {
    fs::remove_file(setup.path("windrow")).unwrap();
    symlink(binary, setup.path("windrow")).unwrap();
}

/// A shell writes it. A descriptor of this process could leak to a child, and keep the file busy.
fn write_script(setup: &Setup, name: &str, script: &str) {
    let write = "printf '#!/bin/sh\\n%s' \"$1\" >$0; chmod +x $0";
    crate::support::output_of(
        std::process::Command::new("sh")
            .args(["-c", write, name, script])
            .current_dir(setup.path("")),
    );
}

#[test]
fn the_server_becomes_what_is_at_its_path_unless_that_cannot_take_over() {
    let setup = Setup::new();
    let mut server = start_by_link(&setup, "");
    let mut client = server.client();
    client.set("k", b"value");
    // This is how release 0.1.0 answers.
    write_script(&setup, "old", "echo \"error: unexpected argument '$1' found\" >&2; exit 2");
    // These two pass the check. The second is found out only when the store has been stopped.
    write_script(&setup, "replaced", &format!("ln -sf /bin/true windrow; exec {WINDROW} \"$@\""));
    write_script(&setup, "spoilt", &format!("chmod -x spoilt; exec {WINDROW} \"$@\""));
    for (binary, cause) in [
        ("absent", "No such file"),
        ("/bin/true", "does not answer as windrow does"),
        ("old", "needs a restart"),
        ("replaced", "has changed meanwhile"),
        ("spoilt", "cannot run the new binary: Permission denied"),
    ] {
        install(&setup, binary);
        let line = server.try_upgrade();
        assert!(line.contains("not upgraded") && line.contains(cause), "{line}");
        assert_eq!(client.get("k").unwrap(), b"value");
    }
    assert_eq!(fs::read_to_string(format!("/proc/{}/comm", server.pid())).unwrap(), "windrow\n");

    fs::hard_link(WINDROW, setup.path("new")).unwrap();
    install(&setup, "new");
    server.upgrade();
    assert!(fs::read_link(format!("/proc/{}/exe", server.pid())).unwrap().ends_with("new"));
    assert_eq!(client.get("k").unwrap(), b"value");
}

#[test]
fn a_stop_at_any_moment_of_an_upgrade_is_clean() {
    let (setup, mut random) = (Setup::new(), fastrand::Rng::with_seed(1));
    for round in 0..12_u8 {
        let server = setup.start("--device store:16M -t 1 --durability shutdown");
        assert_eq!(server.client().get("k"), round.checked_sub(1).map(|last| vec![last]));
        server.client().set("k", &[round]);
        server.signal(Signal::USR2);
        for _ in 0..random.u32(..60) {
            std::thread::sleep(std::time::Duration::from_millis(1));
            server.signal(*random.choice(&[Signal::USR2, Signal::HUP]).unwrap());
        }
        server.stop();
    }
}

#[test]
fn upgrades_leave_no_descriptor_behind() {
    let mut server = Server::fresh("--admin 127.0.0.1:0 -U -1 -t 2");
    let mut client = server.client();
    let mut count = |server: &mut Server| {
        server.upgrade();
        client.set("k", b"value");
        fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count()
    };
    let counts = [(); 6].map(|()| count(&mut server));
    // Each of the two cores holds one more while it is pinned, which depends on other servers. A
    // count may also take in a file that is open for a moment.
    assert!(counts[3..].iter().any(|&count| count <= counts[0] + 2), "{counts:?}");
}
