//! What the scenarios share: sizes that follow from the options, and the starting of each server.

use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::Options;
use crate::commands::rig::{Rig, Slot};
use crate::comparison::{Loaded, Section};
use crate::load::{Dataset, Generator, Named, Until, Workload};
use crate::peers::{Server, extstore, memcached, redis, windrow};

/// Below this, windrow's fixed needs leave it too little.
const MEMORY_MIB_MIN: u64 = 64;

pub(super) struct Bench<'a> {
    pub options: &'a Options,
    pub rig: &'a Rig<'a>,
}

/// What every server of a scenario is given alike.
#[derive(Clone)]
pub(super) struct Setup {
    pub dataset: Dataset,
    pub device_bytes: u64,
    pub memory_mib: u64,
}

impl Setup {
    pub fn all_keys(&self) -> std::ops::Range<u32> {
        0..self.dataset.keys()
    }

    /// As in "Gets of ...".
    pub fn describe(&self, workload: &Workload) -> String {
        format!(
            "{} values of {} bytes, on {} connections {} deep, with `-m {}`",
            self.dataset.keys(),
            self.dataset.value_bytes(),
            workload.connections,
            workload.depth,
            self.memory_mib
        )
    }
}

/// The key and value sizes of a named workload, with keys for `bytes` of values.
pub(super) fn dataset(named: Named, bytes: u64) -> Result<Dataset> {
    let (_, key_bytes, value_bytes) = named.sizes();
    let keys = u32::try_from(bytes / value_bytes as u64).ok().filter(|&keys| keys > 0);
    let keys = keys.context("--data-size gives no keys, or more than 4 billion")?;
    Dataset::new(keys, key_bytes, value_bytes)
}

impl Bench<'_> {
    pub fn memory_mib(&self, needed_mib: u64) -> u64 {
        self.options.memory.unwrap_or(needed_mib.max(MEMORY_MIB_MIN))
    }

    /// RAM for extstore's headers, and a device on which nothing is reclaimed.
    pub fn on_flash(&self, dataset: Dataset) -> Setup {
        let memory_mib = self.memory_mib(extstore::memory_mib(&dataset));
        Setup { device_bytes: extstore::file_bytes(dataset.stored_bytes()), memory_mib, dataset }
    }

    /// RAM for all the values, with much to spare.
    pub fn in_ram(&self, dataset: Dataset) -> Setup {
        let memory_mib = self.memory_mib(self.options.data_size >> 19);
        Setup { dataset, device_bytes: memory_mib << 21, memory_mib }
    }

    /// Applies the client's options, with a thread for each of its cores.
    pub fn adjust(&self, workload: Workload) -> Workload {
        self.options.client.adjust(Workload { threads: self.rig.cores.client.len(), ..workload })
    }

    /// A named workload, for one turn.
    pub fn workload(&self, named: Named, setup: &Setup) -> Workload {
        named.workload(&setup.dataset, Until::Elapsed(self.rig.plan.turn))
    }

    pub fn fill(&self, setup: &Setup) -> Workload {
        self.adjust(Workload::fill(setup.all_keys()).pipelined(32, 16))
    }

    pub fn generator(&self, setup: &Setup) -> Generator {
        Generator::new(setup.dataset.clone(), self.options.client.seed)
    }

    /// An empty windrow, and its name.
    pub fn start_windrow(
        &self,
        slot: Slot,
        setup: &Setup,
        flags: &[&str],
    ) -> Result<(String, Server)> {
        let mut server = self.options.windrow.start_empty(&windrow::Setup {
            place: &self.rig.place(slot, setup.device_bytes)?,
            memory_mib: setup.memory_mib,
            cores: &self.rig.cores.server,
            flags,
        })?;
        let stats = server.stats()?;
        let [disk, net] = ["io_backend", "net_backend"].map(|name| stats.text(name).unwrap_or("?"));
        Ok((format!("windrow (disk {disk}, net {net})"), server))
    }

    pub fn windrow(&self, slot: Slot, setup: &Setup, flags: &[&str]) -> Result<Loaded> {
        let (name, server) = self.start_windrow(slot, setup, flags)?;
        Loaded::new(name, server, self.generator(setup), None)
    }

    /// A windrow that holds every key, and reads the device for each get.
    pub fn windrow_on_flash(&self, setup: &Setup) -> Result<Loaded> {
        let windrow = self.windrow(Slot::First, setup, windrow::NO_HOT_CACHE)?;
        windrow.prepare("loading", &self.fill(setup))?;
        Ok(windrow)
    }

    fn memcached_setup(&self, setup: &Setup) -> memcached::Setup<'_> {
        memcached::Setup {
            program: &self.options.memcached,
            cores: &self.rig.cores.server,
            memory_mib: setup.memory_mib,
            items: setup.dataset.keys(),
        }
    }

    pub fn memcached(&self, setup: &Setup) -> Result<Loaded> {
        let mut server = memcached::start(&self.memcached_setup(setup), &[])?;
        let name = format!("memcached {}", server.stats()?.text("version").unwrap_or("?"));
        Loaded::new(name, server, self.generator(setup), None)
    }

    /// An empty Redis or Valkey.
    pub fn redis(
        &self,
        name: &str,
        program: &Path,
        setup: &Setup,
        is_durable: bool,
    ) -> Result<Loaded> {
        let folder = self.rig.folder(setup.device_bytes)?.join(name);
        std::fs::create_dir(&folder)?;
        let server = redis::start(program, &folder, &self.rig.cores.server, is_durable)?;
        Loaded::new(name.to_owned(), server, self.generator(setup), None)
    }

    /// An empty Valkey, if one was given.
    pub fn valkey(&self, setup: &Setup, is_durable: bool) -> Result<Option<Loaded>> {
        let start = |program| self.redis("Valkey", program, setup, is_durable);
        self.options.valkey.as_deref().map(start).transpose()
    }

    pub fn start_extstore(
        &self,
        setup: &Setup,
        io_threads: u32,
    ) -> Result<(Server, NamedTempFile)> {
        let file =
            NamedTempFile::with_prefix_in("extstore-", self.rig.folder(setup.device_bytes)?)?;
        let flash = extstore::Flash { file: file.path(), bytes: setup.device_bytes, io_threads };
        Ok((extstore::start(&self.memcached_setup(setup), &flash, &setup.dataset)?, file))
    }

    /// The extstore that is fastest at `workload`, with every value on flash. The count of I/O
    /// threads is fixed at the start, so each needs a server of its own.
    pub fn extstore(
        &self,
        setup: &Setup,
        workload: &Workload,
        section: &mut Section,
    ) -> Result<Loaded> {
        let candidate = |&io_threads: &u32| {
            let (mut server, file) = self.start_extstore(setup, io_threads)?;
            let stats = server.stats()?;
            let version = stats.text("version").unwrap_or("?");
            let name = format!("extstore {version} (ext_threads={io_threads})");
            let extstore = Loaded::new(name, server, self.generator(setup), Some(file.keep()?.1))?;
            extstore.awake(extstore::fill)?;
            Ok(extstore)
        };
        let candidates = self.options.ext_threads.iter().map(candidate).collect::<Result<_>>()?;
        self.rig.plan.fastest(candidates, |extstore| extstore.side(workload), section)
    }
}
