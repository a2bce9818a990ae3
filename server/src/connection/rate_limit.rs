//! Delays a connection according to its tenant's rate limits.

use crate::access::Session;

#[derive(Default)]
pub struct RateLimit {
    /// No request is parsed before this, because of the limit on operations.
    parse_at_us: u64,
    /// No request is carried out before this, because of the limit on bytes.
    serve_at_us: u64,
    /// A listing or a large append does no more work before this, because of the limit on
    /// operations.
    work_at_us: u64,
    /// Input that has been counted and not yet read. It is negative if a little more was read.
    credit_bytes: isize,
    /// The rates from which those times were calculated.
    rates: [u64; 2],
}

impl RateLimit {
    /// A new connection queues behind its tenant's waiting connections, so reconnecting gains
    /// nothing.
    pub fn new(session: &Session, now_us: u64) -> Self {
        let mut rate_limit = Self { rates: rates(session), ..Self::default() };
        rate_limit.count_operations(session, 0, now_us);
        rate_limit.count_bytes(session, 0, now_us);
        rate_limit
    }

    /// Starts afresh if the tenant's limits have changed, so that an old delay no longer applies.
    pub fn refresh(&mut self, session: &Session, now_us: u64) {
        if self.rates != rates(session) {
            *self = Self::new(session, now_us);
        }
    }

    /// Counts one turn of a long request, such as a listing, as an operation.
    pub fn count_work(&mut self, session: &Session, now_us: u64) {
        self.count_operations(session, 1, now_us);
        self.work_at_us = self.parse_at_us;
    }

    pub fn count_operations(&mut self, session: &Session, count: u64, now_us: u64) {
        if let Some(tenant) = session.tenant() {
            self.parse_at_us = tenant.operations.reserve(count, now_us);
        }
    }

    pub fn count_bytes(&mut self, session: &Session, bytes: usize, now_us: u64) {
        if let Some(tenant) = session.tenant() {
            self.serve_at_us = tenant.bytes.reserve(bytes as u64, now_us);
        }
    }

    /// Counts input before it is read, so that it waits in the kernel and not in a buffer.
    pub fn pay_for_input(&mut self, session: &Session, bytes: usize, now_us: u64) {
        if let Ok(due_bytes @ 1..) = usize::try_from(bytes as isize - self.credit_bytes) {
            self.count_bytes(session, due_bytes, now_us);
            self.credit_bytes = bytes as isize;
        }
    }

    pub fn has_paid_for_input(&self) -> bool {
        self.credit_bytes > 0
    }

    /// Notes that input has been read.
    pub fn spend(&mut self, bytes: usize) {
        self.credit_bytes -= bytes as isize;
    }

    pub fn may_parse(&self, now_us: u64) -> bool {
        now_us >= self.parse_at_us
    }

    pub fn may_serve(&self, now_us: u64) -> bool {
        now_us >= self.serve_at_us.max(self.work_at_us)
    }

    /// How much longer the connection must wait.
    pub fn wait_us(&self, now_us: u64) -> u64 {
        self.parse_at_us.max(self.serve_at_us).saturating_sub(now_us)
    }
}

fn rates(session: &Session) -> [u64; 2] {
    session.tenant().map_or([0; 2], |tenant| [tenant.operations.rate(), tenant.bytes.rate()])
}
