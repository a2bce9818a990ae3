//! `load` against real memcached and Redis.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use windrow_bench::{Control, Stats};
use windrow_testkit::{skip, tool};

struct Peer {
    child: Child,
    address: SocketAddr,
}

impl Peer {
    /// `arguments` end in the flag for the port.
    fn start(name: &str, arguments: &[&str]) -> Option<Self> {
        let Some(program) = tool(name) else {
            skip(&format!("{name} is not installed"));
            return None;
        };
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(program);
        command.args(arguments).arg(address.port().to_string()).stdout(Stdio::null());
        let mut peer = Self { child: command.spawn().unwrap(), address };
        while TcpStream::connect(address).is_err() {
            assert!(peer.child.try_wait().unwrap().is_none(), "{name} did not start");
            std::thread::sleep(Duration::from_millis(5));
        }
        Some(peer)
    }

    fn memcached() -> Option<Self> {
        Self::start("memcached", &["-u", "nobody", "-l", "127.0.0.1", "-p"])
    }

    fn try_load(&self, arguments: &str) -> Result<Value, String> {
        let output = Command::new(env!("CARGO_BIN_EXE_windrow-bench"))
            .args(["load", "--json", "--keys", "200", "--server", &self.address.to_string()])
            .args(arguments.split(' '))
            .output()
            .unwrap();
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into_owned());
        }
        Ok(serde_json::from_slice::<Value>(&output.stdout).unwrap()["load"].take())
    }

    fn load(&self, arguments: &str) -> Value {
        self.try_load(arguments).unwrap()
    }

    fn control(&self) -> Control {
        Control::connect(self.address, Duration::from_secs(30)).unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn sum(stats: &Stats, names: &[&str]) -> u64 {
    names.iter().map(|name| stats.number(name).unwrap()).sum()
}

#[test]
fn each_named_workload_counts_what_the_server_counts() {
    for (name, command) in [
        ("memaslap", "get_hits"),
        ("flash-1k", "get_hits"),
        ("flash-8k", "get_hits"),
        ("overwrite", "get_hits"),
        ("durable", "cmd_set"),
        ("import", "get_hits"),
        ("twitter-52", "cas_hits"),
        ("twitter-14", "delete_hits"),
        ("twitter-12", "cmd_set"),
        ("twitter-37", "cmd_set"),
    ] {
        let Some(peer) = Peer::memcached() else { return };
        let load = peer.load(&format!("--workload {name} --requests 2000"));
        let stats = peer.control().stats().unwrap();
        assert!(sum(&stats, &[command]) > 0, "{name}");
        assert_eq!(load["hits"], sum(&stats, &["get_hits"]), "{name}");
        assert_eq!(load["misses"], sum(&stats, &["get_misses"]), "{name}");
        assert_eq!(load["deletes"], sum(&stats, &["delete_hits", "delete_misses"]), "{name}");
        assert_eq!(load["requests"], 2000 + sum(&stats, &["cas_hits", "cas_badval"]), "{name}");
    }
}

#[test]
fn a_multiget_tells_its_hits_from_its_misses_on_several_threads() {
    let Some(peer) = Peer::memcached() else { return };
    let load = peer.load("--workload twitter-14 --multiget 7 --threads 3 --requests 3000");
    let stats = peer.control().stats().unwrap();
    assert!(sum(&stats, &["get_misses"]) > 0);
    assert_eq!(load["misses"], sum(&stats, &["get_misses"]));
    assert_eq!(load["hits"], sum(&stats, &["get_hits"]));
    assert_eq!(load["requests"], 3000);
}

#[test]
fn look_aside_misses_each_key_once() {
    let Some(peer) = Peer::memcached() else { return };
    let load = peer.load(
        "--workload flash-1k --look-aside --order sequential --requests 1000 --connections 1",
    );
    assert_eq!([&load["misses"], &load["sets"], &load["hits"]], [200, 200, 800]);
}

#[test]
fn redis_takes_plain_sets_and_gets_and_nothing_else() {
    let arguments = ["--bind", "127.0.0.1", "--save", "", "--port"];
    let Some(peer) = Peer::start("redis-server", &arguments) else { return };
    let load = peer.load("--workload durable --protocol resp --order sequential --requests 500");
    assert_eq!(load["sets"], 500);
    assert_eq!(peer.control().command("DBSIZE").unwrap(), ":200");
    assert_eq!(peer.control().command("STRLEN 0000000000000199").unwrap(), ":1024");
    assert_eq!(peer.load("--workload flash-1k --protocol resp --requests 300")["hits"], 300);
    assert!(
        peer.try_load("--workload twitter-14 --protocol resp")
            .unwrap_err()
            .contains("only for gets")
    );
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let Some(peer) = Peer::memcached() else { return };
    for (arguments, expected) in [
        ("--order zipf", "zipf:ALPHA"),
        ("--order zipf:-1", "alpha must be 0 or more"),
        ("--rate 0", "rate must be above 0"),
        ("--ttl 3000000", "30 days"),
        ("--key-size 2", "key size from 3"),
    ] {
        assert!(peer.try_load(arguments).unwrap_err().contains(expected), "{arguments}");
    }
    assert_eq!(sum(&peer.control().stats().unwrap(), &["cmd_set"]), 0);
}
