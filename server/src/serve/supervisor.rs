//! The main thread of a running server: it accepts connections, handles signals, reports the
//! progress of recovery, and takes the index's huge pages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use windrow_engine::nonblocking::Status;

use super::accept::accept;
use super::listeners::Listeners;
use super::upgrade::{self, Candidate, Origin, Preparation};
use crate::cli::ServeOptions;
use crate::instance::Instance;
use crate::process::daemon::Daemon;
use crate::process::signals::{Request, Stop};
use crate::process::stall_detector::StallDetector;
use crate::process::systemd::{self, Watchdog};

/// How often the loop runs during recovery or an upgrade, and otherwise.
const SHORT_PERIOD: Duration = Duration::from_millis(5);
const PERIOD: Duration = Duration::from_millis(100);
const REPORT_PERIOD: Duration = Duration::from_millis(500);

pub struct Signals {
    pub stop: Stop,
    pub reload: Request,
    pub upgrade: Request,
}

/// How the program came to run.
pub enum Launch {
    Foreground,
    Daemon(Daemon),
    Upgrade { paused_at_us: u64 },
}

pub enum End {
    Stop,
    /// An upgrade has been prepared.
    Upgrade(Candidate),
}

pub struct Supervisor<'a> {
    pub instance: &'a Arc<Instance>,
    pub options: &'a ServeOptions,
    pub origin: &'a Origin,
    pub listeners: &'a Listeners,
}

impl Supervisor<'_> {
    /// Runs until a signal stops or upgrades the server, a core fails or no drive is left.
    pub fn run(&self, signals: &Signals, launch: Launch) -> End {
        let Self { instance, options, origin, listeners } = *self;
        let streams = &listeners.streams;
        let mut sources: Vec<_> =
            streams.iter().map(|(socket, _)| PollFd::new(socket, PollFlags::IN)).collect();
        sources.push(PollFd::new(&signals.stop, PollFlags::IN));
        let mut watchdog = Watchdog::if_asked_for();
        let period = watchdog.as_ref().map_or(PERIOD, |watchdog| watchdog.period.min(PERIOD));
        let mut stall_detector = StallDetector::new(instance.cores.count());
        let (mut launch, mut preparation) = (Some(launch), None::<Preparation>);
        let (mut owes_reload, mut reported, mut prefaulted) =
            (false, Instant::now(), Instant::now());
        while !instance.cores.is_stopping() {
            let is_changing = launch.is_some() || preparation.is_some();
            let timeout = Timespec::try_from(if is_changing { SHORT_PERIOD } else { period });
            if poll(&mut sources, Some(&timeout.expect("it is short"))).is_ok() {
                let readable =
                    streams.iter().zip(&sources).filter(|(_, source)| !source.revents().is_empty());
                readable.for_each(|((socket, service), _)| accept(socket, *service, instance));
                if !sources[streams.len()].revents().is_empty() {
                    tracing::info!("stopping");
                    break;
                }
            }
            if signals.reload.take() || owes_reload {
                owes_reload = !instance.reloads.everything();
            }
            let prepared = preparation.take_if(|one| one.has_ended());
            if let Some(candidate) = prepared.and_then(Preparation::finish) {
                return End::Upgrade(candidate);
            } else if !is_changing && signals.upgrade.take() {
                preparation = Preparation::start(instance, options, origin, listeners);
            }
            if prefaulted.elapsed() >= PERIOD / 2 {
                instance.store.prefault_index();
                prefaulted = Instant::now();
            }
            stall_detector.check(instance.cores.turns());
            if watchdog.as_mut().is_some_and(|watchdog| watchdog.poll(instance.cores.turns())) {
                instance.cores.wake();
            }
            match instance.store.status() {
                Status::Failed => break,
                Status::Recovering { percent } if reported.elapsed() >= REPORT_PERIOD => {
                    tracing::info!("recovering: {percent}%; requests wait until it is done");
                    systemd::starting(&format!("recovering: {percent}%"));
                    reported = Instant::now();
                }
                Status::Recovering { .. } => {}
                Status::Ready => launch.take().into_iter().for_each(|launch| self.finish(launch)),
            }
        }
        End::Stop
    }

    fn finish(&self, launch: Launch) {
        report_ready(self.instance);
        match launch {
            Launch::Foreground => {}
            Launch::Daemon(daemon) => daemon.detach(),
            Launch::Upgrade { paused_at_us } => {
                if self.options.daemon {
                    let _ = rustix::process::chdir("/");
                }
                upgrade::report_end(paused_at_us, self.instance.store.has_inherited_index());
            }
        }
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
