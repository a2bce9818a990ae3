//! The parser of the classic text protocol.

#![no_main]

use windrow_fuzz::{Case, protocol};

/// The empty one leaves the whole line to the fuzzer.
const STARTS: &str = "|get |gets |gat |gats |set |add |replace |append |prepend |cas |incr |decr \
    |touch |delete |flush_all |verbosity |stats |lru_crawler |shutdown |version|quit";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, input)) = input.split_first() else { return };
    let Some(mut case) = Case::new(input) else { return };
    case.prepend(STARTS.split('|').cycle().nth(choice.into()).unwrap().as_bytes());
    case.check(protocol::text::parse);
});
