//! SPDK's NVMe/TCP target on loopback, over a temporary file.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use crate::{skip_spdk, tool};

pub(crate) const NQN: &str = "nqn.2026-01.test.windrow:disk";
const START_WAIT: Duration = Duration::from_secs(60);
/// Another process may take the chosen port before the target does.
const ATTEMPTS: usize = 3;

/// What a target is like.
#[derive(Clone, Copy, Debug)]
pub struct TargetSetup {
    /// A loopback address.
    pub address: IpAddr,
    /// The namespace's size.
    pub size_bytes: u64,
    /// The data in a sector.
    pub sector_bytes: u32,
    /// Whether hosts can reserve the namespace.
    pub has_reservations: bool,
    /// The delay that it asks for before a failed command is sent again, in units of 100 ms.
    pub retry_delay: u16,
    /// The most sectors that it deallocates for one command. It passes over the rest.
    pub deallocate_sectors_max: u32,
    /// How many I/O queues it grants.
    pub queues: u16,
    /// Whether the namespace keeps its UUID through a restart, without which Linux drops it.
    pub keeps_identity: bool,
}

impl TargetSetup {
    /// On 127.0.0.1, and otherwise as SPDK's defaults have it.
    pub fn new(size_bytes: u64, sector_bytes: u32) -> Self {
        Self {
            address: Ipv4Addr::LOCALHOST.into(),
            size_bytes,
            sector_bytes,
            has_reservations: true,
            retry_delay: 0,
            deallocate_sectors_max: 1 << 21,
            queues: 127,
            keeps_identity: false,
        }
    }
}

/// An `nvmf_tgt` with one namespace, killed when dropped. It needs no huge pages or privileges.
pub struct NvmfTarget {
    process: Child,
    program: PathBuf,
    socket: SocketAddr,
    path: PathBuf,
    folder: TempDir,
}

impl NvmfTarget {
    /// Serves a namespace full of zeros on 127.0.0.1, or reports the test as skipped.
    pub fn start(size_bytes: u64, sector_bytes: u32) -> Option<Self> {
        Self::start_with(TargetSetup::new(size_bytes, sector_bytes))
    }

    /// Like [`Self::start`], for any other target.
    pub fn start_with(setup: TargetSetup) -> Option<Self> {
        assert!(setup.address.is_loopback(), "the target admits any host, so it stays on loopback");
        let Some(program) = find_program() else {
            skip_spdk("nvmf_tgt is neither on PATH nor in an SPDK that pkg-config knows");
            return None;
        };
        let mut log = String::new();
        for _ in 0..ATTEMPTS {
            let mut target = Self::create(&program, setup);
            if target.wait_until_ready() {
                return Some(target);
            }
            log = target.log();
        }
        panic!("{} did not start:\n{log}", program.display());
    }

    /// Starts a target that has been stopped, on the same port and file. Its namespace has no
    /// reservation, and by default a new UUID.
    pub fn restart(&mut self) {
        self.stop();
        self.process = spawn(&self.program, self.folder.path());
        assert!(self.wait_until_ready(), "the target did not start again:\n{}", self.log());
    }

    /// Makes one of SPDK's JSON-RPC calls, which must succeed.
    pub fn call(&self, method: &str, parameters: &str) {
        let answer = self.try_call(method, parameters).expect("the target answers");
        assert!(answer.contains("\"result\""), "{method}: {answer}");
    }

    /// Fails the next `count` commands of a `kind` (`read`, `write`, `flush` or `unmap`) with an NVMe
    /// status, as its type and its code. Do Not Retry is not set. A count of 0 ends that.
    pub fn inject(&self, kind: &str, count: u32, (status_type, status_code): (u8, u8)) {
        let parameters = format!(
            r#""name": "EE_disk", "io_type": "{kind}", "error_type": "nvme_failure", "num": {count},
               "nvme_sct": {status_type}, "nvme_sc": {status_code}"#
        );
        self.call("bdev_error_inject_error", &parameters);
    }

