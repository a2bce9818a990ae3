//! One core's memory for connections: who holds how much, and spare buffers.

/// A connection may always hold this much. More is a loan, which may have to wait.
pub const ALLOWANCE_BYTES: usize = 48 << 10;
/// Larger buffers go back to the allocator.
const SPARE_BUFFER_BYTES_MAX: usize = 32 << 10;

pub struct Buffers {
    limit_bytes: usize,
    /// What connections hold, as each last reported.
    held_bytes: usize,
    /// How many of them are over their allowance.
    loans: usize,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Buffers {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, held_bytes: 0, loans: 0, spare: Vec::new(), spare_bytes: 0 }
    }

    /// Gives an unallocated vector a spare buffer, if there is one.
    pub fn supply(&mut self, buffer: &mut Vec<u8>) {
        if buffer.capacity() == 0 {
            *buffer = self.spare.pop().unwrap_or_default();
            self.spare_bytes -= buffer.capacity();
        }
    }

    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        let bytes = buffer.capacity();
        let room = self.spare_bytes + bytes <= self.limit_bytes / 4 && !self.is_tight();
        if room && (1..=SPARE_BUFFER_BYTES_MAX).contains(&bytes) {
            buffer.clear();
            self.spare_bytes += bytes;
            self.spare.push(buffer);
        }
    }

    /// Notes that a connection holds `now` bytes in place of `before`.
    pub fn report(&mut self, before: usize, now: usize) {
        self.held_bytes = self.held_bytes + now - before;
        self.loans =
            self.loans + usize::from(now > ALLOWANCE_BYTES) - usize::from(before > ALLOWANCE_BYTES);
    }

    /// Whether connections should keep as little in flight as they can.
    pub fn is_tight(&self) -> bool {
        self.held_bytes > self.limit_bytes / 2
    }

    /// Whether stalled connections must be closed.
    pub fn is_exhausted(&self) -> bool {
        self.held_bytes > self.limit_bytes / 4 * 3
    }

    /// Whether a connection that holds `held` bytes may take `more`. One that has a loan may go
    /// on, and there may always be one loan, so every loan can be repaid.
    pub fn grants(&self, held: usize, more: usize) -> bool {
        more <= ALLOWANCE_BYTES / 3
            || held > ALLOWANCE_BYTES
            || self.loans == 0
            || !self.is_exhausted()
    }

    /// Whether there is room for `bytes` that would only be nice to have.
    pub fn can_spare(&self, bytes: usize) -> bool {
        self.held_bytes + bytes <= self.limit_bytes / 2
    }
}
