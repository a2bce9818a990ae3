//! The settings that are fixed at the start, and that commands obey or report.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::protocol::Protocol;

/// The limits that the command line sets.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    pub item_bytes: u64,
    pub evict: bool,
    /// Without it (`-C`), every CAS is reported as 0 and none matches.
    pub cas: bool,
    /// Whether `flush_all` is allowed, which `-F` turns off.
    pub may_flush: bool,
    /// Whether `shutdown` is allowed, which `-A` turns on.
    pub may_shut_down: bool,
    /// Whether keys may be listed, which `-X` turns off.
    pub may_dump: bool,
    /// Whether `watch` is allowed, which `-W` and `-X` turn off.
    pub may_watch: bool,
    /// The protocol that clients must speak (`-B`), or none if it is detected.
    pub protocol: Option<Protocol>,
    /// How many requests a connection has carried out before the others have their turn (`-R`).
    pub requests_per_turn: usize,
    /// A connection that asks nothing for this long is closed (`-o idle_timeout`).
    pub idle_timeout: Option<Duration>,
}

/// Where clients reach the server.
#[derive(Clone, Debug)]
pub struct Listening {
    pub tcp: Vec<SocketAddr>,
    pub udp: Vec<SocketAddr>,
    pub unix: Option<PathBuf>,
    pub unix_mask: u32,
    pub backlog: usize,
}
