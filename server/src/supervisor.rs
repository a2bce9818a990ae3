//! The main thread of a running server: it accepts connections, heeds signals, and reports how far
//! the start has come.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use socket2::Socket;
use windrow_engine::Status;

use crate::accept::accept;
use crate::daemon::Daemon;
use crate::instance::Instance;
use crate::standstill::Standstill;
use crate::systemd::{self, Watchdog};

/// How often the store is looked at while it recovers, and afterwards.
const RECOVERING_PERIOD: Duration = Duration::from_millis(5);
const PERIOD: Duration = Duration::from_millis(500);

pub struct Signals {
    /// It becomes readable when the server should stop.
    stop: UnixStream,
    hung_up: Arc<AtomicBool>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let ((stop, writer), hung_up) = (UnixStream::pair()?, Arc::default());
        for signal in [SIGTERM, SIGINT, SIGUSR1] {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        signal_hook::flag::register(SIGHUP, Arc::clone(&hung_up))?;
        Ok(Self { stop, hung_up })
    }
}

/// Returns when a signal comes, a core gives up or no drive is left. Each listener has whether it speaks TLS.
pub fn run(
    instance: &Instance,
    listeners: &[(Socket, bool)],
    signals: &Signals,
    mut daemon: Option<Daemon>,
) {
    let mut sources: Vec<_> =
        listeners.iter().map(|(socket, _)| PollFd::new(socket, PollFlags::IN)).collect();
    sources.push(PollFd::new(&signals.stop, PollFlags::IN));
    let mut watchdog = Watchdog::if_asked_for();
    let period = watchdog.as_ref().map_or(PERIOD, |watchdog| watchdog.period.min(PERIOD));
    let mut standstill = Standstill::new(instance);
    let mut reported = Some(Instant::now());
    while !instance.is_stopping() {
        let timeout = if reported.is_some() { RECOVERING_PERIOD } else { period };
        let timeout = Timespec::try_from(timeout).expect("it is short");
        if poll(&mut sources, Some(&timeout)).is_ok() {
            let readable =
                listeners.iter().zip(&sources).filter(|(_, source)| !source.revents().is_empty());
            readable.for_each(|((socket, is_secure), _)| accept(socket, *is_secure, instance));
            if !sources[listeners.len()].revents().is_empty() {
                return tracing::info!("stopping");
            }
        }
        if signals.hung_up.swap(false, Ordering::Relaxed) {
            reload(instance);
        }
        standstill.check(instance);
        if let Some(watchdog) = &mut watchdog {
            watchdog.poll(instance);
        }
        match (instance.store.status(), reported) {
            (Status::Failed, _) => return,
            (Status::Recovering { percent }, Some(at)) if at.elapsed() >= PERIOD => {
                tracing::info!("recovering: {percent}%; requests wait until it is done");
                systemd::recovering(percent);
                reported = Some(Instant::now());
            }
            (Status::Ready, Some(_)) => {
                report_ready(instance);
                reported = None;
                if let Some(daemon) = daemon.take() {
                    daemon.detach();
                }
            }
            _ => {}
        }
    }
}

/// Waits until the threads of a server that is stopping have ended.
pub fn await_stop(instance: &Instance, have_ended: impl Fn() -> bool) {
    let mut standstill = Standstill::new(instance);
    while !have_ended() {
        standstill.check(instance);
        std::thread::sleep(RECOVERING_PERIOD);
    }
}

fn reload(instance: &Instance) {
    if let Some(tls) = &instance.tls {
        tls.refresh();
    }
    if let Some(cluster) = &instance.cluster {
        cluster.reload();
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
    systemd::ready();
}
