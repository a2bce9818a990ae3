//! `catch-up`: what `--cluster` costs while all nodes are up, and how a node returns from an outage.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::options::Client;
use super::rig::{self, Rig};
use crate::comparison::{Figure, Findings, Sample, Section, Side};
use crate::interrupt;
use crate::load::{Dataset, Generator, Until, Workload};
use crate::peers::windrow::{Setup, Windrow};
use crate::peers::{Place, Server};
use crate::progress::Progress;

const KEY_BYTES: usize = 32;
const VALUE_BYTES: usize = 100;
const MEMORY_MIB: u64 = 256;
/// The record takes a fiftieth of a device, and must hold every change.
const DEVICE_BYTES_PER_CHANGE: u64 = 2200;
const DEVICE_BYTES_MIN: u64 = 64 << 20;
/// Time for the last sets to become durable, and for a server to finish its writes between turns.
const SETTLE: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The scenarios to run [default: all]
    #[arg(long, value_enum, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How many keys change during the outage. As many do not, and the other scenarios use a tenth
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(10..1 << 30))]
    changes: u32,
    #[command(flatten)]
    rig: rig::Options,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    windrow: Windrow,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Scenario {
    /// Nine gets to a set, on a node of a fleet and on a lone server
    Mixed,
    /// The same with only sets
    Sets,
    /// The same with only sets, under `--durability always`
    Durable,
    /// The time that a killed node takes to catch up, and what it then serves
    Return,
}

pub(super) fn run(options: &Options) -> Result<Findings> {
    options.rig.run(&options.only, |scenario, rig, section| {
        let fleet = Fleet::new(options, rig)?;
        match scenario {
            Scenario::Mixed => fleet.cost(section, 0.1, "consistent"),
            Scenario::Sets => fleet.cost(section, 1.0, "consistent"),
            Scenario::Durable => fleet.cost(section, 1.0, "always"),
            Scenario::Return => fleet.outage(section),
        }
    })
}

/// Three nodes. The first is measured, and the others run on the client's cores.
struct Fleet<'a> {
    options: &'a Options,
    rig: &'a Rig<'a>,
    addresses: [SocketAddr; 3],
    list: PathBuf,
    device_bytes: u64,
}

impl<'a> Fleet<'a> {
    fn new(options: &'a Options, rig: &'a Rig<'a>) -> Result<Self> {
        let device_bytes = u64::from(options.changes) * DEVICE_BYTES_PER_CHANGE;
        let device_bytes = device_bytes.next_multiple_of(1 << 20).max(DEVICE_BYTES_MIN);
        let list = rig.folder(2 * device_bytes + 2 * DEVICE_BYTES_MIN)?.join("cluster.list");
        let addresses = Server::free_addresses()?;
        std::fs::write(&list, addresses.map(|address| format!("{address}\n")).concat())?;
        Ok(Self { options, rig, addresses, list, device_bytes })
    }

    fn place(&self, name: &str, bytes: u64) -> Place {
        Place::file(self.list.with_file_name(name), bytes)
    }

    fn start(&self, number: usize, device_bytes: u64, durability: &str) -> Result<Server> {
        let list = self.list.to_str().context("--folder must be UTF-8")?;
        let setup = Setup {
            place: &self.place(&format!("{number}.store"), device_bytes),
            memory_mib: MEMORY_MIB,
            cores: if number == 0 { &self.rig.cores.server } else { &self.rig.cores.client },
            flags: &["--cluster", list, "--durability", durability],
        };
        self.options.windrow.start_at(self.addresses[number], &setup)
    }

    fn start_all(&self, second_bytes: u64, durability: &str) -> Result<[Server; 3]> {
        let mut nodes = [
            self.start(0, self.device_bytes, durability)?,
            self.start(1, second_bytes, durability)?,
            self.start(2, DEVICE_BYTES_MIN, durability)?,
        ];
        nodes.iter_mut().try_for_each(|node| await_stat(node, "peers_in_contact", 2))?;
        Ok(nodes)
    }

    fn send(
        &self,
        server: &mut Server,
        generator: &mut Generator,
        workload: Workload,
    ) -> Result<()> {
        let workload = self.options.client.shape(workload);
        server.run(generator, &workload, &Progress::new("store"))?.check()
    }

