//! Three nodes, and the files of `deploy/` with those nodes' addresses in them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use super::{Server, Setup, TREE, eventually};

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
    /// Whether the nodes that start from now on have the `--cluster` of `node.conf`.
    pub catches_up: bool,
}

impl Fleet {
    pub const NODES: [usize; 3] = [1, 2, 3];

    /// None of its nodes runs yet.
    pub fn new() -> Self {
        // The random start keeps two runs of the tests apart.
        static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(256..60_000).into());
        let [high, low] = NEXT.fetch_add(1, Relaxed).to_be_bytes();
        let network = format!("127.{high}.{low}.");
        let fleet =
            Self { nodes: Default::default(), network, setup: Setup::new(), catches_up: true };
        fleet.deploy("cluster.list", &[]);
        fleet
    }

    pub fn running() -> Self {
        Self::new().with_nodes(&Self::NODES, "")
    }

    /// Its nodes know nothing of each other.
    pub fn without_catching_up() -> Self {
        Self { catches_up: false, ..Self::new() }.with_nodes(&Self::NODES, "")
    }

    /// Starts some nodes, and returns once each has met the others.
    pub fn with_nodes(mut self, numbers: &[usize], flags: &str) -> Self {
        numbers.iter().for_each(|&number| self.start(number, flags));
        for &number in numbers.iter().filter(|_| self.catches_up).collect::<Vec<_>>() {
            for &other in numbers.iter().filter(|&&other| other != number) {
                let met = format!("in contact with {}", self.address(other));
                self.node(number).await_log(&met);
            }
        }
        self
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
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
        let cluster = if self.catches_up { "--cluster cluster.list" } else { "" };
        let changes = [
            ("192.0.2.1", &*host),
            ("/var/lib/windrow/store:100G", &store),
            ("--cluster /etc/windrow/cluster.list", cluster),
        ];
        // An upgrade in place reads the file again.
        let own = format!("node-{number}.conf");
        std::fs::rename(self.deploy("node.conf", &changes), self.setup.path(&own)).unwrap();
        let mut node = Server::spawn(self.setup.command(&format!("--config {own} {flags}")));
        node.await_log("ready after");
        self.nodes[number - 1] = Some(node);
    }

    pub fn node(&mut self, number: usize) -> &mut Server {
        self.nodes[number - 1].as_mut().expect("the node runs")
    }

    pub fn kill(&mut self, number: usize) {
        self.nodes[number - 1].take().expect("the node runs").kill();
    }

    pub fn stop(&mut self, number: usize) {
        self.nodes[number - 1].take().expect("the node runs").stop();
    }

    /// Returns once a node hides nothing.
    pub fn await_caught_up(&mut self, number: usize) {
        let mut client = self.node(number).client();
        let is_hiding =
            |stats: &HashMap<_, String>| stats.get("catch_up_hiding").is_some_and(|it| it == "1");
        eventually("the node has caught up", || !is_hiding(&client.stats()));
    }

    /// Waits until no node that returns would read the changes so far. Each reads from three seconds
    /// before its outage, and saves that place once a second.
    pub fn let_margin_pass(&self) {
        std::thread::sleep(Duration::from_secs(5));
    }

    /// Those of `keys` that a node holds, by its own answers.
    pub fn held_by(&mut self, number: usize, keys: &[String]) -> Vec<String> {
        let mut client = self.node(number).client();
        keys.iter().filter(|key| client.get(key).is_some()).cloned().collect()
    }
}
