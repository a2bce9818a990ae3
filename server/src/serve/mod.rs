//! Sets a server up from its flags, starts its cores, and stops them again.

mod accept;
#[cfg(test)]
mod allocations;
mod supervisor;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use windrow_engine::DeviceSpec;
use windrow_engine::nonblocking::Store;

use crate::admin::Admin;
use crate::cli::ServeOptions;
use crate::core;
use crate::instance::{Cluster, Cores, Instance, Listening};
use crate::net::{listen, unix_socket};
use crate::process::daemon::Daemon;
use crate::process::numa::Nodes;
use crate::process::pid_file::PidFile;
use crate::process::signals::Signals;
use crate::process::{cpus, file_limit, systemd, user};
use crate::storage::default_path;

pub fn run(options: &ServeOptions) -> Result<()> {
    options.check()?;
    let daemon = options.daemon.then(|| Daemon::fork(options.logfile.as_deref(), options.verbose));
    let daemon = daemon.transpose()?;
    let nodes = Nodes::of(&options.devices());
    let cpus = cpus::choose(options.cores.as_ref(), options.threads, &nodes)?;
    nodes.prefer_memory(&cpus);
    let user = user::find(options.user.as_deref())?;
    let net = options.net;
    net.probe()?;
    // Secrets are read before privileges are dropped, and before a mistake in them could leave a
    // new store behind.
    let (tls, users) = (options.tls()?, options.security.users()?);
    let cluster = options.cluster.as_deref().map(Cluster::load).transpose()?;
    let admin = options.security.admin.as_deref();
    let admin = admin
        .map(|address| Admin::bind(address, &options.security.token, options.security.tenants))
        .transpose()?;
    file_limit::raise(options.descriptors(cpus.len()));
    // The ports come first: if one is taken, no store is made, and early clients queue on them.
    let backlog = options.listen_backlog as i32;
    let tcp = options.tcp_port().map(|port| listen::tcp(&options.listen, port, backlog));
    let tcp = tcp.transpose()?.unwrap_or_default();
    let addresses: Vec<_> = tcp.iter().map(|bound| bound.address).collect();
    let mut listeners: Vec<_> =
        tcp.into_iter().map(|bound| (bound.socket, tls.is_some() && !bound.is_plaintext)).collect();
    let udp = options.udp_port().map(|port| bind_udp(&options.listen, port, addresses.first()));
    let (udp_sockets, udp_addresses): (Vec<_>, Vec<_>) =
        udp.transpose()?.into_iter().flatten().map(|bound| (bound.socket, bound.address)).unzip();

    let port = addresses.iter().chain(&udp_addresses).map(SocketAddr::port).next();
    let mut config = options.config(cpus.len())?;
    if config.devices.is_empty() {
        config.devices.push(DeviceSpec::path(default_store(options, port)?, None));
    }
    let (store, cores) = Store::open(&config)?;
    ensure!(
        options.max_item_size <= store.value_bytes_max(),
        "this store takes values of up to {} bytes; lower -I, or use a larger device",
        store.value_bytes_max()
    );
    if let Some(user) = user {
        user::become_user(&user)?;
    }
    let signals = Signals::catch().context("cannot catch signals")?;
    // These two files are made as the user, who must own them and later remove them.
    let unix = options.unix_socket.as_ref();
    let unix = unix.map(|path| unix_socket::listen(path, options.unix_mask, backlog));
    let (unix_listener, socket_file) = unix.transpose()?.unzip();
    listeners.extend(unix_listener.map(|socket| (socket, false)));
    let _pid_file = options.pidfile.as_deref().and_then(PidFile::write);

    let instance = Arc::new(Instance {
        access: options.security.access(users, &store, cpus.len())?,
        tls,
        cluster,
        drive_health: Default::default(),
        records_latency: admin.is_some(),
        store,
        limits: options.limits(),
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
    admin.map(|admin| admin.start(&instance, &cpus)).transpose()?;
    let ((watching, stop), watched) = (std::sync::mpsc::channel(), Arc::clone(&instance));
    let health = std::thread::Builder::new().name("health".to_owned());
    let health = health.spawn(move || watched.drive_health.run(&watched.store, &stop));
    let health = health.context("cannot start a thread")?;
    let mut threads = Vec::new();
    for (number, (engine, cpu)) in cores.into_iter().zip(cpus).enumerate() {
        let instance = Arc::clone(&instance);
        let thread = std::thread::Builder::new().name(format!("core-{number}"));
        let body = move || core::run(&instance, number, cpu, engine, net);
        threads.push(thread.spawn(body).context("cannot start a core's thread")?);
    }
    addresses.iter().for_each(|address| tracing::info!("listening on {address}"));
    udp_addresses.iter().for_each(|address| tracing::info!("taking UDP requests on {address}"));
    if let Some(path) = &options.unix_socket {
        tracing::info!("listening at {}", path.display());
    }

    supervisor::run(&instance, &listeners, &signals, daemon);
    systemd::stopping();
    drop((socket_file, listeners, watching));
    instance.cores.stop();
    supervisor::await_stop(&instance, || {
        health.is_finished() && threads.iter().all(JoinHandle::is_finished)
    });
    let outcomes: Vec<_> =
        threads.into_iter().map(|thread| thread.join().expect("a panic aborts")).collect();
    health.join().expect("a panic aborts");
    outcomes.into_iter().collect::<Result<()>>()?;
    tracing::info!("stopped cleanly");
    Ok(())
}

/// Some clients take one number for both ports, so `-U -1` uses the TCP port's number if that is
/// free.
fn bind_udp(hosts: &[String], port: u16, tcp: Option<&SocketAddr>) -> Result<Vec<listen::Bound>> {
    let alike = tcp.filter(|_| port == 0).and_then(|tcp| listen::udp(hosts, tcp.port()).ok());
    alike.map_or_else(|| listen::udp(hosts, port), Ok)
}

/// The store's path when no device is named. `port` is the first port that was bound; a server on a
/// Unix socket has none.
fn default_store(options: &ServeOptions, port: Option<u16>) -> Result<PathBuf> {
    let path = match (&options.memory_file, &options.unix_socket) {
        (Some(file), _) => default_path::beside(file),
        (None, Some(socket)) => default_path::for_socket(socket)?,
        (None, None) => default_path::for_port(port.expect("something is listened on"))?,
    };
    tracing::info!("no --device was given, so the store is {}", path.display());
    Ok(path)
}
