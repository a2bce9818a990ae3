//! Handing new connections to the cores.

use std::io::{self, Write};
use std::sync::Once;
use std::sync::atomic::Ordering;
use std::time::Duration;

use socket2::Socket;

use crate::instance::Instance;

/// How many connections one listener hands over before the others, and signals, are looked at.
const ACCEPTS_MAX: usize = 1024;
/// How long accepting rests when descriptors or a core's queue have run out.
const REST: Duration = Duration::from_millis(10);

/// Gives the connections that are waiting to the least busy cores.
pub fn accept(listener: &Socket, is_secure: bool, instance: &Instance) {
    for _ in 0..ACCEPTS_MAX {
        let cores = instance.cores.iter().filter(|core| !core.arrivals.is_full());
        let Some(core) = cores.min_by_key(|core| core.connections.load(Ordering::Relaxed)) else {
            return std::thread::sleep(REST);
        };
        let stream = match listener.accept() {
            Ok((stream, peer)) => {
                match peer.as_socket() {
                    Some(peer) => tracing::trace!("connection from {peer}"),
                    None => tracing::trace!("connection on the Unix socket"),
                }
                stream
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
            Err(cause) => {
                static WARNING: Once = Once::new();
                if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                    WARNING.call_once(|| {
                        tracing::warn!(
                            "out of file descriptors, so new connections wait; raise `ulimit -n`"
                        );
                    });
                }
                tracing::debug!("cannot accept a connection: {cause}");
                return std::thread::sleep(REST);
            }
        };
        if stream.set_nonblocking(true).is_err()
            || instance.connections() >= instance.limits.connections
        {
            reject(stream, instance);
            continue;
        }
        instance.total_connections.fetch_add(1, Ordering::Relaxed);
        core.connections.fetch_add(1, Ordering::Relaxed);
        core.arrivals.push((stream.into(), is_secure)).expect("only this thread fills the queue");
        core.doorbell.ring();
    }
}

fn reject(mut stream: Socket, instance: &Instance) {
    instance.rejected_connections.fetch_add(1, Ordering::Relaxed);
    let _ = stream.write_all(b"ERROR Too many open connections\r\n");
}
