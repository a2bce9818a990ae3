//! The decoders of the on-disk format. They are private, so their checks are in the engine.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| windrow_engine::fuzzing::check(input));
