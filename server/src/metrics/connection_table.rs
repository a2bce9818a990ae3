//! A table of one core's open connections, which any core can read for `stats conns`.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use socket2::{SockAddr, SockRef};

/// What a connection was waiting for at the end of its last turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    /// It waits for a request.
    #[default]
    Idle,
    /// It waits for the rest of a request.
    Receiving,
    /// It waits for the store, or for its next turn.
    Working,
    /// It waits for the client to read its replies.
    Sending,
}

impl Activity {
    /// The nearest of memcached's states.
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "conn_waiting",
            Self::Receiving => "conn_nread",
            Self::Working => "conn_parse_cmd",
            Self::Sending => "conn_mwrite",
        }
    }
}

/// One end of a connection. It is shown as memcached shows it.
#[derive(Clone)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(Arc<str>),
    /// The client disconnected before its address could be read.
    Unknown,
}

impl Endpoint {
    fn of(address: std::io::Result<SockAddr>) -> Self {
        let Ok(address) = address else { return Self::Unknown };
        let unix = |path| Self::Unix(as_word(path).into());
        address
            .as_socket()
            .map(Self::Tcp)
            .or(address.as_pathname().map(unix))
            .unwrap_or(Self::Unknown)
    }
}

/// Formats a path as a statistic's value, which must not contain white space.
pub fn as_word(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_whitespace, "%20")
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(SocketAddr::V4(address)) => write!(f, "tcp:{address}"),
            Self::Tcp(SocketAddr::V6(address)) => write!(f, "tcp6:{address}"),
            Self::Unix(path) => write!(f, "unix:{path}"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

#[derive(Clone)]
pub struct ConnectionInfo {
    pub descriptor: RawFd,
    pub remote: Endpoint,
    pub local: Endpoint,
    pub state: Activity,
    /// When it was last served.
    pub active_at_us: u64,
}

impl ConnectionInfo {
    pub fn new(socket: &OwnedFd, now_us: u64) -> Self {
        let local = Endpoint::of(SockRef::from(socket).local_addr());
        // The client of a Unix socket has no name of its own.
        let remote = match local {
            Endpoint::Unix(_) => local.clone(),
            _ => Endpoint::of(SockRef::from(socket).peer_addr()),
        };
        Self {
            descriptor: socket.as_raw_fd(),
            remote,
            local,
            state: Activity::Idle,
            active_at_us: now_us,
        }
    }
}

/// The connections, indexed by socket id. Another core holds the lock only to copy the table.
#[derive(Default)]
#[repr(align(128))]
pub struct ConnectionTable(Mutex<Vec<Option<ConnectionInfo>>>);

impl ConnectionTable {
    pub fn add(&self, id: usize, peer: ConnectionInfo) {
        let mut peers = self.lock();
        if peers.len() <= id {
            peers.resize(id + 1, None);
        }
        peers[id] = Some(peer);
    }

    pub fn update(&self, id: usize, state: Activity, now_us: u64) {
        if let Some(Some(peer)) = self.lock().get_mut(id) {
            (peer.state, peer.active_at_us) = (state, now_us);
        }
    }

    pub fn remove(&self, id: usize) {
        self.lock().get_mut(id).map(Option::take);
    }

    /// The client's address, for the log.
    pub fn remote(&self, id: usize) -> String {
        let remote = self.lock().get(id).and_then(Option::as_ref).map(|one| one.remote.clone());
        remote.unwrap_or(Endpoint::Unknown).to_string()
    }

    /// A request over UDP has none.
    pub fn descriptor(&self, id: usize) -> Option<RawFd> {
        self.lock().get(id)?.as_ref().map(|one| one.descriptor)
    }

    pub fn list(&self) -> Vec<ConnectionInfo> {
        self.lock().iter().flatten().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Option<ConnectionInfo>>> {
        self.0.lock().expect("a panic aborts")
    }
}
