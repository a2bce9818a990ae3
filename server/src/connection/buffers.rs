//! One core's memory for connections: who holds how much, and spare buffers.

/// A request or a reply of this size never waits for memory.
const SMALL_BYTES_MAX: usize = 16 << 10;
/// A connection that holds no more than this has finished with anything larger.
const ALLOWANCE_BYTES: usize = 3 * SMALL_BYTES_MAX;
/// Larger buffers go back to the allocator.
const SPARE_BUFFER_BYTES_MAX: usize = 32 << 10;

pub struct Buffers {
    limit_bytes: usize,
    /// What connections hold, as each last reported.
    held_bytes: usize,
    /// The one connection that may go on growing while memory is exhausted. It finishes or stalls,
    /// and either frees what it holds, so those that wait cannot all wait for each other.
    favoured: Option<u64>,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Buffers {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, held_bytes: 0, favoured: None, spare: Vec::new(), spare_bytes: 0 }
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
    pub fn report(&mut self, token: u64, before: usize, now: usize) {
        self.held_bytes = self.held_bytes + now - before;
        self.favoured.take_if(|favoured| *favoured == token && now <= ALLOWANCE_BYTES);
    }

    /// Whether connections should keep as little in flight as they can.
    pub fn is_tight(&self) -> bool {
        self.held_bytes > self.limit_bytes / 2
    }

    /// Whether stalled connections must be closed.
    pub fn is_exhausted(&self) -> bool {
        self.held_bytes > self.limit_bytes / 4 * 3
    }

    /// Whether a connection may take the memory for a request or a reply of `bytes`.
    pub fn grants(&mut self, token: u64, bytes: usize) -> bool {
        bytes <= SMALL_BYTES_MAX
            || !self.is_exhausted()
            || *self.favoured.get_or_insert(token) == token
    }

    /// Whether there is room for `bytes` that would only be nice to have.
    pub fn can_spare(&self, bytes: usize) -> bool {
        self.held_bytes + bytes <= self.limit_bytes / 2
    }
}
