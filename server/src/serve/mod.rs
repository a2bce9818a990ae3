//! Sets a server up from its flags, starts its cores, and stops them again.

mod accept;
#[cfg(test)]
mod allocations;
mod catching_up;
mod reloader;
mod store;
mod supervisor;

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::admin::Admin;
use crate::cli::ServeOptions;
use crate::core;
use crate::instance::{Cluster, Cores, Instance, Listening, Reloads};
use crate::net::listen::{Endpoint, Service};
use crate::net::{listen, unix_socket};
use crate::process::daemon::Daemon;
use crate::process::log_file::LogFile;
use crate::process::numa::Nodes;
use crate::process::pid_file::PidFile;
use crate::process::pinning::Pinning;
use crate::process::signals::{Hangup, Stop};
use crate::process::user::RunAs;
use crate::process::{file_limit, logging, systemd};

pub fn run(options: &ServeOptions) -> Result<()> {
    options.check()?;
    let endpoints = options.endpoints()?;
    let mut user = RunAs::find(options.user.as_deref())?;
    let daemon = options.daemon.then(|| {
        let log = user.with_access(|| options.logfile.as_deref().map(LogFile::open).transpose())?;
        Daemon::fork(log, options.verbose > 0)
    });
    let daemon = daemon.transpose()?;
    // Opening the store may take long, and a rotation of logs meanwhile must not end the server.
    let hangup = Hangup::catch().context("cannot catch signals")?;
    let nodes = Nodes::of(&options.devices());
    let cpus = options.cpus(&nodes)?;
    let net = options.net;
    net.probe()?;
    // Secrets are read before privileges are dropped, and before a mistake in them could leave a
    // new store behind.
    let tls = user.with_access(|| options.tls())?;
    let users = user.with_access(|| options.security.users())?;
    let admin_token = user.with_access(|| options.security.admin_token())?;
    let cluster = user.with_access(|| options.cluster.as_deref().map(Cluster::load).transpose())?;
    let catch_up = user.with_access(|| options.catch_up())?;
    let admin = options.security.admin.as_deref().map(Admin::bind).transpose()?;
    file_limit::raise(options.descriptors(cpus.cores));
    // The ports come first: if one is taken, no store is made, and early clients queue on them.
    let backlog = options.listen_backlog as i32;
    let tcp = options.tcp_port().map(|port| listen::tcp(&endpoints, port, backlog));
    let tcp = tcp.transpose()?.unwrap_or_default();
    let addresses: Vec<_> = tcp.iter().map(|bound| bound.address).collect();
    let mut listeners: Vec<_> =
        tcp.into_iter().map(|bound| (bound.socket, bound.service)).collect();
    let udp = options.udp_port().map(|port| bind_udp(&endpoints, port, addresses.first()));
    let (udp_sockets, udp_addresses): (Vec<_>, Vec<_>) =
        udp.transpose()?.into_iter().flatten().map(|bound| (bound.socket, bound.address)).unzip();

    let pinning = Pinning::choose(&cpus);
    if !pinning.cpus.is_empty() {
        nodes.prefer_memory(&pinning.cpus);
    }
    let port = addresses.iter().chain(&udp_addresses).map(SocketAddr::port).next();
    let (store, cores) = store::open(options, port, cpus.cores, &mut user)?;
    user.switch()?;
    let stop_signals = Stop::catch().context("cannot catch signals")?;
    logging::write_in_background().context("cannot start a thread")?;
    // These two files are made as the user, who must own them and later remove them.
    let unix = options.unix_socket.as_ref();
    let unix = unix.map(|path| unix_socket::listen(path, options.unix_mask, backlog));
    let (unix_listener, socket_file) = unix.transpose()?.unzip();
    let service = Service { tls: None, protocol: options.protocol() };
    listeners.extend(unix_listener.map(|socket| (socket, service)));
    let _pid_file = options.pidfile.as_deref().and_then(PidFile::write);

    let (reloads, reload_requests) = Reloads::new();
    let instance = Arc::new(Instance {
        access: options.security.access(users, admin_token, &store, cpus.cores)?,
        tls,
        catch_up: catching_up::prepare((catch_up, cluster.as_ref()), &store, &cores, None),
        cluster,
        reloads,
        drive_health: Default::default(),
        records_latency: admin.is_some(),
        store,
        limits: options.limits(cpus.cores),
        listening: Listening {
            tcp: addresses.clone(),
            udp: udp_addresses.clone(),
            unix: options.unix_socket.clone(),
            unix_mask: options.unix_mask,
            backlog: options.listen_backlog,
        },
        udp_sockets: udp_sockets.into_iter().map(Into::into).collect(),
        net_backend: net.name(),
        cores: Cores::new(cores.iter().map(|core| core.doorbell())),
        started: Instant::now(),
        baseline: Default::default(),
    });
    admin.map(|admin| admin.start(&instance, &pinning.cpus)).transpose()?;
    reloader::start(&instance, reload_requests).context("cannot start a thread")?;
    let services = listeners.iter().map(|&(_, service)| service);
    let links = catching_up::start(&instance, services, &pinning.cpus)?;
    let ((watching, stop), watched) = (std::sync::mpsc::channel(), Arc::clone(&instance));
    let health = std::thread::Builder::new().name("health".to_owned());
    let health = health.spawn(move || watched.drive_health.run(&watched.store, &stop));
    let health = health.context("cannot start a thread")?;
    let mut threads = Vec::new();
    for (number, engine) in cores.into_iter().enumerate() {
        let (instance, cpu) = (Arc::clone(&instance), pinning.cpus.get(number).copied());
        let thread = std::thread::Builder::new().name(format!("core-{number}"));
        let body = move || core::run(&instance, number, cpu, engine, net);
        threads.push(thread.spawn(body).context("cannot start a core's thread")?);
    }
    addresses.iter().for_each(|address| tracing::info!("listening on {address}"));
    udp_addresses.iter().for_each(|address| tracing::info!("taking UDP requests on {address}"));
    if let Some(path) = &options.unix_socket {
        tracing::info!("listening at {}", path.display());
    }

    supervisor::run(&instance, &listeners, &stop_signals, &hangup, daemon);
    systemd::stopping();
    drop((socket_file, listeners, watching));
    instance.cores.stop();
    supervisor::await_stop(&instance, || {
        health.is_finished() && threads.iter().all(JoinHandle::is_finished)
    });
    let outcomes: Vec<_> =
        threads.into_iter().map(|thread| thread.join().expect("a panic aborts")).collect();
    drop(links);
    health.join().expect("a panic aborts");
    outcomes.into_iter().collect::<Result<()>>()?;
    tracing::info!("stopped cleanly");
    Ok(())
}

/// Some clients take one number for both ports, so `-U -1` uses the TCP port's number if that is
/// free.
fn bind_udp(
    endpoints: &[Endpoint],
    port: u16,
    tcp: Option<&SocketAddr>,
) -> Result<Vec<listen::Bound>> {
    let alike = tcp.filter(|_| port == 0).and_then(|tcp| listen::udp(endpoints, tcp.port()).ok());
    alike.map_or_else(|| listen::udp(endpoints, port), Ok)
}
