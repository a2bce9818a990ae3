//! How fast one key can change, against memcached.

use std::time::Duration;

use anyhow::Result;

use super::Bench;
use super::clients::{Clients, append_byte, check_size, connect, lock_cycle, noise};
use super::small_changes::APPENDED_VALUE_BYTES;
use super::trial::Trial;
use crate::comparison::{Figure, Loaded, Sample, Section, Side};
use crate::peers::{Server, memcached};

const APPENDERS: u32 = 64;
/// Keeps the value well under the largest item.
const APPENDS_PER_TURN_MAX: u64 = 200_000;
/// memcached moves a growing value through its slab classes, and needs pages in each.
const MEMCACHED_MIB: u64 = 256;

pub(super) fn locks(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    section.work =
        "One client sends `add` and `delete` of one key. An operation is the pair.".to_owned();
    against_memcached(bench, section, |server, time| {
        Ok(Clients::one(time).repeat(server, lock_cycle)?.1)
    })
}

pub(super) fn counter(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    section.work = "One client sends `incr` of one key, and checks each sum.".to_owned();
    against_memcached(bench, section, |server, time| {
        connect(server.address())?.set("counter", "0")?;
        let (_, sample) = Clients::one(time).repeat(server, |control, step| {
            control.expect("incr counter 1", itoa::Buffer::new().format(step.done + 1))
        })?;
        Ok(sample)
    })
}

pub(super) fn appenders(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    section.work = format!(
        "Clients append one byte at a time to one value, which starts each turn with \
         {APPENDED_VALUE_BYTES} bytes."
    );
    let value = noise(APPENDED_VALUE_BYTES);
    let turn = |count: u32, server: &mut Server, duration| {
        let mut control = connect(server.address())?;
        control.set("list", &value)?;
        let clients =
            Clients { count, duration, steps_max: APPENDS_PER_TURN_MAX / u64::from(count) };
        let (appends, sample) =
            clients.repeat(server, |control, _| append_byte(control, "list"))?;
        check_size(&mut control, "list", value.len() as u64 + appends)?;
        Ok(sample)
    };
    let [windrow, memcached] = start_both(bench)?;
    let crowd = format!("{APPENDERS} clients");
    let [one, many, peer] = bench.rig.plan.compare([
        side(&windrow, |server, time| turn(1, server, time)).labelled("1 client"),
        side(&windrow, |server, time| turn(APPENDERS, server, time)).labelled(&crowd),
        side(&memcached, |server, time| turn(APPENDERS, server, time)).labelled(&crowd),
    ])?;
    let ratio = many.rate_over(&one, "one client");
    section.judge("1× one client", ratio.value >= 1.0);
    section.figures =
        vec![ratio, Figure::new(many.median.per_second, "/s"), many.rate_over(&peer, "memcached")];
    section.show([one, many, peer]);
    Ok(())
}

fn against_memcached(
    bench: Bench<'_>,
    section: &mut Section,
    turn: impl Fn(&mut Server, Duration) -> Result<Sample>,
) -> Result<()> {
    let [windrow, memcached] = start_both(bench)?;
    let [own, peer] = bench.rig.plan.compare([side(&windrow, &turn), side(&memcached, &turn)])?;
    let ratio = own.rate_over(&peer, "memcached");
    section.judge("0.7× memcached", ratio.value >= 0.7);
    section.figures = vec![ratio];
    section.show([own, peer]);
    Ok(())
}

fn start_both(bench: Bench<'_>) -> Result<[Loaded; 2]> {
    let mut memcached = memcached::start(
        &memcached::Setup {
            program: &bench.options.memcached,
            cores: &bench.rig.cores.server,
            memory_mib: MEMCACHED_MIB,
            items: 1,
        },
        &[],
    )?;
    let name = format!("memcached {}", memcached.stats()?.text("version").unwrap_or("?"));
    Ok([
        Loaded::bare("windrow".to_owned(), Trial::start(bench)?.server)?,
        Loaded::bare(name, memcached)?,
    ])
}

fn side<'a>(
    loaded: &'a Loaded,
    turn: impl Fn(&mut Server, Duration) -> Result<Sample> + 'a,
) -> Side<'a> {
    Side::new(&loaded.name, move |time| loaded.awake(|server, _| turn(server, time)))
}
