//! The signals that stop the server or make it read its files again.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

pub struct Signals {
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

    /// A descriptor that becomes readable when the server should stop.
    pub fn stop_descriptor(&self) -> &impl AsFd {
        &self.stop
    }

    /// Whether SIGHUP has arrived since the last call.
    pub fn take_reload(&self) -> bool {
        self.hung_up.swap(false, Ordering::Relaxed)
    }
}
