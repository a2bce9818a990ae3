//! What the index and the hot cache are made of, as their readers take no lock. Tests that are built
//! with the `loom` feature get loom's models instead, which try the orders that threads can run in.

#[cfg(not(all(test, feature = "loom")))]
pub(crate) use {
    super::memory::{Array, Atom},
    std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, AtomicUsize, fence},
};
#[cfg(all(test, feature = "loom"))]
pub(crate) use {
    loom::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, AtomicUsize, fence},
    model::{Array, Atom},
};

/// Whether the atomics are the processor's, which it can also read and write many at a time.
pub(crate) const IS_REAL: bool = !cfg!(all(test, feature = "loom"));

#[cfg(all(test, feature = "loom"))]
mod model {
    use std::io;
    use std::ops::Range;
    use std::sync::atomic::Ordering::{Relaxed, Release};

    use super::{AtomicU8, AtomicU16, AtomicU64};
    use crate::base::memory::Pages;
    use crate::base::memory_file::MemoryFile;

    pub(crate) trait Atom: Default {
        fn clear(&self);
    }

    macro_rules! atoms {
        ($($name:ty),*) => {$(
            impl Atom for $name {
                fn clear(&self) {
                    // A store of zero over zero would only double the orders to try.
                    if self.load(Relaxed) != 0 {
                        self.store(0, Release);
                    }
                }
            }
        )*};
    }

    atoms!(AtomicU8, AtomicU16, AtomicU64);

    /// An array without pages.
    pub(crate) struct Array<T>(Box<[T]>);

    impl<T: Atom> Array<T> {
        pub fn zeroed(len: usize, _: Pages) -> io::Result<Self> {
            Ok(Self((0..len).map(|_| T::default()).collect()))
        }

        pub fn in_file(_: &MemoryFile, _: u64, len: usize, pages: Pages) -> io::Result<Self> {
            Self::zeroed(len, pages)
        }

        pub fn file_offset(&self) -> Option<u64> {
            None
        }

        pub fn limit_huge_pages(&self, _: usize) {}

        pub fn take_huge_page(&self, _: Range<usize>) {}

        pub fn huge_page_of(&self, _: usize) -> Option<Range<usize>> {
            None
        }

        pub fn allow_huge_pages(&self, _: Range<usize>, _: bool) {}

        pub fn populate(&self, _: Range<usize>) {}

        pub fn release(&self, items: Range<usize>) {
            self[items].iter().for_each(T::clear);
        }
    }

    impl<T> std::ops::Deref for Array<T> {
        type Target = [T];

        fn deref(&self) -> &[T] {
            &self.0
        }
    }
}
