//! Memory that comes straight from the kernel, so that it is aligned, zeroed, resident only once
//! touched, and given back whole.

#![allow(unsafe_code)]
#![cfg_attr(
    all(test, feature = "loom"),
    allow(dead_code, reason = "the models use their own arrays")
)]

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use super::memory_file::MemoryFile;

pub(super) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Since Linux 6.1 this advice moves a range to a huge page at once.
const MADV_COLLAPSE: libc::c_int = 25;

/// Memory is shared out in steps of 2 MiB. Where a transparent huge page is larger, as the 32 or
/// 512 MiB of some Arm kernels are, touching one byte would take more than was planned.
static HUGE_PAGES_FIT: LazyLock<bool> = LazyLock::new(|| {
    let stated = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    // A page of the page table maps one huge page, at 8 bytes an entry.
    let derived = rustix::param::page_size().pow(2) / 8;
    stated.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(derived) <= HUGE_PAGE_BYTES
});

/// An anonymous, page-aligned mapping.
struct Mapping {
    start: NonNull<u8>,
    mapped_bytes: usize,
}

impl Mapping {
    /// Maps at least `bytes` on ordinary pages.
    fn new(bytes: usize) -> io::Result<Self> {
        Self::with_flags(bytes.max(1), MapFlags::empty())
    }

    fn with_flags(bytes: usize, flags: MapFlags) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE | flags)? };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, mapped_bytes: bytes })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range was mapped by `with_flags`, and its borrowers are gone.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.mapped_bytes) };
    }
}

/// An atomic integer.
///
/// # Safety
/// All zeros must be one of its values, and another thread must be free to store that at any time.
pub(crate) unsafe trait Atom {
    fn clear(&self);
}

macro_rules! atoms {
    ($($name:ty),*) => {$(
        // SAFETY: it is an atomic integer.
        unsafe impl Atom for $name {
            fn clear(&self) {
                self.store(0, Ordering::Release);
            }
        }
    )*};
}

atoms!(AtomicU8, AtomicU16, AtomicU64);

/// Which pages an [`Array`] is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pages {
    Small,
    /// Transparent huge pages, if the kernel has them.
    Huge,
    /// For an array that fills from the front. Its first 2 MiB are on small pages, and the rest on
    /// huge pages.
    Growing,
}

/// A large array of atomics that starts as zeros, and takes RAM only where it has been written.
pub(crate) struct Array<T> {
    start: NonNull<u8>,
    len: usize,
    /// The part, in bytes, that may be on huge pages.
    huge: Range<usize>,
    /// Where it is in a [`MemoryFile`], if it is in one.
    file_offset: Option<u64>,
    _mapping: Mapping,
    _items: PhantomData<T>,
}

// SAFETY: the memory belongs to no thread, and is reached only as atomics.
unsafe impl<T: Atom> Send for Array<T> {}
// SAFETY: as above.
unsafe impl<T: Atom> Sync for Array<T> {}

impl<T: Atom> Array<T> {
    pub fn zeroed(len: usize, pages: Pages) -> io::Result<Self> {
        let bytes = len * size_of::<T>();
        let new = |mapping: Mapping, skip, huge| {
            // SAFETY: each caller maps `skip` bytes more than the array needs.
            let start = unsafe { mapping.start.add(skip) };
            Self { start, len, huge, file_offset: None, _mapping: mapping, _items: PhantomData }
        };
        if bytes < HUGE_PAGE_BYTES {
            return Ok(new(Mapping::new(bytes)?, 0, 0..0));
        }
        let mapping = Mapping::with_flags(bytes + HUGE_PAGE_BYTES, MapFlags::NORESERVE)?;
        let skip = mapping.start.align_offset(HUGE_PAGE_BYTES);
        let end = bytes - bytes % HUGE_PAGE_BYTES;
        let huge = match pages {
            _ if !*HUGE_PAGES_FIT => 0..0,
            Pages::Small => 0..0,
            Pages::Huge => 0..end,
            Pages::Growing => HUGE_PAGE_BYTES..end,
        };
        let array = new(mapping, skip, huge);
        array.limit_huge_pages(len);
        Ok(array)
    }

    /// The array that `file` holds at `offset`.
    pub fn in_file(file: &MemoryFile, offset: u64, len: usize, pages: Pages) -> io::Result<Self> {
        let bytes = len * size_of::<T>();
        if bytes == 0 || offset.saturating_add(bytes as u64) > file.size_bytes() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let array = Self { file_offset: Some(offset), ..Self::zeroed(len, pages)? };
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces only the array's own pages, which nobody has borrowed. The file is
        // long enough and never shrinks, and any bytes are valid atomics.
        unsafe { mmap(array.start.as_ptr().cast(), bytes, access, flags, file, offset)? };
        // A core dump would fill the file's holes.
        let _ = array.advise(0..bytes, Advice::LinuxDontDump);
        array.limit_huge_pages(len);
        Ok(array)
    }

