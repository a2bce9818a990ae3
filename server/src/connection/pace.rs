//! When a connection may go on, by its tenant's limits on rates.

use crate::access::Session;

#[derive(Default)]
pub struct Pace {
    /// No request is parsed before this.
    parse_at_us: u64,
    /// None is carried out, and nothing is received, before this.
    serve_at_us: u64,
}

impl Pace {
    /// A new connection starts behind those of its tenant that wait already.
    pub fn new(session: &Session, now_us: u64) -> Self {
        let mut pace = Self::default();
        pace.count_operations(session, 0, now_us);
        pace.count_bytes(session, 0, now_us);
        pace
    }

    pub fn count_operations(&mut self, session: &Session, count: u64, now_us: u64) {
        if let Some(tenant) = session.tenant() {
            self.parse_at_us = tenant.operations.book(count, now_us);
        }
    }

    pub fn count_bytes(&mut self, session: &Session, bytes: usize, now_us: u64) {
        if let Some(tenant) = session.tenant() {
            self.serve_at_us = tenant.bytes.book(bytes as u64, now_us);
        }
    }

    pub fn may_parse(&self, now_us: u64) -> bool {
        now_us >= self.parse_at_us
    }

    pub fn may_serve(&self, now_us: u64) -> bool {
        now_us >= self.serve_at_us
    }
}
