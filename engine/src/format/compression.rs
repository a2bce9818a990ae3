//! A compressed value: its original length in four bytes, then an LZ4 block.

use lz4_flex::block::{self, CompressTable};

use super::record::INLINE_BYTES_MAX;

const LENGTH_BYTES: usize = size_of::<u32>();
/// A shorter value seldom shrinks by a whole unit of a record's alignment.
const VALUE_BYTES_MIN: usize = 48;

/// Memory that is kept from one value to the next.
#[derive(Default)]
pub(crate) struct Compressor {
    table: Option<CompressTable>,
    out: Vec<u8>,
}

impl Compressor {
    /// Returns none unless compression saves an eighth, as every read from the device pays for
    /// decompression.
    pub fn compress(&mut self, value: &[u8]) -> Option<&[u8]> {
        if value.len() < VALUE_BYTES_MIN {
            return None;
        }
        let room = LENGTH_BYTES + block::get_maximum_output_size(value.len());
        self.out.resize(self.out.len().max(room), 0);
        let (length, rest) = self.out.split_at_mut(LENGTH_BYTES);
        length.copy_from_slice(&(value.len() as u32).to_le_bytes());
        let table = self.table.get_or_insert_default();
        let bytes = LENGTH_BYTES + block::compress_into_with_table(value, rest, table).ok()?;
        (bytes <= value.len() - value.len() / 8).then(|| &self.out[..bytes])
    }
}

/// The original length of a compressed value, read from its first bytes.
pub(crate) fn original_bytes(stored: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*stored.first_chunk()?) as usize).filter(|&len| len <= INLINE_BYTES_MAX)
}

/// Fills `out`, which is [`original_bytes`] long.
pub(crate) fn decompress(stored: &[u8], out: &mut [u8]) -> Option<()> {
    (block::decompress_into(stored.get(LENGTH_BYTES..)?, out).ok()? == out.len()).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_comes_back_whole_or_is_left_alone_and_damage_never_panics() {
        let (mut random, mut compressor) = (fastrand::Rng::with_seed(1), Compressor::default());
        for round in 0..300 {
            let len = if round < 2 { INLINE_BYTES_MAX } else { random.usize(1000..5000) };
            let is_noise = round % 2 == 0;
            let byte = |at: usize| if is_noise || at % 64 < 8 { random.u8(..) } else { b' ' };
            let value: Vec<_> = (0..len).map(byte).collect();
            let stored = compressor.compress(&value).map(<[u8]>::to_vec);
            assert_eq!(stored.is_none(), is_noise);
            let Some(mut stored) = stored else { continue };
            let mut out = vec![0; original_bytes(&stored).unwrap()];
            assert_eq!((decompress(&stored, &mut out), &out), (Some(()), &value));
            assert_eq!(decompress(&stored[..stored.len() - 1], &mut out), None);
            let at = random.usize(..stored.len());
            stored[at] = !stored[at];
            decompress(&stored, &mut out);
        }
    }
}
