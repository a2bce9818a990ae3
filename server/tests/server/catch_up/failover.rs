//! Clients that send a dead node's keys elsewhere, and can tell which node has answered.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Stdio};

use windrow_testkit::skip;

use crate::support::{Client, Fleet, TREE, Twemproxy, installed};

#[derive(Debug, Default)]
pub struct Found {
    /// None for a miss, and for a failure.
    pub value: Option<String>,
    /// The node that has answered, if that is known.
    pub node: Option<usize>,
}

pub trait Failover: Send {
    fn read(&mut self, key: &str) -> Found;
    /// Stores a value or deletes the key, and returns whether that was acknowledged.
    fn change(&mut self, key: &str, value: Option<&str>) -> bool;
}

/// A key that twemproxy sends to the same node as `key`, which must be in braces. Each node holds its
/// own number under it.
pub fn signpost(key: &str) -> String {
    format!("{key}:node")
}

/// A client of a twemproxy that ejects.
pub struct Proxied(Client, SocketAddr);

impl Proxied {
    /// None if the test is skipped for want of twemproxy.
    pub fn start_proxy(fleet: &Fleet) -> Option<Twemproxy> {
        let ejecting = "auto_eject_hosts: true\n  server_failure_limit: 1\n  \
                        server_retry_timeout: 300\n  hash_tag: \"{}\"";
        Twemproxy::start(fleet, &[("auto_eject_hosts: false", ejecting), ("60000", "1000")])
    }

    pub fn connect(fleet: &Fleet) -> Self {
        Self(Client::connect(fleet.address(10)), fleet.address(10))
    }
}

impl Failover for Proxied {
    fn read(&mut self, key: &str) -> Found {
        // A node may begin or cease to hide its items between two keys.
        self.0.send(format!("get {0} {key} {0}\r\n", signpost(key)));
        let mut found = Found::default();
        loop {
            let line = self.0.line_unless_closed().unwrap_or_default();
            let Some(rest) = line.strip_prefix("VALUE ") else {
                // twemproxy closes the connection after a get of several keys has failed.
                if line != "END" {
                    self.0 = Client::connect(self.1);
                }
                return found;
            };
            match (rest.split(' ').next() == Some(key), self.0.line()) {
                (true, value) => found.value = Some(value),
                (false, number) => found.node = number.parse().ok(),
            }
        }
    }

    fn change(&mut self, key: &str, value: Option<&str>) -> bool {
        let reply = match value {
            Some(value) => self.0.store(&format!("set {key} 0 0"), value.as_bytes()),
            None => self.0.ask(&format!("delete {key}")),
        };
        !reply.starts_with("SERVER_ERROR")
    }
}

/// A Ruby process that runs `tests/clients/failover.rb`. It is killed when dropped.
pub struct Dalli {
    child: Child,
    answers: BufReader<ChildStdout>,
    addresses: Vec<String>,
}

impl Dalli {
    /// `nodes` must count from 1. None if the test is skipped for want of Dalli.
    pub fn start(fleet: &Fleet, nodes: &[usize]) -> Option<Self> {
        if !installed("ruby")?.args(["-e", "require 'dalli'"]).output().unwrap().status.success() {
            skip("ruby-dalli is not installed");
            return None;
        }
        let addresses: Vec<_> = nodes.iter().map(|&n| fleet.address(n).to_string()).collect();
        let mut ruby = installed("ruby")?;
        ruby.arg(format!("{TREE}/server/tests/clients/failover.rb")).args(&addresses);
        let mut child = ruby.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Some(Self { answers: BufReader::new(child.stdout.take().unwrap()), child, addresses })
    }

    fn ask(&mut self, request: &str) -> (bool, Option<String>, Option<String>) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{request}\n").as_bytes()).unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        serde_json::from_str(&answer).unwrap_or_else(|_| panic!("Ruby said {answer:?}"))
    }
}

impl Failover for Dalli {
    fn read(&mut self, key: &str) -> Found {
        let (is_answered, value, address) = self.ask(&format!("get {key}"));
        let index = self.addresses.iter().position(|own| Some(own) == address.as_ref());
        Found { value, node: index.filter(|_| is_answered).map(|index| index + 1) }
    }

    fn change(&mut self, key: &str, value: Option<&str>) -> bool {
        self.ask(&value.map_or(format!("delete {key}"), |value| format!("set {key} {value}"))).0
    }
}

impl Drop for Dalli {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
