//! The main thread of a running server: it accepts connections, handles signals, reports the
//! progress of recovery, and takes the index's huge pages.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use windrow_engine::nonblocking::Status;

use super::accept::accept;
use crate::instance::Instance;
use crate::net::listen::Service;
use crate::process::daemon::Daemon;
use crate::process::signals::{Hangup, Stop};
use crate::process::stall_detector::StallDetector;
use crate::process::systemd::{self, Watchdog};

/// How often the store's status is checked during recovery, and afterwards.
const RECOVERING_PERIOD: Duration = Duration::from_millis(5);
const PERIOD: Duration = Duration::from_millis(100);
const REPORT_PERIOD: Duration = Duration::from_millis(500);

/// Runs until a signal stops the server, a core fails or no drive is left.
pub fn run(
    instance: &Instance,
    listeners: &[(Socket, Service)],
    stop: &Stop,
    hangup: &Hangup,
    mut daemon: Option<Daemon>,
) {
    let mut sources: Vec<_> =
        listeners.iter().map(|(socket, _)| PollFd::new(socket, PollFlags::IN)).collect();
    sources.push(PollFd::new(stop, PollFlags::IN));
    let mut watchdog = Watchdog::if_asked_for();
    let period = watchdog.as_ref().map_or(PERIOD, |watchdog| watchdog.period.min(PERIOD));
    let mut stall_detector = StallDetector::new(instance.cores.count());
    let mut reported = Some(Instant::now());
    let (mut owes_reload, mut prefaulted) = (false, Instant::now());
    while !instance.cores.is_stopping() {
        let timeout = if reported.is_some() { RECOVERING_PERIOD } else { period };
        let timeout = Timespec::try_from(timeout).expect("it is short");
        if poll(&mut sources, Some(&timeout)).is_ok() {
            let readable =
                listeners.iter().zip(&sources).filter(|(_, source)| !source.revents().is_empty());
            readable.for_each(|((socket, service), _)| accept(socket, *service, instance));
            if !sources[listeners.len()].revents().is_empty() {
                return tracing::info!("stopping");
            }
        }
        if hangup.take() || owes_reload {
            owes_reload = !instance.reloads.everything();
        }
        if prefaulted.elapsed() >= PERIOD / 2 {
            instance.store.prefault_index();
            prefaulted = Instant::now();
        }
        stall_detector.check(instance.cores.turns());
        if watchdog.as_mut().is_some_and(|watchdog| watchdog.poll(instance.cores.turns())) {
            instance.cores.wake();
        }
        match (instance.store.status(), reported) {
            (Status::Failed, _) => return,
            (Status::Recovering { percent }, Some(at)) if at.elapsed() >= REPORT_PERIOD => {
                tracing::info!("recovering: {percent}%; requests wait until it is done");
                systemd::starting(&format!("recovering: {percent}%"));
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
    let mut stall_detector = StallDetector::new(instance.cores.count());
    while !have_ended() {
        stall_detector.check(instance.cores.turns());
        std::thread::sleep(RECOVERING_PERIOD);
    }
}

fn report_ready(instance: &Instance) {
    let stats = instance.store.stats();
    tracing::info!(
        items = stats.items,
        room_for_items = stats.index_capacity,
        device_mib = stats.device_bytes >> 20,
        cores = instance.cores.count(),
        storage = %stats.backend,
        net = %instance.net_backend,
        "ready after {:.2} s",
        instance.started.elapsed().as_secs_f64()
    );
    systemd::ready();
}
