//! A new windrow, the items that a scenario keeps in it, and the count of what it writes.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::clients::connect;
use crate::commands::rig::Slot;
use crate::commands::{WRITE_DELAY, memory_needed_mib, mib};
use crate::comparison::{Figure, Section};
use crate::control::Stats;
use crate::host::written_bytes;
use crate::interrupt;
use crate::load::{Dataset, Generator, Report, Workload};
use crate::peers::{Admin, Server, windrow};
use crate::progress::Progress;

pub(super) const KEY_BYTES: usize = 16;
/// How many items are stored to learn what the server charges for one.
const SAMPLE_ITEMS: u32 = 8;
/// With fewer, a percentage of them is too coarse.
const CAPACITY_ITEMS_MIN: u32 = 200;

pub(super) struct Trial<'a> {
    pub server: Server,
    /// Present if the server has tenants.
    admin: Option<Admin<'a>>,
    pub device_bytes: u64,
}

/// The keys of the whole store, or of one tenant.
pub(super) struct Items {
    pub generator: Generator,
    /// A tenant's name and password.
    login: Option<(String, String)>,
    /// How many items take as many bytes as the store or the quota has.
    pub capacity: u32,
    used_keys: u32,
}

/// A server's counters, or their growth.
#[derive(Clone, Copy)]
pub(super) struct Wear {
    pub written_bytes: u64,
    /// Keys and values.
    pub stored_bytes: u64,
    /// `written_bytes` as the kernel counts them.
    kernel_bytes: u64,
}

impl<'a> Trial<'a> {
    pub fn start(bench: Bench<'a>) -> Result<Self> {
        Self::start_with(bench, None)
    }

    pub fn with_tenants(bench: Bench<'a>) -> Result<Self> {
        Self::start_with(bench, Some(Admin::new(&bench.options.windrow, bench.rig.folder(0)?)?))
    }

    fn start_with(Bench { options, rig }: Bench<'a>, admin: Option<Admin<'a>>) -> Result<Self> {
        // The scenarios that fill the store with a size of their own use 1 KiB.
        let record_bytes = options.value_size.min(1024) + KEY_BYTES as u64;
        let needed_mib = memory_needed_mib(options.device_size, record_bytes);
        let mut server = options.windrow.start_empty(&windrow::Setup {
            place: &rig.place(Slot::First, options.device_size)?,
            memory_mib: options.memory.map_or(needed_mib, u64::from),
            cores: &rig.cores.server,
            flags: &admin.as_ref().map_or(Vec::new(), Admin::server_flags),
        })?;
        // A namespace is used whole, whatever was asked for. A tenant is not told its size.
        let device_bytes = match admin {
            None => server.stats()?.number("extstore_limit_maxbytes")?,
            Some(_) => options.device_size,
        };
        Ok(Self { server, admin, device_bytes })
    }

    /// Keys enough to fill the store `fills` times.
    pub fn items(&mut self, value_bytes: u64, fills: u32) -> Result<Items> {
        let items = self.sized_items(None, self.device_bytes, value_bytes, fills)?;
        ensure!(
            self.server.stats()?.number("index_capacity")? >= items.capacity.into(),
            "the index would be full before the store; raise --memory"
        );
        Ok(items)
    }

    /// A new tenant, with keys enough to fill its quota `fills` times.
    pub fn tenant(
        &mut self,
        name: &str,
        quota_bytes: u64,
        value_bytes: u64,
        fills: u32,
    ) -> Result<Items> {
        let admin = self.admin.as_ref().expect("a trial with tenants");
        let login = (name.to_owned(), admin.create(name, quota_bytes)?);
        self.sized_items(Some(login), quota_bytes, value_bytes, fills)
    }

    fn sized_items(
        &mut self,
        login: Option<(String, String)>,
        room_bytes: u64,
        value_bytes: u64,
        fills: u32,
    ) -> Result<Items> {
        let fill_keys = room_bytes / (value_bytes + KEY_BYTES as u64);
        let keys = u32::try_from(fill_keys * u64::from(fills) + u64::from(SAMPLE_ITEMS))
            .context("that takes over 4 billion keys; raise --value-size, or lower --laps")?;
        let mut generator = Generator::new(Dataset::new(keys, KEY_BYTES, value_bytes as usize)?, 1);
        if let Some((name, password)) = &login {
            generator = generator.logging_in(name, password);
        }
        let mut items = Items { generator, login, capacity: 0, used_keys: 0 };
        // The scenario's first keys replace these.
        self.run(&mut items, "sizing", &Workload::fill(0..SAMPLE_ITEMS))?;
        let capacity = (room_bytes * u64::from(SAMPLE_ITEMS)).checked_div(self.used_bytes(&items)?);
        items.capacity = capacity.context("`stats` counts no bytes")?.min(fill_keys) as u32;
        ensure!(
            items.capacity >= CAPACITY_ITEMS_MIN,
            "only {} items fit, and {CAPACITY_ITEMS_MIN} must; \
             raise --device-size, or lower --value-size",
            items.capacity
        );
        Ok(items)
    }