    /// Gives the namespace's number to the same file under another UUID.
    pub fn replace_namespace(&self) {
        self.call("nvmf_subsystem_remove_ns", &format!(r#""nqn": "{NQN}", "nsid": 1"#));
        let namespace = r#""bdev_name": "EE_disk", "uuid": "11111111-2222-3333-4444-555555555555""#;
        self.call(
            "nvmf_subsystem_add_ns",
            &format!(r#""nqn": "{NQN}", "namespace": {{{namespace}}}"#),
        );
    }

    /// Gives the namespace's number at once to an empty volume that has 512-byte sectors and keeps nothing.
    pub fn swap_volume(&self) {
        self.call("bdev_null_create", r#""name": "new", "num_blocks": 131072, "block_size": 512"#);
        self.call("nvmf_subsystem_remove_ns", &format!(r#""nqn": "{NQN}", "nsid": 1"#));
        self.call(
            "nvmf_subsystem_add_ns",
            &format!(r#""nqn": "{NQN}", "namespace": {{"bdev_name": "new", "nsid": 1}}"#),
        );
    }

    /// Has each write stay in the target's storage for `delay`, where nothing can abort it. The
    /// namespace is replaced, so this comes before any host connects.
    pub fn delay_writes(&self, delay: Duration) {
        self.call("nvmf_subsystem_remove_ns", &format!(r#""nqn": "{NQN}", "nsid": 1"#));
        let delay_us = delay.as_micros();
        let parameters = format!(
            r#""base_bdev_name": "EE_disk", "name": "slow", "avg_read_latency": 0,
               "p99_read_latency": 0, "avg_write_latency": {delay_us}, "p99_write_latency": {delay_us}"#
        );
        self.call("bdev_delay_create", &parameters);
        self.call(
            "nvmf_subsystem_add_ns",
            &format!(r#""nqn": "{NQN}", "namespace": {{"bdev_name": "slow"}}"#),
        );
    }

    /// Replaces the namespace with 32 MiB of RAM that state a preferred write granularity. This comes
    /// before any host connects.
    pub fn prefer_writes_of(&self, granularity_bytes: u32, sector_bytes: u32) {
        self.call("nvmf_subsystem_remove_ns", &format!(r#""nqn": "{NQN}", "nsid": 1"#));
        let sectors = (32 << 20) / sector_bytes;
        let parameters = format!(
            r#""name": "coarse", "num_blocks": {sectors}, "block_size": {sector_bytes},
               "physical_block_size": {granularity_bytes}"#
        );
        self.call("bdev_malloc_create", &parameters);
        self.call(
            "nvmf_subsystem_add_ns",
            &format!(r#""nqn": "{NQN}", "namespace": {{"bdev_name": "coarse"}}"#),
        );
    }

    /// Leaves every flush unanswered until a restart.
    pub fn hold_flushes(&self) {
        let parameters =
            r#""name": "EE_disk", "io_type": "flush", "error_type": "pending", "num": 1000000"#;
        self.call("bdev_error_inject_error", parameters);
    }

    /// Runs `meanwhile` while the subsystem has only another, empty namespace.
    pub fn without_namespace(&self, meanwhile: impl FnOnce()) {
        let add = |name: &str, id: u32| {
            let namespace = format!(r#""bdev_name": "{name}", "nsid": {id}"#);
            self.call(
                "nvmf_subsystem_add_ns",
                &format!(r#""nqn": "{NQN}", "namespace": {{{namespace}}}"#),
            );
        };
        self.call("bdev_null_create", r#""name": "other", "num_blocks": 2048, "block_size": 512"#);
        add("other", 2);
        self.call("nvmf_subsystem_remove_ns", &format!(r#""nqn": "{NQN}", "nsid": 1"#));
        meanwhile();
        add("EE_disk", 1);
    }

    /// The namespace, as `--device` names it.
    pub fn device(&self) -> String {
        format!("spdk:tcp://{}/{NQN}", self.socket)
    }

    pub(crate) fn port(&self) -> u16 {
        self.socket.port()
    }

    /// The file behind the namespace, which lasts until this is dropped.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the target fall silent, with its connections open.
    pub fn freeze(&self) {
        let pid = Pid::from_child(&self.process);
        // This fails for a target that was stopped, whose id may be another process's by now.
        let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(pid), unreaped).expect("a running target");
        kill_process(pid, Signal::STOP).expect("a running target");
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).expect("a frozen target");
    }

    /// Lets a frozen target go on.
    pub fn thaw(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).expect("a frozen target");
    }

    /// Kills the target, and keeps its file.
    pub fn stop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    fn create(program: &Path, setup: TargetSetup) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let path = folder.path().join("namespace");
        File::create(&path).and_then(|file| file.set_len(setup.size_bytes)).expect("a sparse file");
        let socket = TcpListener::bind((setup.address, 0)).and_then(|free| free.local_addr());
        let socket = socket.expect("a free port");
        std::fs::write(folder.path().join("config.json"), config(socket, setup))
            .expect("a configuration file");
        let process = spawn(program, folder.path());
        Self { process, program: program.to_owned(), socket, path, folder }
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    fn try_call(&self, method: &str, parameters: &str) -> std::io::Result<String> {
        let mut stream = UnixStream::connect(self.folder.path().join("rpc"))?;
        stream.set_read_timeout(Some(START_WAIT))?;
        let call = format!(r#""method": "{method}", "params": {{{parameters}}}"#);
        stream.write_all(format!(r#"{{"jsonrpc": "2.0", "id": 1, {call}}}"#).as_bytes())?;
        BufReader::new(stream).lines().next().unwrap_or(Err(ErrorKind::UnexpectedEof.into()))
    }

    /// The port opens before the subsystem is ready, but calls are answered only after that.
    fn wait_until_ready(&mut self) -> bool {
        let deadline = Instant::now() + START_WAIT;
        while Instant::now() < deadline && matches!(self.process.try_wait(), Ok(None)) {
            if self.try_call("nvmf_get_subsystems", "").is_ok() {
                return true;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        false
    }
}

impl Drop for NvmfTarget {
    fn drop(&mut self) {
        self.stop();
    }
}

fn spawn(program: &Path, folder: &Path) -> Child {
    let log = File::create(folder.join("log")).expect("a log file");
    Command::new(program)
        .args(["--json", "config.json", "--no-huge", "--no-pci", "--mem-size", "256"])
        // It sleeps when idle, shares the CPUs, and leaves no lock or trace files.
        .args(["--interrupt-mode", "--lcores", &format!("0@({})", allowed_cpus())])
        .args(["--disable-cpumask-locks", "--num-trace-entries", "0", "--limit-coredump"])
        .args(["--msg-mempool-size", "8191", "--rpc-socket"])
        .arg(folder.join("rpc"))
        .current_dir(folder)
        .env("RUNTIME_DIRECTORY", folder)
        .stdin(Stdio::null())
        .stdout(log.try_clone().expect("a log file"))
        .stderr(log)
        .spawn()
        .expect("nvmf_tgt runs")
}

fn find_program() -> Option<PathBuf> {
    tool("nvmf_tgt").or_else(|| {
        // SPDK's files for pkg-config have no `prefix`, so it is taken from the libraries' folder.
        let output =
            Command::new("pkg-config").args(["--libs-only-L", "spdk_nvme"]).output().ok()?;
        let flags = String::from_utf8(output.stdout).ok()?;
        let folders = flags.split_whitespace().filter_map(|flag| flag.strip_prefix("-L"));
        folders.map(|folder| Path::new(folder).join("../bin/nvmf_tgt")).find(|path| path.is_file())
    })
}

fn allowed_cpus() -> String {
    let status = std::fs::read_to_string("/proc/self/status").expect("the process's status");
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    list.expect("a list of CPUs").trim().to_owned()
}

/// The pools are far smaller than SPDK's defaults, which need a gigabyte.
fn config(socket: SocketAddr, setup: TargetSetup) -> String {
    let TargetSetup { sector_bytes, retry_delay, deallocate_sectors_max, queues, .. } = setup;
    let masked = if setup.has_reservations { "" } else { r#""reservs""# };
    let identity = match setup.keeps_identity {
        true => {
            r#", "uuid": "aaaaaaaa-2222-3333-4444-555555555555", "nguid": "AAAAAAAA222233334444555555555555""#
        }
        false => "",
    };
    let (address, port) = (socket.ip(), socket.port());
    let family = if socket.is_ipv6() { "IPv6" } else { "IPv4" };
    format!(
        r#"{{"subsystems": [
  {{"subsystem": "iobuf", "config": [
    {{"method": "iobuf_set_options",
      "params": {{"small_pool_count": 2048, "large_pool_count": 256}}}}]}},
  {{"subsystem": "bdev", "config": [
    {{"method": "bdev_set_options",
      "params": {{"bdev_io_pool_size": 4096, "bdev_auto_examine": false}}}},
    {{"method": "bdev_aio_create",
      "params": {{"name": "disk", "filename": "namespace", "block_size": {sector_bytes},
                  "fallocate": true}}}},
    {{"method": "bdev_error_create", "params": {{"base_name": "disk"}}}}]}},
  {{"subsystem": "nvmf", "config": [
    {{"method": "nvmf_set_crdt", "params": {{"crdt1": {retry_delay}}}}},
    {{"method": "nvmf_create_transport",
      "params": {{"trtype": "TCP", "max_io_qpairs_per_ctrlr": {queues}, "masked_oncs": [{masked}]}}}},
    {{"method": "nvmf_create_subsystem",
      "params": {{"nqn": "{NQN}", "allow_any_host": true, "dmrsl": {deallocate_sectors_max}}}}},
    {{"method": "nvmf_subsystem_add_ns",
      "params": {{"nqn": "{NQN}", "namespace": {{"bdev_name": "EE_disk"{identity}}}}}}},
    {{"method": "nvmf_subsystem_add_listener",
      "params": {{"nqn": "{NQN}", "listen_address": {{"trtype": "TCP", "adrfam": "{family}",
                  "traddr": "{address}", "trsvcid": "{port}"}}}}}}]}}
]}}"#
    )
}
