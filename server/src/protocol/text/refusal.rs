//! What follows a line that is refused.
//!
//! A value may hold anything, so the bytes that a line declares are skipped, and never parsed as
//! commands. A line with no valid length declares none. If the length may be a later word,
//! the connection ends with the error.

use super::LINE_END;
use super::numbers::value_length;
use super::words::words;
use crate::protocol::binary::REQUEST_MAGIC;

/// How many bytes after `line` belong to its command, or none if that cannot be known.
pub(super) fn trailing_bytes(line: &[u8]) -> Option<usize> {
    let mut words = words(line);
    // How many arguments come before the length, and how many numbers after it.
    let (before, after) = match &words.next().unwrap_or_default().to_ascii_lowercase()[..] {
        b"set" | b"add" | b"replace" | b"append" | b"prepend" => (3, 0),
        b"cas" => (3, 1),
        b"ms" => (1, 0),
        // This is part of a binary request, which may have a value too.
        [REQUEST_MAGIC, ..] => return None,
        _ => return Some(0),
    };
    let bytes = words.nth(before).and_then(value_length);
    // A space in the key moves the arguments along, so a further number may be the true length.
    let is_in_doubt = words.skip(after).any(|word| word.iter().all(u8::is_ascii_digit));
    (!is_in_doubt).then(|| bytes.map_or(0, |bytes| bytes as usize + LINE_END.len()))
}