    /// What the items take of the store, or of the tenant's quota.
    pub fn used_bytes(&mut self, items: &Items) -> Result<u64> {
        match &items.login {
            None => self.server.stats()?.number("bytes"),
            Some((name, password)) => self.tenant_stats(name, password)?.number("charged_bytes"),
        }
    }

    fn tenant_stats(&self, name: &str, password: &str) -> Result<Stats> {
        let mut control = connect(self.server.address())?;
        control.set("auth", &format!("{name} {password}"))?;
        control.stats()
    }

    /// Runs a workload, and checks its values.
    pub fn run(&mut self, items: &mut Items, label: &str, workload: &Workload) -> Result<Report> {
        let report = self.server.run(&mut items.generator, workload, &Progress::new(label))?;
        report.check()?;
        Ok(report)
    }

    /// Stores `count` new keys, and returns them.
    pub fn store(&mut self, items: &mut Items, count: u32) -> Result<Range<u32>> {
        let keys = items.new_keys(count);
        self.run(items, "storing", &Workload::fill(keys.clone()))?;
        Ok(keys)
    }

    /// Gets each key once, and returns how many are missing.
    pub fn missing(&mut self, items: &mut Items, keys: &Range<u32>) -> Result<u64> {
        Ok(self.run(items, "reading", &Workload::read_back(keys.clone()))?.misses)
    }

    /// The counters, once what has been acknowledged is written.
    pub fn wear(&mut self) -> Result<Wear> {
        interrupt::sleep(WRITE_DELAY)?;
        let (written, stored_bytes) = match &self.admin {
            Some(admin) => (
                admin.counter(r#"windrow_device_bytes_total{operation="write"}"#)?,
                admin.counter("windrow_stored_bytes_total")?,
            ),
            None => {
                let stats = self.server.stats()?;
                (stats.number("extstore_bytes_written")?, stats.number("stored_bytes")?)
            }
        };
        let kernel_bytes = written_bytes(self.server.pid())?;
        Ok(Wear { written_bytes: written, stored_bytes, kernel_bytes })
    }

    /// What `work` makes the server write. A note gives the kernel's count beside the server's.
    pub fn wear_of<T>(
        &mut self,
        section: &mut Section,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Wear, T)> {
        let before = self.wear()?;
        let outcome = work(self)?;
        let wear = self.wear()?.since(before);
        section.notes.push(format!(
            "windrow wrote {:.2} MiB, or {:.2} times the store's size. \
             The kernel counted {:.2} MiB.",
            mib(wear.written_bytes),
            wear.written_bytes as f64 / self.device_bytes as f64,
            mib(wear.kernel_bytes)
        ));
        Ok((wear, outcome))
    }
}

impl Items {
    /// How many items take `percent` of the store or the quota.
    pub fn share(&self, percent: u32) -> u32 {
        (u64::from(self.capacity) * u64::from(percent) / 100) as u32
    }

    /// The next `count` keys that have not been used.
    pub fn new_keys(&mut self, count: u32) -> Range<u32> {
        self.used_keys += count;
        self.used_keys - count..self.used_keys
    }
}

impl Wear {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            written_bytes: self.written_bytes - earlier.written_bytes,
            stored_bytes: self.stored_bytes - earlier.stored_bytes,
            kernel_bytes: self.kernel_bytes - earlier.kernel_bytes,
        }
    }

    pub fn amplification(self) -> Figure {
        Figure::new(self.written_bytes as f64 / self.stored_bytes as f64, "× write amplification")
    }
}

/// The unit has the count too, as a few lost among many round to 0%.
pub(super) fn loss(missing: u64, keys: usize) -> Figure {
    Figure::new(missing as f64 * 100.0 / keys as f64, &format!("% evicted ({missing} of {keys})"))
}
