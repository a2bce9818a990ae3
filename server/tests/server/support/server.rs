//! Starts and stops the binary.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Admin, Client, PATIENCE, TENANTS, TOKEN};

/// The part of `-m` that the server keeps for its code. A test of a tight limit adds to this.
pub const CODE_MIB: u64 = if cfg!(feature = "spdk") { 9 } else { 6 };

pub const WINDROW: &str = env!("CARGO_BIN_EXE_windrow");

/// A folder for stores. It is on the build's file system, as the temporary one may be RAM.
pub struct Setup {
    folder: TempDir,
    binary: PathBuf,
}

impl Setup {
    pub fn new() -> Self {
        Self::of(WINDROW)
    }

    /// Runs another build of windrow.
    pub fn of(binary: &str) -> Self {
        Self {
            folder: TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
            binary: binary.into(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a key file whose key is made of `digit`.
    pub fn write_key(&self, name: &str, digit: char) {
        std::fs::write(self.path(name), format!("{}\n", digit.to_string().repeat(64))).unwrap();
    }

    /// Whether a file has these bytes anywhere.
    pub fn holds(&self, name: &str, bytes: impl AsRef<[u8]>) -> bool {
        memchr::memmem::find(&std::fs::read(self.path(name)).unwrap(), bytes.as_ref()).is_some()
    }

    /// The binary, to be run in the folder with arguments that are apart by spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        command.env("STATE_DIRECTORY", self.folder.path()).env_remove("WINDROW_ADMIN_TOKEN");
        command
    }

    /// Serves on any free port, unless the arguments name one.
    pub fn start(&self, arguments: &str) -> Server {
        Server::spawn(self.command(&format!("-p -1 {arguments}")))
    }

    /// Serves with tenants and an admin port, and returns once it is ready.
    pub fn start_with_tenants(&self, arguments: &str) -> (Server, Admin) {
        std::fs::write(self.path("token"), format!("{TOKEN}\n")).unwrap();
        let mut server = self.start(&format!("{TENANTS} {arguments}"));
        let admin = Admin::of(&mut server);
        (server, admin)
    }

    /// Runs a command that must fail, and returns what it said.
    pub fn refusal(&self, arguments: &str) -> String {
        let mut server = Server::launch(self.command(arguments));
        while let Some(line) = server.next_line() {
            assert!(!line.contains("ready after"), "`{arguments}` was not refused");
        }
        assert!(matches!(server.child.wait().unwrap().code(), Some(1 | 2)), "{}", server.log);
        std::mem::take(&mut server.log)
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub fn run(&self, arguments: &str) -> String {
        super::output_of(&mut self.command(arguments))
    }
}

/// A running server, killed when dropped.
pub struct Server {
    child: Child,
    lines: Receiver<String>,
    log: String,
    address: Option<SocketAddr>,
    _setup: Option<Setup>,
}

impl Server {
    /// A server on a small store of its own.
    pub fn fresh(arguments: &str) -> Self {
        let setup = Setup::new();
        let mut server = setup.start(&format!("--device store:64M {arguments}"));
        server._setup = Some(setup);
        server
    }

    /// Returns once it listens, which may be before it has recovered.
    pub fn spawn(command: Command) -> Self {
        let mut server = Self::launch(command);
        let line = server.await_log("listening on ");
        server.address = line.rsplit(' ').next().map(|address| address.parse().unwrap());
        server
    }

    /// Returns at once, for a server that has no TCP port to wait for.
    pub fn launch(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines, log: String::new(), address: None, _setup: None }
    }

    pub fn address(&self) -> SocketAddr {
        self.address.unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    /// The first line of the log that holds `text`.
    pub fn await_log(&mut self, text: &str) -> String {
        loop {
            if let Some(line) = self.log.lines().find(|line| line.contains(text)) {
                return line.to_owned();
            }
            assert!(self.next_line().is_some(), "{text:?} was never logged");
        }
    }

    /// Asks for an upgrade in place, and returns the line of the log that says how it has ended.
    pub fn try_upgrade(&mut self) -> String {
        self.signal(Signal::USR2);
        self.await_upgrade()
    }

    /// The next line of the log that says how an upgrade has ended.
    pub fn await_upgrade(&mut self) -> String {
        let mut lines = std::iter::from_fn(|| self.next_line());
        lines.find(|line| line.contains("upgraded")).expect("the server has ended")
    }

    /// Upgrades it in place, without a recovery.
    pub fn upgrade(&mut self) {
        let line = self.try_upgrade();
        assert!(line.ends_with("the index was kept"), "{line}");
    }

    /// All that it has logged, once it has been stopped.
    pub fn whole_log(self) -> String {
        self.signal(Signal::TERM);
        self.await_exit().1
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop_with(self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.await_exit().0
    }

    /// How it ended, and all that it logged.
    pub fn await_exit(mut self) -> (ExitStatus, String) {
        while self.next_line().is_some() {}
        (self.child.wait().unwrap(), std::mem::take(&mut self.log))
    }

    pub fn stop(self) {
        assert!(self.stop_with(Signal::TERM).success());
    }

    pub fn kill(self) {
        self.stop_with(Signal::KILL);
    }

    /// Checks the memory promise for a server that was started with `-m limit_mib`.
    pub fn check_peak_memory(&self, limit_mib: u64) {
        // A build for tests has more code than `-m` allows for a release. How much of it is in RAM
        // depends on the page cache.
        let release_bytes = CODE_MIB << 20;
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let file_kib: u64 =
            status_field(&status, "RssFile").trim_end_matches(" kB").parse().unwrap();
        let code_bytes =
            if cfg!(debug_assertions) { (file_kib << 10).saturating_sub(release_bytes) } else { 0 };
        let peak_bytes = windrow_bench::peak_memory_bytes(self.pid()).unwrap() - code_bytes;
        assert!(peak_bytes <= (limit_mib << 20) * 11 / 10, "{} MiB were used", peak_bytes >> 20);
    }

    /// None once the server has ended.
    fn next_line(&mut self) -> Option<String> {
        let line = self.lines.recv_timeout(PATIENCE);
        assert_ne!(line, Err(std::sync::mpsc::RecvTimeoutError::Timeout), "the server hangs");
        line.ok().inspect(|line| self.log.extend([line, "\n"]))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            self.log.extend(self.lines.iter().map(|line| line + "\n"));
            eprintln!("the server's log:\n{}", self.log);
        }
    }
}

/// A field of a process's or a thread's `status` in `/proc`.
pub fn status_field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap().trim()
}
