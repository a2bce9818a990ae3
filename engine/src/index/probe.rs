//! Compares the tags of two buckets at once, with vectors where the processor has them.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use super::BUCKET_SLOTS;
use crate::base::shared::{AtomicU64, IS_REAL};

pub(super) type Bucket = [AtomicU64; BUCKET_SLOTS];

/// The way to compare that was chosen for this processor.
#[derive(Clone, Copy)]
pub(super) struct Probe {
    #[cfg(target_arch = "x86_64")]
    avx2: bool,
}

impl Probe {
    pub fn detect() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            avx2: is_x86_feature_detected!("avx2"),
        }
    }

    /// A bit for each of the words whose bits under `mask` are `wanted`, from the first bucket's
    /// first word up. The loads are relaxed.
    #[inline]
    pub fn matches(self, buckets: [&Bucket; 2], mask: u64, wanted: u64) -> u32 {
        #[cfg(target_arch = "x86_64")]
        if IS_REAL && self.avx2 {
            // SAFETY: `detect` found AVX2.
            return unsafe { with_avx2(buckets[0], buckets[1], mask, wanted) };
        }
        #[cfg(target_arch = "aarch64")]
        if IS_REAL {
            // SAFETY: Linux requires NEON.
            return unsafe { with_neon(buckets[0], buckets[1], mask, wanted) };
        }
        word_by_word(buckets, mask, wanted)
    }
}

#[cold]
fn word_by_word(buckets: [&Bucket; 2], mask: u64, wanted: u64) -> u32 {
    let words = buckets.into_iter().flatten().rev();
    words.fold(0, |bits, word| bits << 1 | u32::from(word.load(Ordering::Relaxed) & mask == wanted))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(first: &Bucket, second: &Bucket, mask: u64, wanted: u64) -> u32 {
    use std::arch::x86_64::*;

    let (mask, wanted) = (_mm256_set1_epi64x(mask as i64), _mm256_set1_epi64x(wanted as i64));
    let of_four = |bucket: &Bucket, from: usize| {
        let four = &bucket[from..from + 4];
        let words: __m256i;
        // SAFETY: `four` holds 32 bytes. Rust has no atomic vector load, but this instruction
        // reads each aligned word in it whole.
        unsafe {
            std::arch::asm!(
                "vmovdqu {}, [{}]",
                out(ymm_reg) words,
                in(reg) four.as_ptr(),
                options(nostack, preserves_flags),
            );
        }
        let equal = _mm256_cmpeq_epi64(_mm256_and_si256(words, mask), wanted);
        _mm256_movemask_pd(_mm256_castsi256_pd(equal)) as u32
    };
    of_four(first, 0) | of_four(first, 4) << 4 | of_four(second, 0) << 8 | of_four(second, 4) << 12
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
#[inline]
fn with_neon(first: &Bucket, second: &Bucket, mask: u64, wanted: u64) -> u32 {
    use std::arch::aarch64::*;

    let (mask, wanted) = (vdupq_n_u64(mask), vdupq_n_u64(wanted));
    let of_bucket = |bucket: &Bucket| {
        let (a, b, c, d): (uint64x2_t, uint64x2_t, uint64x2_t, uint64x2_t);
        // SAFETY: a bucket holds 64 bytes. Rust has no atomic vector load, but this instruction
        // reads each aligned word in it whole.
        unsafe {
            std::arch::asm!(
                "ld1 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{}]",
                in(reg) bucket.as_ptr(),
                out("v0") a,
                out("v1") b,
                out("v2") c,
                out("v3") d,
                options(nostack, preserves_flags),
            );
        }
        let of_two = |words| vmovn_u64(vceqq_u64(vandq_u64(words, mask), wanted));
        let of_four = |low, high| vmovn_u32(vcombine_u32(of_two(low), of_two(high)));
        let equal = vmovn_u16(vcombine_u16(of_four(a, b), of_four(c, d)));
        u32::from(vaddv_u8(vand_u8(equal, vcreate_u8(0x8040_2010_0804_0201))))
    };
    of_bucket(first) | of_bucket(second) << BUCKET_SLOTS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_finds_exactly_the_matching_words() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let (mask, bits) = (u64::MAX << random.u32(32..54), random.u16(..));
            let wanted = random.u64(..) & mask;
            let buckets: [Bucket; 2] = std::array::from_fn(|bucket| {
                std::array::from_fn(|slot| {
                    let differs = u64::from(!bits >> (bucket * BUCKET_SLOTS + slot) & 1);
                    let flip = differs << random.u32(mask.trailing_zeros()..64);
                    AtomicU64::new((wanted | random.u64(..) & !mask) ^ flip)
                })
            });
            assert_eq!(word_by_word(buckets.each_ref(), mask, wanted), bits.into());
            assert_eq!(Probe::detect().matches(buckets.each_ref(), mask, wanted), bits.into());
        }
    }
}