    pub fn file_offset(&self) -> Option<u64> {
        self.file_offset
    }

    /// Allows only the huge pages that lie within the first `len` items.
    pub fn limit_huge_pages(&self, len: usize) {
        let end = self.huge.end.min(len * size_of::<T>() / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES);
        // A kernel without transparent huge pages refuses these, which costs only speed.
        let _ = self.advise(0..size_of_val(&self[..]), Advice::LinuxNoHugepage);
        let _ = self.advise(self.huge.start.min(end)..end, Advice::LinuxHugepage);
    }

    /// Gives these items, which are those of [one huge page](Self::huge_page_of), that page now.
    pub fn take_huge_page(&self, items: Range<usize>) {
        self.populate(items.start..items.start + 1);
        // Most hosts give a file in RAM no huge pages by themselves, but do when asked like this.
        if self.file_offset.is_some() {
            let page = &self[items];
            // SAFETY: the pages are the mapping's own, and keep their contents.
            unsafe {
                libc::madvise(page.as_ptr().cast_mut().cast(), size_of_val(page), MADV_COLLAPSE)
            };
        }
    }

    /// The array's address, which is page-aligned.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The items that share a huge page with this one, if it may be on one.
    pub fn huge_page_of(&self, item: usize) -> Option<Range<usize>> {
        let count = HUGE_PAGE_BYTES / size_of::<T>();
        let start = item - item % count;
        self.huge.contains(&(item * size_of::<T>())).then_some(start..start + count)
    }

    /// Allows or forbids the kernel to move these items to huge pages in the background.
    pub fn allow_huge_pages(&self, items: Range<usize>, allowed: bool) {
        let allowed = allowed && *HUGE_PAGES_FIT;
        let advice = if allowed { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        let _ = self.advise(items.start * size_of::<T>()..size_of_val(&self[..items.end]), advice);
    }

    /// Gives the items their pages now, which is quicker than a fault for each. Kernels before 5.14
    /// refuse.
    pub fn populate(&self, items: Range<usize>) {
        let start = items.start * size_of::<T>();
        let bytes = start - start % rustix::param::page_size()..size_of_val(&self[..items.end]);
        let _ = self.advise(bytes, Advice::LinuxPopulateWrite);
    }

    /// Sets items to zero. Giving their pages back is much quicker than writing to them.
    pub fn release(&self, items: Range<usize>) {
        let (size, page) = (size_of::<T>(), rustix::param::page_size());
        let start = (items.start * size).next_multiple_of(page);
        let end = match items.end == self.len {
            true => (self.len * size).next_multiple_of(page),
            false => self[..items.end].len() * size / page * page,
        };
        let advice = self.file_offset.map_or(Advice::LinuxDontNeed, |_| Advice::LinuxRemove);
        if start < end && self.advise(start..end, advice).is_ok() {
            self[items.start..start / size].iter().for_each(T::clear);
            self[items.end.min(end / size)..items.end].iter().for_each(T::clear);
        } else {
            self[items].iter().for_each(T::clear);
        }
    }

    fn advise(&self, bytes: Range<usize>, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: the pages are the mapping's own. The only advice that changes contents zeroes
        // them, and to atomics that is no different from another thread storing zeros.
        unsafe { madvise(self.start.add(bytes.start).as_ptr().cast(), bytes.len(), advice) }
    }
}

impl<T: Atom> std::ops::Deref for Array<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned, holds `len` items, and zero is a valid one.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_zeroes_its_range_and_nothing_else() {
        let mut random = fastrand::Rng::with_seed(1);
        let file = MemoryFile::new().unwrap();
        let kinds = [(700, Pages::Small), (5000, Pages::Huge), (600_001, Pages::Growing)];
        let both = kinds.into_iter().flat_map(|(len, pages)| {
            let in_file = Array::in_file(&file, file.extend(len * 8).unwrap(), len, pages);
            [Array::<AtomicU64>::zeroed(len, pages).unwrap(), in_file.unwrap()]
        });
        for array in both {
            let len = array.len();
            for round in 0..8 {
                array.iter().for_each(|word| word.store(1, Ordering::Relaxed));
                let end = if round % 2 == 0 { len } else { random.usize(..len) };
                let range = random.usize(..=end)..end;
                array.release(range.clone());
                for (at, word) in array.iter().enumerate() {
                    assert_eq!(word.load(Ordering::Relaxed) == 0, range.contains(&at));
                }
            }
        }
    }
}
