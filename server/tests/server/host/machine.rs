//! A Debian guest that has the package at hand, and scripts that must succeed or be refused there.

use std::path::{Path, PathBuf};

use windrow_testkit::{Debian, Drive, GuestRun, Running, skip_spdk};

use super::{SOURCE, build_package};
use crate::support::Setup;

pub struct Machine(pub Debian);

impl Machine {
    pub fn new(setup: &Setup) -> Option<Self> {
        let debian = Debian::new(&setup.path(""))?;
        let source = Path::new(SOURCE);
        let helpers = source.join("server/tests/server/host/guest.sh");
        debian.share(&[&build_package(setup)?, &helpers, &source.join("hw-setup")]);
        Some(Self(debian))
    }

    /// For a test in which windrow drives a controller itself.
    pub fn with_spdk(setup: &Setup) -> Option<Self> {
        if !cfg!(feature = "spdk") {
            skip_spdk("this build lacks the feature `spdk`");
            return None;
        }
        Self::new(setup)
    }

    /// The first boot, which installs the package and makes the user `alice`.
    pub fn install(&mut self, drives: &[Drive<'_>]) -> Host<'_> {
        let mut host = self.boot(drives);
        let unpacked = host.0.run("tar -xf /dev/vdb");
        assert_eq!(unpacked.status, 0, "{}", unpacked.output);
        host.ok("dpkg --install windrow_*.deb; useradd --create-home alice; sync");
        host
    }

    pub fn boot(&mut self, drives: &[Drive<'_>]) -> Host<'_> {
        Host(self.0.boot(drives))
    }
}

pub struct Host<'a>(Running<'a>);

impl Host<'_> {
    /// Runs a script that must succeed, with the functions of `guest.sh`, and returns its output.
    #[track_caller]
    pub fn ok(&mut self, script: &str) -> String {
        let run = self.run(script);
        if run.status != 0 {
            let journal = self.0.run("journalctl -b -n 40 -u 'windrow*'").output;
            panic!("`{script}` ended with {}:\n{}\n\n{journal}", run.status, run.output);
        }
        run.output
    }

    /// Runs a script that must succeed, and print each of `texts`.
    #[track_caller]
    pub fn says(&mut self, script: &str, texts: &[&str]) {
        assert_holds(&self.ok(script), texts);
    }

    /// Runs a script that must fail, print each of `texts`, and leave the host as it was.
    #[track_caller]
    pub fn refuses(&mut self, script: &str, texts: &[&str]) {
        let before = self.state();
        let run = self.run(script);
        assert_eq!(run.status, 1, "{}", run.output);
        assert_holds(&run.output, texts);
        assert_eq!(self.state(), before, "`{script}` made a change");
    }

    pub fn state(&mut self) -> String {
        self.ok("host_state")
    }

    pub fn cut_power(self) {
        self.0.cut_power();
    }

    pub fn shut_down(self) {
        self.0.shut_down();
    }

    fn run(&mut self, script: &str) -> GuestRun {
        let run = self.0.run(&format!(". ./guest.sh\n{script}"));
        if script != "host_state" {
            println!("# {script}\n{}", run.output);
        }
        run
    }
}

/// A file of zeros for a drive.
pub fn blank(setup: &Setup, name: &str) -> PathBuf {
    let path = setup.path(name);
    std::fs::File::create(&path).unwrap().set_len(64 << 20).unwrap();
    path
}

#[track_caller]
fn assert_holds(output: &str, texts: &[&str]) {
    texts.iter().for_each(|text| assert!(output.contains(text), "no {text:?} in:\n{output}"));
}
