//! A link's thread. It keeps the connection alive whatever the cores are doing, ends one that is
//! lost, and makes it again.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::controller::Controller;
use super::link::Link;
use super::snapshot::Snapshot;
use crate::base::error::Result;
use crate::device::nvme::LATE_WRITE_WINDOW;
use crate::device::nvme::loss::Loss;

/// How often the admin queue is served.
const PERIOD: Duration = Duration::from_millis(100);
/// How long a target is waited for, which is as long as Linux waits.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(600);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// Makes a new connection. A PCIe controller has none: it may have lost its cache in a reset.
pub(super) type Dial = Box<dyn Fn() -> Result<Controller> + Send>;

/// The device and its queues share this, and the thread ends with the last of them.
pub(super) struct Monitor {
    pub link: Arc<Link>,
    /// Each queue reports once for each connection.
    thread: Option<(Sender<Loss>, JoinHandle<()>)>,
}

impl Monitor {
    pub fn start(link: Link, dial: Option<Dial>) -> io::Result<Arc<Self>> {
        let (link, (reports, reported)) = (Arc::new(link), channel());
        let watch = Watch { link: Arc::clone(&link), reported, dial };
        let (started, has_started) = channel::<()>();
        let thread =
            std::thread::Builder::new().name("spdk-monitor".to_owned()).spawn(move || {
                // The caller may be pinned to a core that never yields.
                let cpus = sched_getaffinity(Some(rustix::process::getpid()));
                let _ = cpus.and_then(|cpus| sched_setaffinity(None, &cpus));
                drop(started);
                watch.run();
            })?;
        let _ = has_started.recv();
        Ok(Arc::new(Self { link, thread: Some((reports, thread)) }))
    }

    /// Has the connection ended. The caller holds its port, and uses that pair no more.
    pub fn report(&self, loss: Loss) {
        // The thread is gone only if the link has failed.
        let _ = self.thread.as_ref().map(|(reports, _)| reports.send(loss));
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some((reports, thread)) = self.thread.take() {
            drop(reports);
            let _ = thread.join();
        }
    }
}

struct Watch {
    link: Arc<Link>,
    reported: Receiver<Loss>,
    dial: Option<Dial>,
}

impl Watch {
    fn run(self) {
        loop {
            let loss = match self.reported.recv_timeout(PERIOD) {
                Ok(loss) => loss,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => match self.link.poll_admin() {
                    Ok(()) => continue,
                    Err(loss) => loss,
                },
            };
            if let Err(failure) = self.recover(loss) {
                return self.link.disconnect(Some(failure));
            }
        }
    }

    fn recover(&self, loss: Loss) -> std::result::Result<(), Loss> {
        let (link, name) = (&self.link, &self.link.name);
        let dial = self.dial.as_ref().filter(|_| loss.may_pass);
        // A process that has written nothing could not tell what it comes back to.
        let Some((dial, _)) = dial.zip(Snapshot::of(&link.label)) else { return Err(loss) };
        let mut pause = pause_after(&loss, link.namespace.reservable)?;
        link.disconnect(None);
        tracing::warn!("{name} is out of service: {}; connecting again", loss.what_happened);
        let since = Instant::now();
        loop {
            self.pause(std::mem::replace(&mut pause, RECONNECT_PAUSE))?;
            let label = Snapshot::of(&link.label).ok_or_else(|| loss.clone())?;
            let attempt = dial()
                .map_err(|error| Loss::passing(ErrorKind::ConnectionAborted, error.to_string()))
                .and_then(|controller| link.reconnect(controller, &label));
            match attempt {
                Ok(()) => break,
                Err(last) if !last.may_pass => return Err(last),
                Err(last) if since.elapsed() > RECONNECT_PATIENCE => {
                    let minutes = RECONNECT_PATIENCE.as_secs() / 60;
                    let message =
                        format!("it is not back after {minutes} minutes: {}", last.what_happened);
                    return Err(Loss::lasting(last.kind, message));
                }
                Err(last) => tracing::debug!("{name} is not back: {}", last.what_happened),
            }
        }
        tracing::info!("{name} is back after {:.1} s", since.elapsed().as_secs_f64());
        Ok(())
    }

    /// Passes over the reports of the connection that has ended, unless they rule out another.
    fn pause(&self, duration: Duration) -> std::result::Result<(), Loss> {
        loop {
            match self.reported.recv_timeout(duration) {
                Ok(loss) if loss.may_pass => {}
                Ok(loss) => return Err(loss),
                Err(RecvTimeoutError::Timeout) => return Ok(()),
                Err(RecvTimeoutError::Disconnected) => return Err(Loss::of_connection()),
            }
        }
    }
}

/// How long to wait before connecting again, so that no command of the lost connection can land
/// after a newer one. Taking the reservation over ends those commands, where there is one.
fn pause_after(loss: &Loss, is_reservable: bool) -> std::result::Result<Duration, Loss> {
    match (is_reservable, loss.kind) {
        (true, _) => Ok(Duration::ZERO),
        // The command may be stuck in the target's own storage, for any length of time.
        (false, ErrorKind::TimedOut) => Err(Loss { may_pass: false, ..loss.clone() }),
        (false, _) => Ok(LATE_WRITE_WINDOW),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_reservations_old_commands_are_outwaited_or_the_drive_fails() {
        let (reset, stuck) = (Loss::of_connection(), Loss::of_patience(Duration::from_secs(30)));
        let seconds = |loss, is_reservable| {
            pause_after(loss, is_reservable).ok().map(|pause| pause.as_secs())
        };
        assert_eq!([seconds(&reset, true), seconds(&stuck, true)], [Some(0); 2]);
        assert_eq!([seconds(&reset, false), seconds(&stuck, false)], [Some(20), None]);
    }
}
