//! Sets a server up from its flags, starts its cores, and stops or upgrades it again.

mod accept;
#[cfg(test)]
mod allocations;
mod catching_up;
mod listeners;
mod prepare;
mod reloader;
mod store;
mod supervisor;
mod threads;
mod upgrade;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use listeners::Listeners;
use prepare::Prepared;
use supervisor::{End, Launch, Signals, Supervisor};
use threads::Threads;
use upgrade::{Origin, Parcel};
use windrow_engine::nonblocking::{Now, UnstartedWorker};

use crate::cli::ServeOptions;
use crate::core::{Handed, Start};
use crate::instance::{Cores, Instance, MemoryLimit, NewConnection, Reloads};
use crate::process::daemon::Daemon;
use crate::process::log_file::{self, LogFile};
use crate::process::pid_file::PidFile;
use crate::process::pinning::Pinning;
use crate::process::program::Program;
use crate::process::signals::{self, Request, Stop};
use crate::process::user::RunAs;
use crate::process::{logging, systemd};

const SIGNALS: &str = "cannot catch signals";

pub fn run(options: &ServeOptions) -> Result<()> {
    if options.upgrade_check {
        return upgrade::check::answer(options);
    }
    let (origin, sockets, handover, connections, paused_at_us) = match upgrade::inherited()? {
        Some(Parcel { origin, sockets, store, connections, paused_at_us }) => {
            origin.program.name_process().context("cannot name the process")?;
            (Some(origin), sockets, Some(store), connections, Some(paused_at_us))
        }
        None => Default::default(),
    };
    options.check()?;
    let mut user = RunAs::find(options.user.as_deref())?;
    let launch = launch(options, &user, paused_at_us)?;
    // Opening the store may take long, and these signals must not end the server meanwhile.
    let (reload, upgrade) =
        (Request::reload().context(SIGNALS)?, Request::upgrade().context(SIGNALS)?);
    let Prepared { nodes, cpus, tls, users, tokens, cluster, catch_up, mut listeners } =
        Prepared::new(options, &user, sockets)?;

    let pinning = Pinning::choose(&cpus);
    if !pinning.cpus.is_empty() {
        nodes.prefer_memory(&pinning.cpus);
    }
    let origin = match origin {
        Some(origin) => origin,
        None => Origin {
            program: Program::current(),
            default_store: store::default_store(options, listeners.port())?,
        },
    };
    let (store, workers) = store::open(options, (&origin, handover), cpus.cores, &mut user)?;
    user.switch()?;
    let signals = Signals { stop: Stop::catch().context(SIGNALS)?, reload, upgrade };
    signals::set_blocked(false);
    logging::write_in_background().context("cannot start a thread")?;
    // These two files are made as the user, who must own them and later remove them.
    let socket_file = listeners.listen_on_path(options)?;
    let pid_file = options.pidfile.as_deref().and_then(PidFile::write);

    let (reloads, reload_requests) = Reloads::new();
    let traffic = Arc::new(options.traffic(cpus.cores));
    store.listen_to_evictions(traffic.clone());
    let instance = Arc::new(Instance {
        access: options.security.access(users, tokens, &store, cpus.cores)?,
        tls,
        catch_up: catching_up::prepare(
            (catch_up, cluster.as_ref()),
            &store,
            &workers,
            paused_at_us,
        ),
        cluster,
        reloads,
        drive_health: Default::default(),
        traffic,
        history: listeners.admin.is_some().then(Default::default),
        store,
        limits: options.limits(cpus.cores),
        memory_limit: MemoryLimit::new(options.memory_limit, options.engine_bytes(cpus.cores)?),
        listening: listeners.listening.clone(),
        udp_sockets: listeners.udp_sockets()?,
        net_backend: options.net.name(),
        cores: Cores::new(workers.iter().map(|worker| worker.doorbell())),
        started: Instant::now(),
        baseline: Default::default(),
    });
    let admin = listeners.admin.as_ref().map(|admin| admin.start(&instance, &pinning.cpus));
    let admin = admin.transpose()?;
    reloader::start(&instance, reload_requests).context("cannot start a thread")?;
    let links = catching_up::start(&instance, listeners.services(), &pinning.cpus)?;
    let starts = assign(options, (workers, &pinning), connections, &listeners);
    let threads = Threads::start(&instance, starts)?;
    listeners.log();

    let supervisor =
        Supervisor { instance: &instance, options, origin: &origin, listeners: &listeners };
    let end = supervisor.run(&signals, launch);
    // New connections wait from here on.
    let paused_at_us = Now::read().monotonic_us();
    if matches!(end, End::Upgrade(_)) {
        upgrade::drain(&instance, admin);
        instance.cores.hand_over();
    }
    let (End::Upgrade(candidate), true) = (end, instance.cores.is_handing_over()) else {
        systemd::stopping();
        drop((socket_file, listeners));
        instance.cores.stop();
        threads.join(&instance)?;
        drop(links);
        tracing::info!("stopped cleanly");
        return Ok(());
    };

    let connections = threads.join(&instance)?;
    drop(links);
    let (store, sockets) = (instance.store.hand_over()?, listeners.copy_sockets()?);
    drop(instance);
    signals::set_blocked(true);
    if signals.stop.has_arrived() {
        tracing::info!("stopped cleanly");
        return Ok(());
    }
    signals.upgrade.pass_on();
    let failure =
        upgrade::exec(&candidate, Parcel { origin, sockets, store, connections, paused_at_us });
    drop((socket_file, pid_file));
    failure.map(drop)
}

/// Goes into the background if `-d` asks for that. An upgraded server is there already.
fn launch(options: &ServeOptions, user: &RunAs, paused_at_us: Option<u64>) -> Result<Launch> {
    let logfile = options.logfile.as_deref().filter(|_| options.daemon);
    Ok(match paused_at_us {
        Some(paused_at_us) => {
            logfile.map(log_file::resume);
            Launch::Upgrade { paused_at_us }
        }
        None if options.daemon => {
            let log = user.with_access(|| logfile.map(LogFile::open).transpose())?;
            Launch::Daemon(Daemon::fork(log, options.verbose > 0)?)
        }
        None => Launch::Foreground,
    })
}

/// Gives each core its worker and its CPU, and deals out the connections from before an upgrade.
fn assign(
    options: &ServeOptions,
    (workers, pinning): (Vec<UnstartedWorker>, &Pinning),
    connections: Vec<Handed>,
    listeners: &Listeners,
) -> Vec<Start> {
    let start = |(number, engine)| {
        let cpu = pinning.cpus.get(number).copied();
        Start { number, cpu, engine, net: options.net, inherited: Vec::new() }
    };
    let mut starts: Vec<_> = workers.into_iter().enumerate().map(start).collect();
    for ((socket, state), core) in connections.into_iter().zip((0..starts.len()).cycle()) {
        if let Some(service) = listeners.plain_service_of(&socket) {
            starts[core]
                .inherited
                .push((NewConnection { socket, service, is_surplus: false }, state));
        }
    }
    starts
}
