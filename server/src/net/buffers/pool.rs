//! One core's memory for connections: it counts what they hold, and keeps spare buffers for reuse.

/// A request or a reply of this size never waits for memory.
const SMALL_BYTES_MAX: usize = 16 << 10;
/// A connection that holds no more than this has finished its large request, and loses its
/// privilege.
const SMALL_CONNECTION_BYTES_MAX: usize = 3 * SMALL_BYTES_MAX;
/// Spare buffers are kept by size. The last holds a full backlog and one more value; larger ones
/// go back to the allocator.
const CLASS_BYTES: [usize; 7] = [512, 2 << 10, 8 << 10, 20 << 10, 40 << 10, 80 << 10, 132 << 10];

pub struct BufferPool {
    limit_bytes: usize,
    /// What connections hold, as each last reported.
    held_bytes: usize,
    /// The one connection that may keep growing while memory is exhausted. It either finishes or is
    /// closed as stalled, and both free its memory, so the waiting connections cannot deadlock.
    privileged: Option<u64>,
    spare: [Vec<Vec<u8>>; CLASS_BYTES.len()],
    spare_bytes: usize,
}

impl BufferPool {
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            limit_bytes,
            held_bytes: 0,
            privileged: None,
            spare: Default::default(),
            spare_bytes: 0,
        }
    }

    /// Makes room for `more` bytes, by moving to a spare buffer if one is large enough.
    #[inline]
    pub fn reserve(&mut self, buffer: &mut Vec<u8>, more: usize) {
        if buffer.capacity() - buffer.len() < more {
            self.enlarge(buffer, buffer.len() + more);
        }
    }

    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        let bytes = buffer.capacity();
        if let Some(class) = CLASS_BYTES.iter().position(|&size| size == bytes)
            && self.spare_bytes + bytes <= self.limit_bytes / 4
            && !self.is_tight()
        {
            buffer.clear();
            self.spare_bytes += bytes;
            self.spare[class].push(buffer);
        }
    }

    fn enlarge(&mut self, buffer: &mut Vec<u8>, bytes: usize) {
        let Some(class) = CLASS_BYTES.iter().position(|&size| size >= bytes) else {
            // Grow by at least a quarter. Doubling would waste too much of the memory limit.
            return buffer.reserve_exact(bytes.max(buffer.capacity() / 4 * 5) - buffer.len());
        };
        let spare = self.spare[class].pop().inspect(|spare| self.spare_bytes -= spare.capacity());
        let mut larger = spare.unwrap_or_else(|| {
            // Free a spare buffer of another size, so that the pool follows the sizes that are in
            // use.
            if self.spare_bytes + CLASS_BYTES[class] > self.limit_bytes / 4 {
                let unused = self.spare.iter_mut().rev().find_map(Vec::pop);
                self.spare_bytes -= unused.map_or(0, |unused| unused.capacity());
            }
            Vec::with_capacity(CLASS_BYTES[class])
        });
        larger.extend_from_slice(buffer);
        self.recycle(std::mem::replace(buffer, larger));
    }

    /// Notes that a connection holds `now` bytes in place of `before`.
    pub fn report(&mut self, token: u64, before: usize, now: usize) {
        self.held_bytes = self.held_bytes + now - before;
        self.privileged
            .take_if(|privileged| *privileged == token && now <= SMALL_CONNECTION_BYTES_MAX);
    }

    /// What connections hold, and the spare buffers.
    pub fn bytes(&self) -> usize {
        self.held_bytes + self.spare_bytes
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
            || *self.privileged.get_or_insert(token) == token
    }

    /// Whether there is room for `bytes` that the caller can do without.
    pub fn can_spare(&self, bytes: usize) -> bool {
        self.held_bytes + bytes <= self.limit_bytes / 2
    }
}
