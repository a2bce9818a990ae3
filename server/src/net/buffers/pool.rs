//! One core's spare buffers, which its connections take and give back.

use super::{Budget, Need};

/// Spare buffers are kept by size. The last holds a full backlog and one more value; larger ones
/// go back to the allocator.
const CLASS_BYTES: [usize; 7] = [512, 2 << 10, 8 << 10, 20 << 10, 40 << 10, 80 << 10, 132 << 10];

pub struct BufferPool {
    pub budget: Budget,
    spare: [Vec<Vec<u8>>; CLASS_BYTES.len()],
    spare_bytes: usize,
}

impl BufferPool {
    pub fn new(limit_bytes: usize) -> Self {
        Self { budget: Budget::new(limit_bytes), spare: Default::default(), spare_bytes: 0 }
    }

    /// Also frees the spare buffers.
    pub fn set_limit(&mut self, limit_bytes: usize) {
        self.budget.set_own_bytes(limit_bytes);
        (self.spare, self.spare_bytes) = Default::default();
    }

    /// Asks the budget for a buffer that takes `bytes`, for a connection that keeps `other_bytes` too.
    #[inline]
    pub fn grants(&mut self, id: usize, need: Need, bytes: usize, other_bytes: usize) -> bool {
        let class_bytes = CLASS_BYTES.iter().copied().find(|&size| size >= bytes);
        self.budget.grants(id, need, class_bytes.unwrap_or(bytes) + other_bytes)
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
            && self.spare_bytes + bytes <= self.budget.own_bytes() / 4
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
            if self.spare_bytes + CLASS_BYTES[class] > self.budget.own_bytes() / 4 {
                let unused = self.spare.iter_mut().rev().find_map(Vec::pop);
                self.spare_bytes -= unused.map_or(0, |unused| unused.capacity());
            }
            Vec::with_capacity(CLASS_BYTES[class])
        });
        larger.extend_from_slice(buffer);
        self.recycle(std::mem::replace(buffer, larger));
    }

    /// What connections hold, and the spare buffers.
    pub fn bytes(&self) -> usize {
        self.budget.used_bytes() + self.spare_bytes
    }
}
