//! Starts the cores, and then on the main thread accepts connections and waits for a signal.

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use windrow_engine::{DeviceSpec, Status, Store};

use crate::cli::ServeOptions;
use crate::instance::{CoreHandle, Instance, Limits};
use crate::{core, cpus, default_store, listen, user};

/// The program's code and libraries, and its main thread. SPDK brings OpenSSL with it.
const BASE_BYTES: u64 = if cfg!(feature = "spdk") { 7 << 20 } else { 4 << 20 };
/// A core's stack and its network ring.
const BASE_BYTES_PER_CORE: u64 = 384 << 10;

pub fn run(options: &ServeOptions) -> Result<()> {
    let cpus = cpus::choose(options.cores.as_ref(), options.threads)?;
    let user = user::find(options.user.as_deref())?;
    let net = options.net.decide()?;
    allow_descriptors(options.conn_limit + 16 * cpus.len() + 64);
    // The ports come first: if one is taken, no store is made, and early clients queue on them.
    let listeners = listen::bind(&options.listen, options.port)?;
    let addresses = listeners.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;

    let mut config = options.storage.config();
    config.cores = cpus.len();
    config.durability = options.durability;
    config.evict = !options.disable_evictions;
    config.accept_damage = options.accept_damage;
    config.start_empty = options.start_empty;
    config.discard_after = options.discard_after;
    config.default_file_bytes = default_store::size_bytes(options.memory_limit);
    config.memory_bytes =
        options.memory_limit.saturating_sub(BASE_BYTES + BASE_BYTES_PER_CORE * cpus.len() as u64);
    if config.devices.is_empty() {
        let path = default_store::path(addresses[0].port())?;
        tracing::info!("no --device was given, so the store is {}", path.display());
        config.devices.push(DeviceSpec::path(path, None));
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
    let signals = catch_signals().context("cannot catch signals")?;

    let instance = Arc::new(Instance {
        store,
        limits: Limits {
            memory_bytes: options.memory_limit,
            connections: options.conn_limit,
            item_bytes: options.max_item_size,
            evict: config.evict,
            cas: true,
            may_flush: true,
            may_shut_down: false,
            may_dump: true,
            protocol: None,
            requests_per_turn: 256,
        },
        net_backend: net.name(),
        cores: cores.iter().map(|core| CoreHandle::new(core.doorbell())).collect(),
        started: Instant::now(),
        total_connections: AtomicU64::new(0),
        rejected_connections: AtomicU64::new(0),
        stopping: AtomicBool::new(false),
    });
    let mut threads = Vec::new();
    for (number, (engine, cpu)) in cores.into_iter().zip(cpus).enumerate() {
        let instance = Arc::clone(&instance);
        let thread = std::thread::Builder::new().name(format!("core-{number}"));
        let body = move || core::run(&instance, number, cpu, engine, net);
        threads.push(thread.spawn(body).context("cannot start a core's thread")?);
    }
    addresses.iter().for_each(|address| tracing::info!("listening on {address}"));

    watch(&instance, &listeners, &signals);
    drop(listeners);
    instance.stop();
    let outcomes: Vec<_> =
        threads.into_iter().map(|thread| thread.join().expect("a panic aborts")).collect();
    outcomes.into_iter().collect::<Result<()>>()?;
    tracing::info!("stopped cleanly");
    Ok(())
}

/// Accepts connections and reports on recovery, until a signal comes or a core gives up.
fn watch(instance: &Instance, listeners: &[TcpListener], signals: &UnixStream) {
    let mut sources: Vec<_> =
        listeners.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    sources.push(PollFd::new(signals, PollFlags::IN));
    let mut reported = Some(Instant::now());
    while !instance.is_stopping() {
        let timeout = Timespec {
            tv_sec: 0,
            tv_nsec: if reported.is_some() { 5_000_000 } else { 500_000_000 },
        };
        if poll(&mut sources, Some(&timeout)).is_ok() {
            let readable =
                listeners.iter().zip(&sources).filter(|(_, source)| !source.revents().is_empty());
            readable.for_each(|(listener, _)| listen::accept(listener, instance));
            if !sources[listeners.len()].revents().is_empty() {
                return tracing::info!("stopping");
            }
        }
        match (instance.store.status(), reported) {
            (Status::Failed, _) => return,
            (Status::Recovering { percent }, Some(at))
                if at.elapsed() >= Duration::from_millis(500) =>
            {
                tracing::info!("recovering: {percent}%; requests wait until it is done");
                reported = Some(Instant::now());
            }
            (Status::Ready, Some(_)) => {
                report_ready(instance);
                reported = None;
            }
            _ => {}
        }
    }
}

fn report_ready(instance: &Instance) {
    let stats = instance.store.stats();
    tracing::info!(
        items = stats.items,
        room_for_items = stats.index_capacity,
        device_mib = stats.device_bytes >> 20,
        cores = instance.cores.len(),
        storage = %stats.backend,
        net = %instance.net_backend,
        "ready after {:.2} s",
        instance.started.elapsed().as_secs_f64()
    );
}

/// A socket that becomes readable when the server should stop.
fn catch_signals() -> std::io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    for signal in [SIGTERM, SIGINT] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}

fn allow_descriptors(count: usize) {
    let (wanted, Rlimit { current, maximum }) = (count as u64, getrlimit(Resource::Nofile));
    if current.is_none_or(|current| current >= wanted) {
        return;
    }
    let raised = Rlimit { current: Some(wanted), maximum: maximum.map(|most| most.max(wanted)) };
    if setrlimit(Resource::Nofile, raised).is_err() {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        tracing::warn!(
            "too few files may be open for -c connections; raise `ulimit -n` to {wanted}"
        );
    }
}
