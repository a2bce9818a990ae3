//! The benchmarks at small scale, against real memcached and fio.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use windrow_testkit::{skip, tool};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/memcached-as-windrow");

struct Run {
    child: Child,
    folder: TempDir,
}

struct Ended {
    passed: bool,
    results: Value,
    errors: String,
}

impl Run {
    /// `None` if one of `tools` is missing.
    fn start(tools: &[&str], arguments: &str) -> Option<Self> {
        if let Some(name) = tools.iter().find(|name| tool(name).is_none()) {
            skip(&format!("{name} is not installed"));
            return None;
        }
        // Unlike /tmp, the target folder is on a disk.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let child = Command::new(env!("CARGO_BIN_EXE_windrow-bench"))
            .args(arguments.split_whitespace())
            .args(["--json", "--windrow", STAND_IN, "--folder"])
            .arg(folder.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Some(Self { child, folder })
    }

    /// The stand-in writes its process id where windrow would put its store.
    fn server_pid(&mut self) -> i32 {
        loop {
            assert!(self.child.try_wait().unwrap().is_none(), "the benchmark ended early");
            let found = fs::read_dir(&self.folder).unwrap().flatten().find_map(|scratch| {
                fs::read_to_string(scratch.path().join("windrow.store")).ok()?.trim().parse().ok()
            });
            match found {
                Some(pid) => return pid,
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }

    fn wait(self) -> Ended {
        let output = self.child.wait_with_output().unwrap();
        assert_eq!(fs::read_dir(&self.folder).unwrap().count(), 0, "files were left behind");
        Ended {
            passed: output.status.success(),
            results: serde_json::from_slice(&output.stdout).unwrap_or_default(),
            errors: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

#[test]
fn churn_passes_a_sound_cache() {
    let Some(run) = Run::start(&["memcached"], "churn --device-size 8M --memory 8 --laps 3") else {
        return;
    };
    let Ended { passed, results, errors } = run.wait();
    assert!(passed, "{errors}");
    assert_eq!(results["laps"].as_array().unwrap().len(), 3);
    assert_eq!(results["laps"][2]["load"]["sets"], (8u64 << 20).div_ceil(16 + 1024));
    assert!(results["sweep"]["hits"].as_u64() > Some(0));
    assert!(results["sweep"]["misses"].as_u64() > Some(0));
}

#[test]
fn import_fails_a_server_that_forgets() {
    for end in ["", "--kill --pause 0.01"] {
        let arguments = format!("import --records 5000 --device-size 8M {end}");
        let Some(run) = Run::start(&["memcached"], &arguments) else { return };
        let Ended { passed, results, errors } = run.wait();
        assert!(!passed);
        assert!(errors.contains("after the restart: 5000 of 5000 values are missing"), "{errors}");
        assert_eq!(results["store"]["curr_items"], 5000);
        assert!(results["store"]["peak_memory_bytes"].as_u64() > Some(5000 * 137));
    }
}

#[test]
fn compare_tells_the_device_from_ram() {
    let arguments =
        "compare --only flash-1k --data-size 32M --ext-threads 4 --seconds 0.1 --rounds 1";
    let Some(run) = Run::start(&["memcached", "fio"], arguments) else { return };
    let Ended { passed, results, errors } = run.wait();
    assert!(!passed);
    assert!(errors.contains("net ?) is not reading from the device"), "{errors}");
    assert!(results["scenarios"][0]["met"].is_null());
}

const LONG_CHURN: &str = "churn --device-size 8M --memory 8 --laps 2000";

#[test]
fn an_interrupt_ends_the_server_and_removes_its_files() {
    let Some(mut run) = Run::start(&["memcached"], LONG_CHURN) else { return };
    let server = run.server_pid();
    kill_process(Pid::from_child(&run.child), Signal::INT).unwrap();
    let Ended { passed, errors, .. } = run.wait();
    assert!(!passed && errors.contains("interrupted"), "{errors}");
    assert!(!Path::new(&format!("/proc/{server}")).exists());
}

#[test]
fn a_server_that_dies_is_reported_with_its_status() {
    let Some(mut run) = Run::start(&["memcached"], LONG_CHURN) else { return };
    kill_process(Pid::from_raw(run.server_pid()).unwrap(), Signal::KILL).unwrap();
    let Ended { passed, errors, .. } = run.wait();
    assert!(!passed && errors.contains("SIGKILL"), "{errors}");
}
