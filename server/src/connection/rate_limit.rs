//! When a connection may go on, by its tenant's limits on rates.

use crate::access::Session;

#[derive(Default)]
pub struct RateLimit {
    /// No request is parsed before this.
    parse_at_us: u64,
    /// None is carried out before this.
    serve_at_us: u64,
    /// Nor before this, which is for the work of a listing or a join.
    work_at_us: u64,
    /// The rates that those times follow from.
    rates: [u64; 2],
}

impl RateLimit {
    /// A new connection starts behind those of its tenant that wait already.
    pub fn new(session: &Session, now_us: u64) -> Self {
        let mut rate_limit = Self { rates: rates(session), ..Self::default() };
        rate_limit.count_operations(session, 0, now_us);
        rate_limit.count_bytes(session, 0, now_us);
        rate_limit
    }

    /// Stops waiting for a limit that has been changed.
    pub fn follow(&mut self, session: &Session, now_us: u64) {
        if self.rates != rates(session) {
            *self = Self::new(session, now_us);
        }
    }

    /// One step of a request that takes many counts as an operation.
    pub fn count_work(&mut self, session: &Session, now_us: u64) {
        self.count_operations(session, 1, now_us);
        self.work_at_us = self.parse_at_us;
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
        now_us >= self.serve_at_us.max(self.work_at_us)
    }

    /// How long it is held back.
    pub fn wait_us(&self, now_us: u64) -> u64 {
        self.parse_at_us.max(self.serve_at_us).saturating_sub(now_us)
    }
}

fn rates(session: &Session) -> [u64; 2] {
    session.tenant().map_or([0; 2], |tenant| [tenant.operations.rate(), tenant.bytes.rate()])
}
