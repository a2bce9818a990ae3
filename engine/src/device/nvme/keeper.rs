//! Holds the reservation of a namespace that is reached through the kernel.
//!
//! A target that restarts may forget its reservations, and the kernel reconnects without a word. So
//! a thread looks every second, and takes the reservation again if nobody has it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::loss::Loss;
use super::passthrough::Passthrough;
use super::reservation::{Reservation, Takeover};

const PERIOD: Duration = Duration::from_secs(1);
/// How long closing waits for a target. A reservation that stays is taken over at the next start.
const RELEASE_WAIT: Duration = Duration::from_secs(5);

/// Dropping it releases the reservation.
pub(crate) struct Keeper {
    failure: Arc<OnceLock<Loss>>,
    stop: Sender<()>,
    /// Nothing is sent. It closes when the thread ends.
    ended: Mutex<Receiver<()>>,
}

impl Keeper {
    /// Reserves the namespace. Where that cannot be done on this host or target, it logs why and
    /// returns none.
    pub fn start(name: &str, device: &File, reservation: Reservation) -> io::Result<Option<Self>> {
        let commands = Passthrough::new(device)?;
        let mut watch = Watch { name: name.to_owned(), commands, reservation };
        let obstacle = match watch.take() {
            Ok(true) => return watch.spawn().map(Some),
            Ok(false) => "its target has no reservations",
            Err(loss) if loss.kind == ErrorKind::PermissionDenied => {
                "the kernel allows that only with CAP_SYS_ADMIN"
            }
            Err(loss) => return Err(loss.error()),
        };
        log_unreserved(name, obstacle);
        Ok(None)
    }

    /// Fails once the reservation has been lost for good.
    pub fn check(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |loss| Err(loss.error()))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.ended.get_mut().recv_timeout(RELEASE_WAIT);
    }
}

pub(crate) fn log_unreserved(name: &str, obstacle: &str) {
    tracing::info!(
        "{name} is not reserved, as {obstacle}; only its heartbeat keeps other hosts out"
    );
}

struct Watch {
    name: String,
    commands: Passthrough,
    reservation: Reservation,
}

impl Watch {
    /// False if the target has no reservations.
    fn take(&mut self) -> Result<bool, Loss> {
        if !self.commands.is_reservable()? {
            return Ok(false);
        }
        self.reservation.take(&mut self.commands, Takeover::AnyWindrow).map(|()| true)
    }

    fn spawn(self) -> io::Result<Keeper> {
        let ((stop, stopped), (running, ended)) = (channel(), channel());
        let keeper = Keeper { failure: Arc::default(), stop, ended: Mutex::new(ended) };
        let failure = Arc::clone(&keeper.failure);
        std::thread::Builder::new().name("reservation".to_owned()).spawn(move || {
            if let Err(loss) = self.run(&stopped) {
                let _ = failure.set(loss);
            }
            drop(running);
        })?;
        Ok(keeper)
    }

    fn run(mut self, stopped: &Receiver<()>) -> Result<(), Loss> {
        while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
            match self.renew() {
                // The kernel is reconnecting, and reads and writes have their own deadline.
                Err(loss) if loss.may_pass => {
                    let (name, cause) = (&self.name, loss.what_happened);
                    tracing::debug!("cannot check the reservation of {name}: {cause}");
                }
                outcome => outcome?,
            }
        }
        self.reservation.release(&mut self.commands)
    }

    fn renew(&mut self) -> Result<(), Loss> {
        if !self.reservation.is_held(&mut self.commands)? {
            self.reservation.take(&mut self.commands, Takeover::Own)?;
            tracing::warn!("{} had lost its reservation, and is reserved again", self.name);
        }
        Ok(())
    }
}
