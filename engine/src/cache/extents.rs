//! The memory of the hot cache's cells, in one piece unless the cache has been enlarged.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::cell::{Cell, Queues};
use crate::base::memory::Pages;
use crate::base::shared::{Array, AtomicU64};

/// Each one at least doubles the number of cells.
const LATER_EXTENTS_MAX: usize = 32;

struct Extent {
    words: Array<AtomicU64>,
    queues: Box<[CachePadded<Mutex<Queues>>]>,
}

impl Extent {
    fn new(cells: usize, cell_words: usize) -> io::Result<Self> {
        Ok(Self {
            // Keys spread over all cells, so on huge pages a few items would take all the RAM, and
            // stall for its zeroing.
            words: Array::zeroed(cells * cell_words, Pages::Small)?,
            queues: (0..cells).map(|_| Mutex::new(Queues::new(cell_words)).into()).collect(),
        })
    }
}

pub(super) struct Extents {
    cell_words: usize,
    first: Extent,
    later: [OnceLock<Extent>; LATER_EXTENTS_MAX],
}

/// One cell, as its writer needs it.
pub(super) struct CellMemory<'a> {
    pub queues: &'a Mutex<Queues>,
    pub array: &'a Array<AtomicU64>,
    pub words: Range<usize>,
}

impl Extents {
    pub fn new(cells: usize, cell_words: usize) -> io::Result<Self> {
        Ok(Self { cell_words, first: Extent::new(cells, cell_words)?, later: Default::default() })
    }

    /// Makes sure that there are this many cells. Only one thread may call it at a time.
    pub fn reserve(&self, cells: usize) -> io::Result<()> {
        let held: usize = self.iter().map(|extent| extent.queues.len()).sum();
        if held < cells {
            let place = self.later.iter().find(|place| place.get().is_none());
            let extent = Extent::new((cells - held).max(held), self.cell_words)?;
            place.ok_or(io::ErrorKind::OutOfMemory)?.get_or_init(|| extent);
        }
        Ok(())
    }

    pub fn cell_bytes(&self) -> usize {
        self.cell_words * size_of::<u64>()
    }

    #[inline]
    pub fn cell(&self, number: usize) -> Cell<'_> {
        let (extent, number) = self.locate(number);
        Cell(&extent.words[number * self.cell_words..][..self.cell_words])
    }

    #[inline]
    pub fn memory(&self, number: usize) -> CellMemory<'_> {
        let (Extent { words: array, queues }, number) = self.locate(number);
        let words = number * self.cell_words..(number + 1) * self.cell_words;
        CellMemory { queues: &queues[number], array, words }
    }

    /// Lets the kernel move the first `cells` to huge pages.
    pub fn allow_huge_pages(&self, mut cells: usize) {
        for Extent { words, queues } in self.iter() {
            words.allow_huge_pages(0..cells.min(queues.len()) * self.cell_words, true);
            cells = cells.saturating_sub(queues.len());
        }
    }

    fn iter(&self) -> impl Iterator<Item = &Extent> {
        [&self.first].into_iter().chain(self.later.iter().map_while(OnceLock::get))
    }

    #[inline]
    fn locate(&self, number: usize) -> (&Extent, usize) {
        if number < self.first.queues.len() { (&self.first, number) } else { self.search(number) }
    }

    #[inline(never)]
    fn search(&self, mut number: usize) -> (&Extent, usize) {
        let holds = |extent: &&Extent| {
            number.checked_sub(extent.queues.len()).map(|rest| number = rest).is_none()
        };
        let extent = self.iter().find(holds).expect("the cell was reserved");
        (extent, number)
    }
}
