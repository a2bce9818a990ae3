//! Accepts connections, and hands each to a core.

use std::io::{self, Write};
use std::sync::Once;
use std::time::Duration;

use socket2::Socket;

use crate::catch_up::CatchUp;
use crate::instance::{Instance, NewConnection};
use crate::net::listen::Service;
use crate::protocol::text::SERVER_FULL;

/// How many connections are accepted from one listener before the other listeners and the signals
/// are checked.
const ACCEPTS_MAX: usize = 1024;
/// How long accepting pauses when descriptors have run out or every core's queue is full.
const BACKOFF: Duration = Duration::from_millis(10);

/// Gives the connections that are waiting to the least busy cores.
pub fn accept(listener: &Socket, service: Service, instance: &Instance) {
    for _ in 0..ACCEPTS_MAX {
        let Some(core) = instance.cores.least_busy() else {
            return std::thread::sleep(BACKOFF);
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
                return std::thread::sleep(BACKOFF);
            }
        };
        // Clients must not keep the peers out, and only its first request tells which this is.
        let spare = instance.catch_up.as_deref().map_or(0, CatchUp::spare_connections);
        let (open, most) = (instance.cores.connections(), instance.limits.connections);
        if stream.set_nonblocking(true).is_err() || open >= most + spare {
            reject(stream, instance);
            continue;
        }
        instance.cores.assign(
            core,
            NewConnection { socket: stream.into(), service, is_surplus: open >= most },
        );
    }
}

fn reject(mut stream: Socket, instance: &Instance) {
    instance.cores.count_rejection();
    let _ = stream.write_all(format!("{SERVER_FULL}\r\n").as_bytes());
}
