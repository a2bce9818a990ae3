//! The traffic of each scenario, and its target.

use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use super::Bench;
use super::trial::{self, Outcome, Trial};
use crate::comparison::Section;
use crate::load::{Crowd, Link, Round, Served};
use crate::peers::Admin;

const TENANT_BYTES_PER_SECOND: u64 = 10_000_000;
const SOUND: &str = "none dropped, within `-m` + 10%";

pub(super) fn crowd(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let crowd = Crowd::new(bench.clients(900), 100_000, Round::GetOrSet);
    section.work = format!(
        "{} clients each send one request at a time: a get or a set of 100 KB.",
        crowd.clients
    );
    let outcome = run_alone(bench, &crowd, section)?;
    let ratio = outcome.figure("× the mean at p99", |_, latency| latency.p99_us / latency.mean_us);
    let met = outcome.is_sound && ratio.value <= 8.0;
    section.judge("none dropped, within `-m` + 10%, p99 at most 8× the mean", met);
    section.figures.push(ratio);
    Ok(())
}

pub(super) fn uploaders(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let slow = Crowd {
        link: Link::Uploads(500_000),
        ..Crowd::new(bench.clients(100), 500_000, Round::Set)
    };
    section.work = format!(
        "One client gets 30 KB every 10 ms, while {} clients upload 500 KB at 500 KB/s each.",
        slow.clients
    );
    let fast = fast_client(&slow);
    let outcome =
        Trial::beside_memcached(bench, slow.clients, 1)?.run(section, |server, time| {
            let address = server.address();
            fast.store(address)?;
            std::thread::scope(|scope| {
                let uploads = scope.spawn(|| slow.run(address, time));
                let gets = fast.run(address, time)?;
                let uploads = uploads.join().expect("a crowd does not panic")?;
                Ok(Served { dropped: gets.dropped + uploads.dropped, ..gets })
            })
        })?;
    judge_fast_client(&outcome, section);
    Ok(())
}

pub(super) fn slow_readers(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let crowd = Crowd::new(bench.clients(100), 1_000_000, Round::Gets(1));
    section.work = format!("{} clients each get 1 MB, and read it at 250 KB/s.", crowd.clients);
    let outcome = run_alone(bench, &Crowd { link: Link::Downloads(250_000), ..crowd }, section)?;
    section.judge(SOUND, outcome.is_sound);
    Ok(())
}

pub(super) fn late_readers(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let crowd = Crowd::new(bench.clients(100), 200_000, Round::Gets(50));
    section.work = format!(
        "{} clients each ask for 50 values of 200 KB, and start to read after 0.5 s. An operation \
         is all 50.",
        crowd.clients
    );
    let link = Link::Late(Duration::from_millis(500));
    let outcome = run_alone(bench, &Crowd { link, ..crowd }, section)?;
    section.judge(SOUND, outcome.is_sound);
    Ok(())
}

pub(super) fn burst(
    bench: Bench<'_>,
    (clients, value_bytes): (u32, usize),
    memory_factor: u64,
    section: &mut Section,
) -> Result<()> {
    let crowd = Crowd::new(bench.clients(clients), value_bytes, Round::SetAndGet);
    section.work = format!(
        "{} connections each send a set of {} KB and a get, while the server is paused. An \
         operation is the pair.",
        crowd.clients,
        value_bytes / 1000
    );
    let trial = Trial::beside_memcached(bench, crowd.clients, memory_factor)?;
    let outcome = trial.run(section, |server, _| {
        let mut gathered = crowd.gather(server.address())?;
        server.signal(Signal::STOP)?;
        gathered.begin()?;
        server.signal(Signal::CONT)?;
        gathered.run(Duration::ZERO)
    })?;
    section.judge(SOUND, outcome.is_sound);
    Ok(())
}

pub(super) fn tenant_rate(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let Bench { options, rig } = bench;
    let (admin, memory_mib) =
        (Admin::new(&options.windrow, rig.folder(0)?)?, options.memory.into());
    let mut server = trial::start_windrow(bench, memory_mib, &admin.server_flags())?;
    let password = admin.create("filler", options.device_size * 5 / 8)?;
    let index_keys = admin.counter("windrow_index_capacity_items")?;
    trial::fill(bench, &mut server, (memory_mib, index_keys), Some(("filler", &password)))?;
    let login = Some(format!("limited {}", admin.create("limited", options.device_size / 16)?));
    let limit = TENANT_BYTES_PER_SECOND.to_string();
    admin.manage(&["resize", "limited", "--max-bytes-per-second", &limit])?;

    let crowd = Crowd { login, ..Crowd::new(bench.clients(80), 100_000, Round::Set) };
    section.work = format!(
        "A tenant that is limited to 10 MB/s sets 100 KB on {} connections.",
        crowd.clients
    );
    let outcome = Trial::alone(bench, memory_mib, server)?
        .run(section, |server, time| crowd.run(server.address(), time))?;
    let share = outcome.figure("% of the limit", |turn, _| {
        let per_second = turn.rounds as f64 * crowd.value_bytes as f64 / turn.seconds;
        100.0 * per_second / TENANT_BYTES_PER_SECOND as f64
    });
    let met = outcome.is_sound && share.value >= 90.0;
    section.judge("none dropped, within `-m` + 10%, 90% of the limit", met);
    section.figures.push(share);
    Ok(())
}

pub(super) fn stalled(bench: Bench<'_>, section: &mut Section) -> Result<()> {
    let stalling = Crowd::new(bench.clients(200), 1_000_000, Round::Set);
    section.work = format!(
        "One client gets 30 KB every 10 ms, and then another sets and gets 1 MB. {} others have \
         stalled: half in a set of 1 MB, and half with 1 GB of replies to read.",
        stalling.clients
    );
    let fast = fast_client(&stalling);
    let large =
        Crowd { first_key: fast.first_key + 1, ..Crowd::new(1, 1_000_000, Round::SetAndGet) };
    let trial = Trial::beside_memcached(bench, stalling.clients, 1)?;
    let outcome = trial.run(section, |server, time| {
        let address = server.address();
        stalling.store(address)?;
        fast.store(address)?;
        let _stalled = stalling.stall(address)?;
        let gets = fast.run(address, time)?;
        Ok(Served { dropped: gets.dropped + large.run(address, Duration::ZERO)?.dropped, ..gets })
    })?;
    judge_fast_client(&outcome, section);
    Ok(())
}

fn run_alone(bench: Bench<'_>, crowd: &Crowd, section: &mut Section) -> Result<Outcome> {
    Trial::beside_memcached(bench, crowd.clients, 1)?.run(section, |server, time| {
        crowd.store(server.address())?;
        crowd.run(server.address(), time)
    })
}

/// Its pauses keep a few long waits from vanishing among many quick gets.
fn fast_client(others: &Crowd) -> Crowd {
    Crowd {
        first_key: others.clients,
        link: Link::Pausing,
        ..Crowd::new(1, 30_000, Round::Gets(1))
    }
}

fn judge_fast_client(outcome: &Outcome, section: &mut Section) {
    let p99 = outcome.figure(" ms at p99", |_, latency| latency.p99_us / 1e3);
    let met = outcome.is_sound && p99.value < 10.0;
    section.judge("none dropped, within `-m` + 10%, p99 under 10 ms", met);
    section.figures.push(p99);
}
