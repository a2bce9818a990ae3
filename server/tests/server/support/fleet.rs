//! Three nodes, and the files of `deploy/` with those nodes' addresses in them.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::{Server, Setup, TREE};

/// The network that the files name, which is reserved for documentation.
const EXAMPLE_NETWORK: &str = "192.0.2.";
/// The kernel never hands this port out, so it is still free when a node returns.
const PORT: u16 = 21311;

/// Its nodes are numbered from 1, as their addresses are.
pub struct Fleet {
    nodes: [Option<Server>; 3],
    /// A part of the loopback range that is this fleet's alone, as in `127.8.9.`.
    network: String,
    setup: Setup,
}

impl Fleet {
    pub const NODES: [usize; 3] = [1, 2, 3];

    /// None of its nodes runs yet.
    pub fn new() -> Self {
        let network = format!("127.{}.{}.", fastrand::u8(1..), fastrand::u8(..));
        Self { nodes: Default::default(), network, setup: Setup::new() }
    }

    pub fn running() -> Self {
        let mut fleet = Self::new();
        Self::NODES.into_iter().for_each(|number| fleet.start(number, ""));
        fleet
    }

    pub fn address(&self, number: usize) -> SocketAddr {
        format!("{}{number}:{PORT}", self.network).parse().unwrap()
    }

    /// Copies a file of `deploy/` with `changes` made, and with this fleet's addresses.
    pub fn deploy(&self, name: &str, changes: &[(&str, &str)]) -> PathBuf {
        let mut text = std::fs::read_to_string(format!("{TREE}/deploy/{name}")).unwrap();
        for (old, new) in changes {
            assert!(text.contains(old), "deploy/{name} does not hold {old:?}");
            text = text.replace(old, new);
        }
        let text = text.replace(EXAMPLE_NETWORK, &self.network);
        std::fs::write(self.setup.path(name), text.replace(":11211", &format!(":{PORT}"))).unwrap();
        self.setup.path(name)
    }

    /// Starts a node from `deploy/node.conf` and `flags`, on the store that it had before.
    pub fn start(&mut self, number: usize, flags: &str) {
        let (host, store) = (format!("{EXAMPLE_NETWORK}{number}"), format!("store-{number}:64M"));
        self.deploy("node.conf", &[("192.0.2.1", &host), ("/var/lib/windrow/store:100G", &store)]);
        let mut node = Server::spawn(self.setup.command(&format!("--config node.conf {flags}")));
        node.await_log("ready after");
        self.nodes[number - 1] = Some(node);
    }

    pub fn node(&mut self, number: usize) -> &mut Server {
        self.nodes[number - 1].as_mut().expect("the node runs")
    }

    pub fn kill(&mut self, number: usize) {
        self.nodes[number - 1].take().expect("the node runs").kill();
    }

    /// Those of `keys` that a node holds, by its own answers.
    pub fn held_by(&mut self, number: usize, keys: &[String]) -> Vec<String> {
        let mut client = self.node(number).client();
        keys.iter().filter(|key| client.get(key).is_some()).cloned().collect()
    }
}
