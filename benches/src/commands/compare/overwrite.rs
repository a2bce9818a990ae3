//! The tail of gets at a fixed rate, while overwrites keep reclaim going.

use anyhow::Result;

use super::bench::{Bench, Setup, dataset};
use super::flash::expect_reads;
use crate::comparison::{Plan, Section};
use crate::load::{Mix, Named, Until, Workload};
use crate::peers::extstore;

/// Under half of the device is live, so windrow copies all that it reclaims and evicts nothing.
const DEVICE_PERCENT_OF_DATA: u64 = 220;
const RECLAIMS: &str = "extstore_page_reclaims";

pub(super) fn run(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let plan = bench.rig.plan;
    let setup = bench.on_flash(dataset(Named::Overwrite, bench.options.data_size)?);
    let roomy_bytes = setup.dataset.stored_bytes() * DEVICE_PERCENT_OF_DATA / 100;
    let device_bytes = roomy_bytes.next_multiple_of(extstore::PAGE_BYTES).max(setup.device_bytes);
    let setup = Setup { device_bytes, ..setup };
    let flat_out =
        bench.adjust(Workload { rate: None, ..bench.workload(Named::Overwrite, &setup) });

    // Each log is written to its end first, so that from then on every write needs reclaim.
    let lap_sets = |bytes| bytes / setup.dataset.record_bytes();
    let windrow = bench.windrow_on_flash(&setup)?;
    let sets = Until::Sets(lap_sets(windrow.stat("log_bytes")?));
    windrow.prepare("ageing", &bench.adjust(Workload::uniform(setup.all_keys(), 1.0, sets)))?;
    let extstore = bench.extstore(&setup, &flat_out, section)?;
    extstore.awake(|server, generator| extstore::age(server, generator, lap_sets(device_bytes)))?;

    let [top] = Plan { turn: plan.turn, ..plan.brief() }
        .compare([extstore.side(&flat_out).labelled("at its top rate")])?;
    let rate = top.median.per_second / 2.0;
    let mixed = Workload { rate: Some(rate), ..flat_out };
    let read_only = Workload { mix: Mix::sets(0.0), ..mixed.clone() };
    section.work = format!(
        "An open loop of {rate:.0} requests a second, half of extstore's top rate, with 10% \
         overwrites of {}, and `--hot-cache 0`. Both logs have wrapped. Latency is of the gets.",
        setup.describe(&mixed)
    );
    let reclaims = || anyhow::Ok([windrow.stat(RECLAIMS)?, extstore.stat(RECLAIMS)?]);
    let before = reclaims()?;
    let [own, quiet, peer] = plan.compare([
        windrow.side(&mixed),
        windrow.side(&read_only).labelled("gets alone"),
        extstore.side(&mixed),
    ])?;
    let after = reclaims()?;
    let [segments, pages] = [0, 1].map(|side| after[side] - before[side]);
    section.notes.push(format!(
        "Meanwhile windrow reclaimed {segments} segments, and extstore {pages} pages."
    ));

    let (over_peer, over_quiet) =
        (own.p99_over(&peer, "extstore's p99"), own.p99_over(&quiet, "the read-only p99"));
    if segments > 0 {
        let met = over_peer.value <= 0.5 && over_quiet.value <= 1.5;
        section.judge("at most 0.5× extstore's, and 1.5× the read-only", met);
    } else {
        section.notes.push("With no reclaim there is no verdict; raise --seconds.".to_owned());
    }
    section.figures = vec![over_peer, over_quiet];
    expect_reads(bench, &setup, [&quiet, &peer], section);
    section.show([own, quiet, peer, top]);
    Ok(())
}
