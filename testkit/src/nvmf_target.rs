//! SPDK's NVMe/TCP target on loopback, over a temporary file.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use crate::{skip_spdk, tool};

const NQN: &str = "nqn.2026-01.test.windrow:disk";
const START_WAIT: Duration = Duration::from_secs(60);
/// Another process may take the chosen port before the target does.
const ATTEMPTS: usize = 3;

/// An `nvmf_tgt` with one namespace, killed when dropped. It needs no huge pages or privileges.
pub struct NvmfTarget {
    process: Child,
    socket: SocketAddr,
    path: PathBuf,
    folder: TempDir,
}

impl NvmfTarget {
    /// Serves a namespace full of zeros on 127.0.0.1, or reports the test as skipped.
    pub fn start(size_bytes: u64, sector_bytes: u32) -> Option<Self> {
        Self::start_on(Ipv4Addr::LOCALHOST.into(), size_bytes, sector_bytes)
    }

    /// Like [`Self::start`], on another loopback address.
    pub fn start_on(address: IpAddr, size_bytes: u64, sector_bytes: u32) -> Option<Self> {
        assert!(address.is_loopback(), "the target admits any host, so it stays on loopback");
        let Some(program) = find_program() else {
            skip_spdk("nvmf_tgt is neither on PATH nor in an SPDK that pkg-config knows");
            return None;
        };
        let mut log = String::new();
        for _ in 0..ATTEMPTS {
            let mut target = Self::spawn(&program, address, size_bytes, sector_bytes);
            if target.wait_until_ready() {
                return Some(target);
            }
            log = std::fs::read_to_string(target.folder.path().join("log")).unwrap_or_default();
        }
        panic!("{} did not start:\n{log}", program.display());
    }

    /// The namespace, as `--device` names it.
    pub fn device(&self) -> String {
        format!("spdk:tcp://{}/{NQN}", self.socket)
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

    /// Kills the target, and keeps its file.
    pub fn stop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    fn spawn(program: &Path, address: IpAddr, size_bytes: u64, sector_bytes: u32) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let path = folder.path().join("namespace");
        File::create(&path).and_then(|file| file.set_len(size_bytes)).expect("a sparse file");
        let socket = TcpListener::bind((address, 0)).and_then(|free| free.local_addr());
        let socket = socket.expect("a free port");
        std::fs::write(folder.path().join("config.json"), config(socket, sector_bytes))
            .expect("a configuration file");
        let log = File::create(folder.path().join("log")).expect("a log file");
        let process = Command::new(program)
            .args(["--json", "config.json", "--no-huge", "--no-pci", "--mem-size", "256"])
            // It sleeps when idle, shares the CPUs, and leaves no lock or trace files.
            .args(["--interrupt-mode", "--lcores", &format!("0@({})", allowed_cpus())])
            .args(["--disable-cpumask-locks", "--num-trace-entries", "0", "--limit-coredump"])
            .args(["--msg-mempool-size", "8191", "--rpc-socket"])
            .arg(folder.path().join("rpc"))
            .current_dir(folder.path())
            .env("RUNTIME_DIRECTORY", folder.path())
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("a log file"))
            .stderr(log)
            .spawn()
            .expect("nvmf_tgt runs");
        Self { process, socket, path, folder }
    }

    /// The port opens before the subsystem is ready, but calls are answered only after that.
    fn wait_until_ready(&mut self) -> bool {
        let call = || {
            let mut stream = UnixStream::connect(self.folder.path().join("rpc"))?;
            stream.set_read_timeout(Some(START_WAIT))?;
            stream.write_all(br#"{"jsonrpc": "2.0", "id": 1, "method": "spdk_get_version"}"#)?;
            stream.read_exact(&mut [0])
        };
        let deadline = Instant::now() + START_WAIT;
        while Instant::now() < deadline && matches!(self.process.try_wait(), Ok(None)) {
            if call().is_ok() {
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
fn config(socket: SocketAddr, sector_bytes: u32) -> String {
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
                  "fallocate": true}}}}]}},
  {{"subsystem": "nvmf", "config": [
    {{"method": "nvmf_create_transport", "params": {{"trtype": "TCP"}}}},
    {{"method": "nvmf_create_subsystem", "params": {{"nqn": "{NQN}", "allow_any_host": true}}}},
    {{"method": "nvmf_subsystem_add_ns",
      "params": {{"nqn": "{NQN}", "namespace": {{"bdev_name": "disk"}}}}}},
    {{"method": "nvmf_subsystem_add_listener",
      "params": {{"nqn": "{NQN}", "listen_address": {{"trtype": "TCP", "adrfam": "{family}",
                  "traddr": "{address}", "trsvcid": "{port}"}}}}}}]}}
]}}"#
    )
}
