//! The states of a connection, and the transitions between them.
//!
//! They are separate because they change independently: a client that has closed its end may
//! still have many requests to be answered.
//!
//! ```text
//! Transport   Plain, or Handshaking ──► Tls
//! Reception   Idle ◄──► Pending, and from either ──► Ended
//! Phase       Serving ──► Closing, and from either ──► Broken
//! ```

/// Whether the connection is encrypted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    #[default]
    Plain,
    Handshaking,
    Tls,
}

impl Transport {
    pub fn new(uses_tls: bool) -> Self {
        if uses_tls { Self::Handshaking } else { Self::Plain }
    }

    pub fn complete_handshake(&mut self) {
        debug_assert_eq!(*self, Self::Handshaking);
        *self = Self::Tls;
    }
}

/// Whether the network has been asked for input. At most one receive is outstanding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reception {
    #[default]
    Idle,
    Pending,
    /// No more input will be asked for: the client has closed its end, or the server is stopping.
    Ended,
}

impl Reception {
    pub fn start(&mut self) {
        debug_assert_eq!(*self, Self::Idle);
        *self = Self::Pending;
    }

    /// A receive that was outstanding when the server began to stop must not allow another.
    pub fn complete(&mut self) {
        if *self != Self::Ended {
            *self = Self::Idle;
        }
    }

    pub fn end(&mut self) {
        *self = Self::Ended;
    }
}

/// Whether requests are still carried out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Serving,
    /// No more requests are carried out. The connection closes once its replies have been sent.
    Closing,
    /// The connection closes on its next turn, and its unsent replies are dropped.
    Broken,
}

impl Phase {
    pub fn close_after_replies(&mut self) {
        debug_assert_ne!(*self, Self::Broken);
        *self = Self::Closing;
    }

    pub fn abort(&mut self) {
        *self = Self::Broken;
    }
}
