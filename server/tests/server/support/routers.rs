//! What chooses a key's nodes in a fleet: twemproxy, or PHP's client.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};

use windrow_testkit::skip;

use super::{Client, Fleet, TREE, eventually, installed};

/// A value to store, or none to delete.
pub type Change<'a> = Option<&'a str>;

/// One client's way to a fleet. Values have no white space.
pub trait Router: Send {
    /// None for a miss, and for a failure.
    fn read(&mut self, key: &str) -> Option<String>;
    /// Whether the change was acknowledged.
    fn change(&mut self, key: &str, change: Change<'_>) -> bool;
}

/// Killed when dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The proxy, with `deploy/nutcracker.yml`.
pub struct Twemproxy {
    address: SocketAddr,
    _process: Process,
}

impl Twemproxy {
    /// None if the test is skipped for want of it.
    pub fn start(fleet: &Fleet, changes: &[(&str, &str)]) -> Option<Self> {
        let mut command = installed("nutcracker")?;
        let address = fleet.address(10);
        let listen = address.to_string();
        // A busy machine must not make a node seem dead.
        let local = [("127.0.0.1:22121", &*listen), (" timeout: 1000", " timeout: 60000")];
        let file = fleet.deploy("nutcracker.yml", &[&local, changes].concat());
        command.arg("-c").arg(&file).arg("-p").arg(file.with_extension("pid"));
        command.arg("-o").arg(file.with_extension("log"));
        command.args(["--stats-addr", &address.ip().to_string()]);
        let mut process = Process(command.spawn().unwrap());
        eventually("twemproxy listens", || {
            let log = || std::fs::read_to_string(file.with_extension("log"));
            assert!(process.0.try_wait().unwrap().is_none(), "twemproxy ended: {:?}", log());
            TcpStream::connect(address).is_ok()
        });
        Some(Self { address, _process: process })
    }

    pub fn connect(&self) -> impl Router + use<> {
        Proxied(Client::connect(self.address))
    }
}

struct Proxied(Client);

impl Router for Proxied {
    fn read(&mut self, key: &str) -> Option<String> {
        let header = self.0.ask(&format!("get {key}"));
        if header == "END" || header.starts_with("SERVER_ERROR") {
            return None;
        }
        assert!(header.starts_with(&format!("VALUE {key} 0 ")), "{header}");
        let value = self.0.line();
        assert_eq!(self.0.line(), "END");
        Some(value)
    }

    fn change(&mut self, key: &str, change: Change<'_>) -> bool {
        let reply = match change {
            Some(value) => self.0.store(&format!("set {key} 0 0"), value.as_bytes()),
            None => self.0.ask(&format!("delete {key}")),
        };
        let is_acknowledged = ["STORED", "DELETED", "NOT_FOUND"].contains(&&*reply);
        assert!(is_acknowledged || reply.starts_with("SERVER_ERROR"), "{reply}");
        is_acknowledged
    }
}

/// A PHP process that runs `tests/clients/replicas.php`.
pub struct Php {
    process: Process,
    answers: BufReader<ChildStdout>,
}

impl Php {
    /// With `deploy/ReplicatedCache.php`. None if the test is skipped for want of PHP.
    pub fn with_shipped_class(fleet: &Fleet) -> Option<Self> {
        // A busy machine must not make a node seem dead.
        let patient = ("TIMEOUT_MS = 1000", "TIMEOUT_MS = 60000");
        // PHP reads the copy only once it has started, so each process has its own.
        let file = fleet.deploy("ReplicatedCache.php", &[patient]);
        let own = file.with_file_name(format!("{}.php", fastrand::u64(..)));
        std::fs::rename(file, &own).unwrap();
        Some(Self::spawn(Self::command()?.arg("class").arg(own)))
    }

    /// With the replicas that are built into libmemcached.
    pub fn with_built_in_replicas(fleet: &Fleet) -> Option<Self> {
        let nodes = Fleet::NODES.map(|number| fleet.address(number).to_string());
        Some(Self::spawn(Self::command()?.arg("built-in").args(nodes)))
    }

    /// Returns once the nodes have taken all that it has sent.
    pub fn finish(mut self) {
        assert!(self.process.0.wait().unwrap().success());
    }

    fn command() -> Option<Command> {
        if !installed("php")?.args(["--ri", "memcached"]).output().unwrap().status.success() {
            skip("php-memcached is not installed");
            return None;
        }
        let mut php = installed("php")?;
        php.arg(format!("{TREE}/server/tests/clients/replicas.php"));
        Some(php)
    }

    fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        Self { process: Process(child), answers }
    }

    fn ask(&mut self, request: &str) -> serde_json::Value {
        let requests = self.process.0.stdin.as_mut().unwrap();
        requests.write_all(format!("{request}\n").as_bytes()).unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        serde_json::from_str(&answer).unwrap_or_else(|_| panic!("PHP said {answer:?}"))
    }
}

impl Router for Php {
    fn read(&mut self, key: &str) -> Option<String> {
        self.ask(&format!("get {key}")).as_str().map(str::to_owned)
    }

    fn change(&mut self, key: &str, change: Change<'_>) -> bool {
        let request = match change {
            Some(value) => format!("set {key} {value}"),
            None => format!("delete {key}"),
        };
        self.ask(&request).as_bool().unwrap()
    }
}
