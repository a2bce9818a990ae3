//! The parser of the meta commands, which the text parser hands them to.

#![no_main]

use windrow_fuzz::{Case, protocol};

const STARTS: [&str; 6] = ["mg ", "ms ", "md ", "ma ", "me ", "mn"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, input)) = input.split_first() else { return };
    let Some(mut case) = Case::new(input) else { return };
    case.prepend(STARTS[usize::from(choice) % STARTS.len()].as_bytes());
    case.check(protocol::text::parse);
});
