//! What a client has sent, from the first request that is not finished.

use super::BufferPool;
use crate::net::SMALL_BYTES;

#[derive(Default)]
pub struct Input {
    buffer: Vec<u8>,
    start: usize,
}

impl Input {
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..]
    }

    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    pub fn push(&mut self, bytes: &[u8], buffers: &mut BufferPool) {
        self.reserve(self.bytes().len() + bytes.len(), buffers);
        self.buffer.extend_from_slice(bytes);
    }

    /// Lets `read` append up to `bytes_max`, and returns how many it has.
    pub fn fill(
        &mut self,
        bytes_max: usize,
        buffers: &mut BufferPool,
        read: impl FnOnce(&mut Vec<u8>),
    ) -> usize {
        let before = self.bytes().len();
        self.reserve(before + bytes_max, buffers);
        read(&mut self.buffer);
        self.bytes().len() - before
    }

    /// Makes room for `len` bytes in all.
    fn reserve(&mut self, len: usize, buffers: &mut BufferPool) {
        if self.start + len > self.capacity() {
            self.buffer.drain(..std::mem::take(&mut self.start));
            let more = len.saturating_sub(self.buffer.len());
            buffers.reserve(&mut self.buffer, more);
        }
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
    }

    /// Removes `len` bytes at offset `at`. It moves the bytes before them, so it is cheap while
    /// `at` is small.
    pub fn cut(&mut self, at: usize, len: usize) {
        self.buffer.copy_within(self.start..self.start + at, self.start + len);
        self.start += len;
    }

    /// Moves to a smaller buffer, if most of this one is unused.
    pub fn shrink(&mut self, buffers: &mut BufferPool) {
        if (self.bytes().len() + SMALL_BYTES) * 4 < self.capacity() {
            let larger = std::mem::take(self);
            self.push(larger.bytes(), buffers);
            buffers.recycle(larger.buffer);
        }
    }

    /// Gives the buffer up if it is empty, so that an idle connection costs next to nothing.
    pub fn release(&mut self, buffers: &mut BufferPool) {
        if self.bytes().is_empty() {
            buffers.recycle(std::mem::take(self).buffer);
        }
    }
}
