//! Concatenates two values into a large one, a chunk at a time, for `append` and `prepend`. An append
//! copies only the end of the old value.

use std::task::Poll;

use windrow_engine::nonblocking::{
    INLINE_BYTES_MAX, Large, LargeReader, Lost, Refusal, Upload, Value, Worker,
};

use super::{Halt, Stop};

/// The value that is being extended. Clients can choose a CAS and forge a checksum, so only the
/// value itself tells that it is still the same.
enum Base {
    Bytes(Vec<u8>),
    Large(Large),
}

pub(super) struct Join {
    upload: Upload,
    /// If the key's value no longer equals this, the join starts over.
    base: Base,
    /// Which of the two parts is being copied, and the offset in it or in its current chunk.
    part: usize,
    offset: usize,
    reader: Option<LargeReader>,
    /// The next chunk of the upload, so far.
    staged: Vec<u8>,
}

impl Join {
    /// The staged chunk, and the old value if that is a small one.
    pub const MEMORY_BYTES: usize = 2 * INLINE_BYTES_MAX;

    pub fn new(upload: Upload, old: Value<'_>) -> Self {
        Self {
            upload,
            base: match old {
                Value::Bytes(bytes) => Base::Bytes(bytes.to_vec()),
                Value::Large(large) => Base::Large(large),
            },
            part: 0,
            offset: 0,
            reader: None,
            staged: Vec::with_capacity(INLINE_BYTES_MAX),
        }
    }

    pub fn is_for(&self, old: Value<'_>) -> bool {
        match (&self.base, old) {
            (Base::Bytes(base), Value::Bytes(old)) => base == old,
            (Base::Large(base), Value::Large(old)) => *base == old,
            _ => false,
        }
    }

    /// Goes on copying. Returns the finished upload, or none if a part has been lost.
    pub fn run(
        &mut self,
        worker: &Worker,
        parts: [Value<'_>; 2],
        token: u64,
    ) -> Result<Option<&Upload>, Stop> {
        while self.upload.wants_bytes() > 0 {
            let room = self.upload.wants_bytes() - self.staged.len();
            if room == 0 {
                worker.upload(&mut self.upload, &self.staged)?;
                self.staged.clear();
                // The last chunk is committed in the same turn, so no other append comes between.
                if self.upload.wants_bytes() == 0 {
                    break;
                }
                return Err(Halt::Yield.into());
            }
            let kept_bytes = if self.part == 0 { self.upload.kept_bytes() } else { 0 };
            let source =
                match parts[self.part] {
                    Value::Bytes(bytes) => bytes,
                    Value::Large(large) => {
                        match worker.read_large(self.reader.get_or_insert_with(|| {
                            LargeReader::new(large, token).after(kept_bytes)
                        })) {
                            Poll::Pending => return Err(Halt::Read.into()),
                            Poll::Ready(Err(Lost::ForGood)) => return Ok(None),
                            Poll::Ready(Err(Lost::ForNow)) => return Err(Refusal::Failed.into()),
                            Poll::Ready(Ok(chunk)) => chunk,
                        }
                    }
                };
            let (source_bytes, rest) = (source.len(), &source[self.offset..]);
            self.staged.extend_from_slice(&rest[..rest.len().min(room)]);
            self.offset += rest.len().min(room);
            if self.offset == source_bytes {
                self.offset = 0;
                match &mut self.reader {
                    Some(reader) if source_bytes > 0 => reader.advance(),
                    _ => (self.part, self.reader) = (self.part + 1, None),
                }
            }
        }
        Ok(Some(&self.upload))
    }
}
