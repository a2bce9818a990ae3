//! Keys from their numbers, and values from a key and a version.
//!
//! A value is its version, then fixed noise XORed with a stamp of the key and the version. That
//! is as cheap as a copy to make and to check and does not compress, and a piece of another value,
//! of another version or from another offset does not pass.

use anyhow::{Result, ensure};

use super::reply::VALUE_BYTES_MAX;

const VERSION_BYTES: usize = size_of::<u32>();
const VALUE_BYTES_MIN: usize = VERSION_BYTES + size_of::<u64>();
const KEY_BYTES_MAX: usize = 250;
const HEADER_BYTES: u64 = 60;

/// A numbered set of keys of one size, with values of one size.
#[derive(Clone, Debug)]
pub struct Dataset {
    keys: u32,
    key_bytes: usize,
    noise: Vec<u8>,
}

impl Dataset {
    /// Keys are their numbers in decimal, padded with zeros to `key_bytes`.
    pub fn new(keys: u32, key_bytes: usize, value_bytes: usize) -> Result<Self> {
        ensure!(keys > 0, "there must be at least one key");
        let digits = (keys - 1).to_string().len();
        ensure!(
            (digits..=KEY_BYTES_MAX).contains(&key_bytes),
            "{keys} keys need a key size from {digits} to {KEY_BYTES_MAX} bytes, not {key_bytes}"
        );
        ensure!(
            (VALUE_BYTES_MIN..=VALUE_BYTES_MAX).contains(&value_bytes),
            "a value must have {VALUE_BYTES_MIN} to {VALUE_BYTES_MAX} bytes, not {value_bytes}"
        );
        // The same in every process, so that one run can check what another stored.
        let mut noise = vec![0; value_bytes - VERSION_BYTES];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        Ok(Self { keys, key_bytes, noise })
    }

    /// How many keys there are.
    pub fn keys(&self) -> u32 {
        self.keys
    }

    /// The size of each key.
    pub fn key_bytes(&self) -> usize {
        self.key_bytes
    }

    /// The size of each value.
    pub fn value_bytes(&self) -> usize {
        VERSION_BYTES + self.noise.len()
    }

    /// The size of a key and its value together.
    pub fn record_bytes(&self) -> u64 {
        (self.key_bytes + self.value_bytes()) as u64
    }

    /// About what a record takes in a store, with what that keeps beside it.
    pub(crate) fn stored_record_bytes(&self) -> u64 {
        self.record_bytes() + HEADER_BYTES
    }

    /// About what all the records take in a store.
    pub(crate) fn stored_bytes(&self) -> u64 {
        u64::from(self.keys) * self.stored_record_bytes()
    }

    pub(crate) fn push_key(&self, key: u32, output: &mut Vec<u8>) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(key).as_bytes();
        output.resize(output.len() + self.key_bytes - digits.len(), b'0');
        output.extend_from_slice(digits);
    }

    pub(crate) fn is_key(&self, key: u32, name: &[u8]) -> bool {
        name.len() == self.key_bytes
            && name
                .strip_suffix(itoa::Buffer::new().format(key).as_bytes())
                .is_some_and(|padding| padding.iter().all(|&byte| byte == b'0'))
    }

    pub(crate) fn push_value(&self, key: u32, version: u32, output: &mut Vec<u8>) {
        output.extend_from_slice(&version.to_le_bytes());
        let start = output.len();
        output.extend_from_slice(&self.noise);
        let stamp = stamp(key, version);
        let (words, tail) = output[start..].as_chunks_mut::<8>();
        for word in words {
            *word = (u64::from_le_bytes(*word) ^ stamp).to_le_bytes();
        }
        for (byte, mask) in tail.iter_mut().zip(stamp.to_le_bytes()) {
            *byte ^= mask;
        }
    }

    /// Which version of `key` a value is, or `None` if any byte of it is wrong.
    pub(crate) fn version_of(&self, key: u32, value: &[u8]) -> Option<u32> {
        let (version, body) = value.split_first_chunk()?;
        if body.len() != self.noise.len() {
            return None;
        }
        let version = u32::from_le_bytes(*version);
        let stamp = stamp(key, version);
        let (words, tail) = body.as_chunks::<8>();
        let (noise_words, noise_tail) = self.noise.as_chunks::<8>();
        // With no early exit, the compiler vectorises this.
        let difference = words.iter().zip(noise_words).fold(0, |difference, (word, noise)| {
            difference | (u64::from_le_bytes(*word) ^ u64::from_le_bytes(*noise) ^ stamp)
        });
        let mut tail = tail.iter().zip(noise_tail).zip(stamp.to_le_bytes());
        let intact = difference == 0 && tail.all(|((byte, noise), mask)| byte ^ noise == mask);
        intact.then_some(version)
    }
}

/// Each step can be undone, so no two pairs share a stamp.
fn stamp(key: u32, version: u32) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (u64::from(key) << 32 | u64::from(version)).wrapping_mul(ODD);
    (mixed ^ (mixed >> 32)).wrapping_mul(ODD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_of_a_value_is_checked() {
        for value_bytes in (VALUE_BYTES_MIN..30).chain([121, 1024]) {
            let dataset = Dataset::new(100, 8, value_bytes).unwrap();
            let mut value = Vec::new();
            dataset.push_value(7, 3, &mut value);
            assert_eq!(value.len(), value_bytes);
            assert_eq!(dataset.version_of(7, &value), Some(3));
            assert_eq!(dataset.version_of(8, &value), None);
            assert_eq!(dataset.version_of(7, &value[..value_bytes - 1]), None);
            for bit in 0..value_bytes * 8 {
                value[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(dataset.version_of(7, &value), None, "bit {bit} of {value_bytes} bytes");
                value[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }

    #[test]
    fn a_key_matches_only_its_own_name() {
        let dataset = Dataset::new(1000, 5, 16).unwrap();
        let mut name = Vec::new();
        dataset.push_key(42, &mut name);
        assert_eq!(name, b"00042");
        assert!(dataset.is_key(42, &name));
        assert!(!dataset.is_key(2, &name));
        assert!(!dataset.is_key(42, b"0042"));
    }

    #[test]
    fn sizes_that_cannot_work_are_refused() {
        assert!(Dataset::new(1000, 3, 12).is_ok());
        for (keys, key_bytes, value_bytes) in [(0, 3, 12), (1001, 3, 12), (1, 251, 12), (1, 3, 11)]
        {
            assert!(Dataset::new(keys, key_bytes, value_bytes).is_err());
        }
    }
}