    /// Neither server is stopped between its turns, as a node would take that for an outage.
    fn cost(&self, section: &mut Section, set_share: f64, durability: &str) -> Result<()> {
        let keys = self.options.changes / 10;
        section.work = format!(
            "{:.0}% sets among {keys} keys of {KEY_BYTES} bytes with values of {VALUE_BYTES}, under \
             `--durability {durability}`. The node has two idle peers.",
            set_share * 100.0
        );
        let [mut node, _second, _third] = self.start_all(DEVICE_BYTES_MIN, durability)?;
        let mut lone = self.options.windrow.start(&Setup {
            place: &self.place("lone.store", self.device_bytes),
            memory_mib: MEMORY_MIB,
            cores: &self.rig.cores.server,
            flags: &["--durability", durability],
        })?;
        let [with, without] =
            [("in a fleet", &mut node), ("alone", &mut lone)].map(|(label, server)| {
                let dataset = Dataset::new(keys, KEY_BYTES, VALUE_BYTES)?;
                let mut generator = Generator::new(dataset, self.options.client.seed);
                self.send(server, &mut generator, Workload::fill(0..keys))?;
                let turn = move |time| {
                    interrupt::sleep(SETTLE.min(time))?;
                    let workload = Workload::uniform(0..keys, set_share, Until::Elapsed(time));
                    Sample::take(server, &mut generator, &self.options.client.shape(workload))
                };
                anyhow::Ok(Side::new("windrow", turn).labelled(label))
            });
        let [with, without] = self.rig.plan.compare([with?, without?])?;
        let ratio = with.rate_over(&without, "a lone server");
        section.judge("0.95× a lone server", ratio.value >= 0.95);
        section.figures = vec![ratio, with.cpu_over(&without, "its CPU time")];
        section.show([with, without]);
        if let outages @ 1.. = node.stats()?.number("catch_up_outages")? {
            section.notes.push(format!("The node stalled {outages} times, and caught up."));
        }
        Ok(())
    }

    /// The node holds every key that changes, so each costs it a read and a tombstone.
    fn outage(&self, section: &mut Section) -> Result<()> {
        let changes = self.options.changes;
        section.work = format!(
            "A node with {} keys is killed, and half of them are stored on a peer. The time runs \
             from the node's first answer until it hides nothing.",
            2 * changes
        );
        let dataset = Dataset::new(2 * changes, KEY_BYTES, VALUE_BYTES)?;
        let mut generator = Generator::new(dataset, self.options.client.seed);
        let [mut node, mut stand_in, _third] = self.start_all(self.device_bytes, "consistent")?;
        self.send(&mut node, &mut generator, Workload::fill(0..2 * changes))?;
        interrupt::sleep(3 * SETTLE)?;
        node.kill()?;
        self.send(&mut stand_in, &mut generator, Workload::fill(0..changes))?;

        let mut node = self.start(0, self.device_bytes, "consistent")?;
        let returned = Instant::now();
        await_stat(&mut node, "catch_up_hiding", 0)?;
        let seconds = returned.elapsed().as_secs_f64();
        ensure!(node.stats()?.number("catch_up_clearings")? == 0, "the node has started empty");
        let mut read = |keys| {
            let workload = self.options.client.shape(Workload::read_back(keys));
            node.run(&mut generator, &workload, &Progress::new("read back"))
        };
        let (changed, untouched) = (read(0..changes)?, read(changes..2 * changes)?);
        changed.check().and(untouched.check())?;
        let per_million = seconds * 1e6 / f64::from(changes);
        section.judge(
            "5 s a million, 99% of untouched keys, and no stale value",
            per_million <= 5.0 && untouched.hit_ratio() >= 0.99,
        );
        section.figures = vec![
            Figure::new(seconds, " s"),
            Figure::new(untouched.hit_ratio() * 100.0, "% of untouched keys hit"),
        ];
        Ok(())
    }
}

fn await_stat(server: &mut Server, name: &str, value: u64) -> Result<()> {
    let reached = || Ok((server.stats()?.number(name)? == value).then_some(()));
    interrupt::wait_for(PATIENCE, reached)?.with_context(|| format!("{name} never became {value}"))
}
