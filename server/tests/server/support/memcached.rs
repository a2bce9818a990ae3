//! The memcached on the search path, as the oracle for replies.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Child;
use std::time::Duration;

use super::{Client, installed};

/// Killed when dropped.
pub struct Memcached(Child, SocketAddr);

impl Memcached {
    /// None if the test is skipped for want of it.
    pub fn start() -> Option<Self> {
        // Other threads hold items for a moment, which changes how a number is rewritten.
        Self::with("-t 1 -o no_lru_maintainer,no_lru_crawler")
    }

    /// With its usual threads, and these flags, which are apart by spaces.
    pub fn with(flags: &str) -> Option<Self> {
        let mut command = installed("memcached")?;
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let flags = format!("-u nobody -l 127.0.0.1 -m 1024 -p {} {flags}", address.port());
        let memcached = Self(command.args(flags.split_whitespace()).spawn().unwrap(), address);
        let listens = |_| {
            TcpStream::connect(address)
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
                .is_ok()
        };
        assert!((0..1000).any(listens), "memcached did not start");
        Some(memcached)
    }

    /// Whether it is the release that windrow follows. An older one can judge only some replies.
    pub fn is_current(&self) -> bool {
        self.client().ask("version") == "VERSION 1.6.45"
    }

    pub fn address(&self) -> SocketAddr {
        self.1
    }

    pub fn client(&self) -> Client {
        Client::connect(self.1)
    }
}

impl Drop for Memcached {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
