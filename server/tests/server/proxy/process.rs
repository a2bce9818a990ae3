//! memcached's proxy with `deploy/proxy.lua`, and the three nodes behind it.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use windrow_testkit::skip;

use crate::support::{Client, Fleet, TREE, eventually};

/// A busy machine must not make a node seem dead.
pub const PATIENT: (&str, &str) = ("TIMEOUT_S = 1\n", "TIMEOUT_S = 60\n");

/// Each of a proxy's threads has its own connections to the nodes.
pub const THREADS: usize = 2;

/// Killed when dropped.
pub struct Proxy {
    process: Child,
    address: SocketAddr,
}

impl Proxy {
    pub fn start(fleet: &Fleet) -> Self {
        Self::with(fleet, &[PATIENT])
    }

    /// One that cannot reach a node, although the node runs and its neighbours reach it.
    pub fn cut_off_from(fleet: &Fleet, number: usize) -> Self {
        Self::with(fleet, &[PATIENT, (&format!("192.0.2.{number}:"), "192.0.2.9:")])
    }

    pub fn with(fleet: &Fleet, changes: &[(&str, &str)]) -> Self {
        // The kernel never hands these ports out.
        static NEXT_PORT: AtomicU16 = AtomicU16::new(22122);
        let address = SocketAddr::new(fleet.address(10).ip(), NEXT_PORT.fetch_add(1, Relaxed));
        let file = fleet.deploy("proxy.lua", changes);
        let own = format!("proxy-{}.lua", address.port());
        std::fs::rename(&file, file.with_file_name(&own)).unwrap();
        // memcached ignores `-u` unless it runs as root, and then requires it.
        let flags = format!("-u root -l {address} -t {THREADS} -o proxy_config={own}");
        let mut command = Command::new(program());
        command.args(flags.split(' ')).current_dir(file.parent().unwrap());
        let mut proxy = Self { process: command.spawn().unwrap(), address };
        eventually("the proxy listens", || {
            assert!(proxy.process.try_wait().unwrap().is_none(), "the proxy ended");
            TcpStream::connect(address).is_ok()
        });
        proxy
    }

    /// Successive connections go to successive threads.
    pub fn client(&self) -> Client {
        Client::connect(self.address)
    }

    /// Returns once every thread repairs a key on a node, which takes all its connections to that
    /// node. The proxy retries a failed connection each second.
    pub fn await_node(&self, fleet: &mut Fleet, number: usize) {
        let mut node = copy(fleet, number);
        for mut client in [(); THREADS].map(|()| self.client()) {
            let key = format!("reached:{}", fastrand::u64(..));
            eventually("the proxy reaches the node", || {
                client.store(&format!("set {key} 0 0"), b"yes");
                node.ask(&format!("delete {key}"));
                client.converse(&format!("get {key}|"));
                node.get(&key).is_some_and(|value| value == b"yes")
            });
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn program() -> String {
    format!("{TREE}/target/proxy/memcached")
}

/// Three running nodes, or none if the test is skipped for want of the proxy.
pub fn copies() -> Option<Fleet> {
    if !Path::new(&program()).exists() {
        skip("target/proxy has no memcached with the proxy, which scripts/fetch-proxy provides");
        return None;
    }
    Some(Fleet::running())
}

/// A connection to one node that, like the proxy's, sees hidden items and has no change recorded. A
/// busy machine can make any node catch up.
pub fn copy(fleet: &mut Fleet, number: usize) -> Client {
    let mut client = fleet.node(number).client();
    assert_eq!(client.ask("mg absent Lquorum"), "EN");
    client
}

/// Starts a node again with `flags`, and returns once the proxies use it.
pub fn bring_back(fleet: &mut Fleet, number: usize, flags: &str, proxies: &[&Proxy]) {
    fleet.start(number, flags);
    proxies.iter().for_each(|proxy| proxy.await_node(fleet, number));
}
