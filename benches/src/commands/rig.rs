//! Where and for how long a comparison runs: the options and the state that `compare`, `cache`,
//! `fairness`, `index` and `engine` share.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use tempfile::TempDir;

use super::options::{Cores, Host, check_room, seconds};
use crate::comparison::{Findings, Plan, Section};
use crate::host::Pinned;
use crate::peers::Place;

#[derive(Debug, clap::Args)]
#[group(id = "rig")]
pub(super) struct Options {
    /// How long each side runs in a round
    #[arg(long, default_value = "2.5", value_parser = seconds)]
    seconds: Duration,
    /// How many rounds to run
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// A folder for results.md, results.json and the plots
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// Two like devices, such as two partitions of one drive, for windrow and fio to use in place
    /// of files. Each is a path or an SPDK device
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    devices: Vec<String>,
    /// Allow all that is on the devices to be destroyed
    #[arg(long)]
    pub overwrite: bool,
    #[command(flatten)]
    host: Host,
}

/// One scenario's share of the machine. Its files go when it is dropped.
pub(super) struct Rig<'a> {
    pub plan: Plan,
    pub cores: &'a Cores,
    devices: &'a [String],
    scratch: TempDir,
}

/// At most two sides need a device at once.
#[derive(Clone, Copy, Debug)]
pub(super) enum Slot {
    First,
    Second,
}

impl Options {
    /// Runs the scenarios in `only`, or all if it is empty, from the client's cores.
    pub fn run<S: clap::ValueEnum>(
        &self,
        only: &[S],
        mut scenario: impl FnMut(&S, &Rig<'_>, &mut Section) -> Result<()>,
    ) -> Result<Findings> {
        self.check_devices()?;
        let cores = self.host.cores()?;
        let _pinned = Pinned::among(&cores.client)?;
        let plan = Plan { rounds: self.rounds, turn: self.seconds };
        let scenarios = if only.is_empty() { S::value_variants() } else { only };
        Findings::gather(
            self.describe(&cores),
            scenarios,
            self.output.as_deref(),
            |name, section| {
                let scratch = self.host.scratch()?;
                scenario(
                    name,
                    &Rig { plan, cores: &cores, devices: &self.devices, scratch },
                    section,
                )
            },
        )
    }

    fn check_devices(&self) -> Result<()> {
        let [first, second] = &self.devices[..] else {
            ensure!(self.devices.is_empty(), "--devices takes two, as two sides run at once");
            return Ok(());
        };
        ensure!(
            self.overwrite,
            "this run would destroy all that is on {first} and {second}; allow it with --overwrite"
        );
        let identity = |device: &String| Place::device(device, 0).identity();
        ensure!(identity(first)? != identity(second)?, "{first} and {second} are the same device");
        Ok(())
    }

    fn describe(&self, cores: &Cores) -> String {
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let shared = cores.server.iter().any(|core| cores.client.contains(core));
        format!(
            "{}, Linux {}. Server on cores {:?}, client on {:?}{}. Ratios are medians of {} \
             rounds of {:?}, with the lowest and highest round in brackets.",
            model.map_or("An unknown CPU", |(_, model)| model),
            kernel.trim(),
            cores.server,
            cores.client,
            if shared { ", **which overlap**" } else { "" },
            self.rounds,
            self.seconds
        )
    }
}

impl Rig<'_> {
    /// The scenario's folder, which must have room for `bytes` more.
    pub fn folder(&self, bytes: u64) -> Result<&Path> {
        check_room(self.scratch.path(), bytes)?;
        Ok(self.scratch.path())
    }

    /// A device if some were given, and otherwise a file that does not exist yet.
    pub fn place(&self, slot: Slot, bytes: u64) -> Result<Place> {
        match self.devices.get(slot as usize) {
            Some(device) => Ok(Place::device(device, bytes)),
            None => self.file(slot, bytes),
        }
    }

    /// The same for a program that cannot use SPDK.
    pub fn kernel_place(&self, slot: Slot, bytes: u64) -> Result<Place> {
        let place = self.place(slot, bytes)?;
        if place.is_spdk() { self.file(slot, bytes) } else { Ok(place) }
    }

    /// Whether `/proc` counts what windrow reads, which it does not through SPDK.
    pub fn kernel_sees_reads(&self) -> bool {
        !self.devices.iter().any(|device| Place::device(device, 0).is_spdk())
    }

    fn file(&self, slot: Slot, bytes: u64) -> Result<Place> {
        let path = self.scratch.path().join(format!("{slot:?}.store"));
        if path.exists() {
            fs::remove_file(&path)?;
        }
        self.folder(bytes)?;
        Ok(Place::file(path, bytes))
    }
}
