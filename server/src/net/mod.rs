//! Listeners, and the interface through which a core uses its sockets.

pub mod buffers;
mod epoll;
pub mod listen;
pub mod readiness;
mod receive_ring;
mod tls;
pub mod tls_config;
mod tls_session;
mod udp;
mod udp_frame;
pub mod unix_socket;
mod uring;

use std::cell::Cell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use epoll::Epoll;
pub use readiness::Readiness;
use rustix::net::{RecvFlags, SendFlags};
pub use tls::WithTls;
pub use udp::WithUdp;
pub use uring::Uring;

use crate::access::Digest;

/// The most that one [`Event::Received`] brings.
pub const RECEIVE_BYTES: usize = 16 << 10;
/// A connection may receive this much however short memory is.
pub const SMALL_BYTES: usize = 512;

/// How much the next [`Event::Received`] should bring, from [`SMALL_BYTES`] to [`RECEIVE_BYTES`].
/// The core may change it after any event.
pub type ReceiveLimit = Rc<Cell<usize>>;

/// What `--net` chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum NetKind {
    Epoll,
    Uring,
}

impl NetKind {
    pub fn probe(self) -> Result<()> {
        match self {
            Self::Epoll => Ok(()),
            Self::Uring => Uring::probe()
                .context("cannot use io_uring for sockets (allow it, or use `--net epoll`)"),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Uring => "uring",
            Self::Epoll => "epoll",
        }
    }
}

/// The answer to a [`Net::receive`] or a [`Net::send`].
pub enum Event<'a> {
    /// A TLS handshake is over. It comes before any input.
    Secured {
        certificate: Option<Digest>,
    },
    Received(&'a [u8]),
    /// Part of a TLS record has come. The rest is left for [`Net::receive_now`].
    Incomplete,
    /// The client will send no more, but may still read.
    Ended,
    /// The whole buffer has been sent, and is handed back for reuse.
    Sent(Vec<u8>),
    Broken,
}

/// A socket that the network has given up, with the part of a send that has not gone.
pub struct Detached {
    pub id: usize,
    pub socket: OwnedFd,
    pub unsent: Vec<u8>,
}

/// One core's sockets, each known by a small id. A socket has at most one receive and one send
/// outstanding, which gives backpressure.
pub trait Net {
    fn add(&mut self, socket: OwnedFd) -> io::Result<usize>;

    /// Makes whatever newly arrives at `socket` end a wait in [`Net::poll`]. The caller reads it,
    /// and keeps it open.
    fn wake_on(&mut self, socket: BorrowedFd<'_>) -> io::Result<()>;

    /// Asks for one more piece of input.
    fn receive(&mut self, id: usize);

    /// Appends up to `bytes_max` of the input that has come. No receive may be outstanding. If
    /// nothing is appended, the next [`Net::receive`] tells why.
    fn receive_now(&mut self, id: usize, into: &mut Vec<u8>, bytes_max: usize);

    /// The least that the socket must hold for [`Net::receive_now`] to append `bytes`.
    fn socket_bytes_for(&self, _id: usize, bytes: usize) -> usize {
        bytes
    }

    /// The connection's own socket. A UDP request has none.
    fn socket(&self, id: usize) -> Option<BorrowedFd<'_>>;

    fn send(&mut self, id: usize, bytes: Vec<u8>);

    /// Closes a socket. No event follows, and the id may be reused. `final_bytes`, such as TLS's
    /// close alert, are sent only if that would not block.
    fn close(&mut self, id: usize, final_bytes: &[u8]);

    /// Gives up every stream, and leaves it open. What is received until then is reported. Streams
    /// with TLS must have been closed.
    fn detach(&mut self, report: impl FnMut(usize, Event<'_>)) -> Vec<Detached>;

    /// Starts what was asked for, and reports what has happened. If nothing has, it waits up to
    /// `timeout` for that or for the core's doorbell.
    fn poll(&mut self, timeout: Duration, report: impl FnMut(usize, Event<'_>));
}

fn append_input(socket: &OwnedFd, into: &mut Vec<u8>, bytes_max: usize) {
    let start = into.len();
    into.resize(start + bytes_max, 0);
    let received = rustix::net::recv(socket, &mut into[start..], RecvFlags::DONTWAIT);
    into.truncate(start + received.map_or(0, |(count, _)| count));
}

fn unsent_of(sending: Option<(Vec<u8>, usize)>) -> Vec<u8> {
    sending.map(|(mut bytes, sent)| bytes.split_off(sent)).unwrap_or_default()
}

fn send_final_bytes(socket: &OwnedFd, words: &[u8]) {
    if !words.is_empty() {
        let _ = rustix::net::send(socket, words, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}
