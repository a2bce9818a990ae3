//! Debian's memcached, as the oracle for replies.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Child;
use std::time::Duration;

use super::installed;

/// Killed when dropped.
pub struct Memcached(Child, SocketAddr);

impl Memcached {
    /// None if the test is skipped for want of it.
    pub fn start() -> Option<Self> {
        let mut command = installed("memcached")?;
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        command.args([
            "-u",
            "nobody",
            "-l",
            "127.0.0.1",
            "-m",
            "1024",
            "-p",
            &address.port().to_string(),
        ]);
        // These threads hold items for a moment, which changes how a number is rewritten.
        let memcached = Self(
            command.args(["-o", "no_lru_maintainer,no_lru_crawler"]).spawn().unwrap(),
            address,
        );
        let listens = |_| {
            TcpStream::connect(address)
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
                .is_ok()
        };
        assert!((0..1000).any(listens), "memcached did not start");
        Some(memcached)
    }

    pub fn address(&self) -> SocketAddr {
        self.1
    }
}

impl Drop for Memcached {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
