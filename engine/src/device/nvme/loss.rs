//! Why a namespace can be used no longer, and whether that may pass.

use std::io::{self, ErrorKind};

#[derive(Clone, Debug)]
pub(crate) struct Loss {
    pub kind: ErrorKind,
    pub what_happened: String,
    /// Another connection may do better.
    pub may_pass: bool,
}

impl Loss {
    pub fn passing(kind: ErrorKind, what_happened: impl Into<String>) -> Self {
        Self { kind, what_happened: what_happened.into(), may_pass: true }
    }

    pub fn lasting(kind: ErrorKind, what_happened: impl Into<String>) -> Self {
        Self { may_pass: false, ..Self::passing(kind, what_happened) }
    }

    pub fn of_reservation() -> Self {
        Self::lasting(ErrorKind::ResourceBusy, "another host has reserved it")
    }

    pub fn error(&self) -> io::Error {
        io::Error::new(self.kind, self.what_happened.as_str())
    }
}
