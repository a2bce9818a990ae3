//! What the fuzzer checks of the format's decoders.
//!
//! No fuzzer guesses a checksum. So each check writes the fuzzer's bytes over a structure and signs
//! the result, as a faulty or hostile writer might have, and the decoder's other guards are reached.

mod drive;
mod record;
mod segment;

use super::{Address, Generation, Salt};

const SALT: Salt = Salt(0x5a17);
const GENERATION: Generation = Generation(7);
const SEGMENT_BYTES: u32 = 4 << 20;
const ADDRESS: Address = Address(SEGMENT_BYTES as u64);

/// Panics if a decoder misbehaves on what `input` describes.
pub fn check(input: &[u8]) {
    let Some((&[choice, low, high], bytes)) = input.split_first_chunk() else { return };
    let place = usize::from(u16::from_le_bytes([low, high]));
    match choice % 9 {
        0 => drive::superblocks(bytes, place),
        1 => drive::label(bytes, place),
        2 => drive::round(bytes, place),
        3 => drive::tenants(bytes),
        4 => segment::block_header(bytes, place),
        5 => segment::summary(bytes, place),
        6 => record::record(bytes, place),
        7 => record::note(bytes),
        _ => record::manifest(bytes, place),
    }
}

fn overwrite(target: &mut [u8], bytes: &[u8]) {
    let len = target.len().min(bytes.len());
    target[..len].copy_from_slice(&bytes[..len]);
}

fn flip(bytes: &mut [u8], bit: usize) {
    bytes[bit / 8 % bytes.len()] ^= 1 << (bit % 8);
}
