//! The parser of the binary protocol.

#![no_main]

use windrow_fuzz::{Case, protocol};

const REQUEST_MAGIC: u8 = 0x80;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(mut case) = Case::new(input) else { return };
    case.prepend(&[REQUEST_MAGIC]);
    case.check(protocol::binary::parse);
});
