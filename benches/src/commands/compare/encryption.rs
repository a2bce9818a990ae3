//! An encrypted store against one in the clear.

use anyhow::Result;

use super::bench::{Bench, dataset};
use crate::commands::rig::Slot;
use crate::comparison::{Loaded, Section};
use crate::load::{Named, Until, Workload};
use crate::peers::windrow::NO_HOT_CACHE;

pub(super) fn run(bench: &Bench<'_>, section: &mut Section) -> Result<()> {
    let (rig, setup) =
        (bench.rig, bench.on_flash(dataset(Named::Flash1k, bench.options.data_size)?));
    let gets = bench.adjust(bench.workload(Named::Flash1k, &setup));
    let sets =
        bench.adjust(Workload::uniform(setup.all_keys(), 1.0, Until::Elapsed(rig.plan.turn)));
    let sets = sets.pipelined(gets.connections, gets.depth);
    section.work =
        format!("Uniform gets of {}, and `--hot-cache 0`. Then sets.", setup.describe(&gets));

    let key = rig.folder(0)?.join("key");
    std::fs::write(&key, "5".repeat(64))?;
    let key_flag = format!("--key-file={}", key.display());
    let (_, server) =
        bench.start_windrow(Slot::Second, &setup, &[NO_HOT_CACHE, &[&key_flag]].concat())?;
    let encrypted =
        Loaded::new("windrow, encrypted".to_owned(), server, bench.generator(&setup), None)?;
    encrypted.prepare("loading", &bench.fill(&setup))?;
    let servers = [encrypted, bench.windrow_on_flash(&setup)?];
    for (workload, label) in [(gets, "gets"), (sets, "sets")] {
        let [own, clear] =
            rig.plan.compare(servers.each_ref().map(|one| one.side(&workload).labelled(label)))?;
        section.figures.push(own.rate_over(&clear, &format!("the {label} in the clear")));
        section.show([own, clear]);
    }
    section.judge("0.9× for gets", section.figures[0].value >= 0.9);
    Ok(())
}
