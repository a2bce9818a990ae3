//! Where the indexes of a store get their RAM, and how much they have taken.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use crate::base::memory::Pages;
use crate::base::memory_file::MemoryFile;
use crate::base::shared::{Array, Atom, AtomicUsize};

#[derive(Clone, Default)]
pub(crate) struct IndexMemory {
    bytes: Arc<CachePadded<AtomicUsize>>,
    file: Option<Arc<MemoryFile>>,
}

impl IndexMemory {
    /// Tables that are in a file can be handed over to another program.
    pub fn new(file: Option<MemoryFile>) -> Self {
        Self { file: file.map(Arc::new), ..Self::default() }
    }

    pub fn file(&self) -> Option<&MemoryFile> {
        self.file.as_deref()
    }

    /// The RAM that the indexes take, at most.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// The sum wraps, so `bytes` may stand for a negative number.
    pub(super) fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(super) fn subtract(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    /// The array at `offset` in the file, or else a new one. `ulimit -f` may keep that out of the
    /// file, and the index is then rebuilt after a handover.
    pub(super) fn array<T: Atom>(
        &self,
        len: usize,
        pages: Pages,
        offset: Option<u64>,
    ) -> io::Result<Array<T>> {
        let place = |file: &MemoryFile| offset.or_else(|| file.extend(len * size_of::<T>()).ok());
        match self.file().and_then(|file| Some((file, place(file)?))) {
            Some((file, offset)) => Array::in_file(file, offset, len, pages),
            None => Array::zeroed(len, pages),
        }
    }
}
