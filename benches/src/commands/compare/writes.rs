//! Sets: filling an empty server, and waiting for the disk.

use anyhow::Result;

use super::bench::{Bench, Setup, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Figure, Plan, Sample, Section, Side};
use crate::load::{Dataset, Named, Protocol, Workload};
use crate::peers::Server;

/// Each turn of `load` writes all the items, however long that takes.
const LOAD_ROUNDS_MAX: u32 = 3;
/// More than twice what extstore's headers take.
const LOAD_MEMORY_BYTES_PER_ITEM: u64 = 256;
/// All writes go through one thread, whatever the count.
const LOAD_EXT_THREADS: u32 = 1;

pub(super) fn load(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let items = bench.options.load_items;
    let (_, key_bytes, value_bytes) = Named::Flash1k.sizes();
    let roomy_mib = ((u64::from(items) * LOAD_MEMORY_BYTES_PER_ITEM) >> 20).next_multiple_of(128);
    let setup = bench.on_flash(Dataset::new(items, key_bytes, value_bytes)?);
    let setup = Setup { memory_mib: bench.memory_mib(roomy_mib.max(setup.memory_mib)), ..setup };
    let fill = bench.fill(&setup);
    section.work = format!(
        "Storing {}, in a new server each round. The time runs to the last reply.",
        setup.describe(&fill)
    );

    let store = |server: &mut Server| {
        let sample = Sample::take(server, &mut bench.generator(&setup), &fill)?;
        let kept = server.stats()?.number("curr_items")?;
        Ok(Sample { miss_share: Some(1.0 - kept as f64 / f64::from(items)), ..sample })
    };
    let plan = Plan { rounds: bench.rig.plan.rounds.min(LOAD_ROUNDS_MAX), ..bench.rig.plan };
    let [own, peer] = plan.compare([
        Side::new("windrow", |_| store(&mut bench.start_windrow(Slot::First, &setup, &[])?.1)),
        Side::new("extstore", |_| store(&mut bench.start_extstore(&setup, LOAD_EXT_THREADS)?.0)),
    ])?;
    let rate = own.rate_over(&peer, "extstore");
    let evicted = own.rounds.iter().filter_map(|sample| sample.miss_share).fold(0.0, f64::max);
    section.judge("2× extstore, none evicted", rate.value >= 2.0 && evicted == 0.0);
    section.figures = vec![rate, Figure::new(evicted * 100.0, "% evicted")];
    section.show([own, peer]);
    Ok(())
}

pub(super) fn durable(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let (options, rig) = (bench.options, bench.rig);
    let setup = bench.in_ram(dataset(Named::Durable, options.data_size / 4)?);
    let sets = bench.adjust(bench.workload(Named::Durable, &setup));
    section.work = format!("Sets that wait for the disk, of {}.", setup.describe(&sets));
    let windrow = bench.windrow(Slot::First, &setup, &["--durability", "always"])?;
    let (redis, valkey) =
        (bench.redis("Redis", &options.redis, &setup, true)?, bench.valkey(&setup, true)?);
    let mut sides = vec![windrow.side(&sets).labelled("`--durability always`")];
    let sets = Workload { protocol: Protocol::Resp, ..sets };
    let peers = std::iter::once(&redis).chain(&valkey);
    sides.extend(peers.clone().map(|peer| peer.side(&sets).labelled("`appendfsync always`")));
    let series = rig.plan.interleave(sides)?;
    section.figures = series[1..]
        .iter()
        .zip(peers)
        .map(|(one, peer)| series[0].rate_over(one, &peer.name))
        .collect();
    section.judge("1.5× Redis", section.figures[0].value >= 1.5);
    section.show(series);
    Ok(())
}
