//! Reads a small text file, however its editor saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

/// Anything longer was named by mistake, and may be a store.
const FILE_BYTES_MAX: usize = 1 << 20;

/// Reads a file with no secret in it. Bytes that are not UTF-8 become U+FFFD rather than an error,
/// because they do no harm in a comment.
pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(path)?).into_owned())
}

/// Reads a file without its byte-order mark, and with every line ending in LF. UTF-16 becomes
/// UTF-8. All other bytes stay as they are, because a client sends a password's very bytes.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    Ok(normalize(&read_exactly(path, FILE_BYTES_MAX)?))
}

/// Reads a file that may not be text, and changes nothing.
pub fn read_exactly(path: &Path, bytes_max: usize) -> io::Result<Vec<u8>> {
    read_all(File::open(path)?, bytes_max)
}

pub fn read_all(source: impl Read, bytes_max: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(bytes_max as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > bytes_max {
        return Err(io::Error::other(format!("it is over {} MiB", bytes_max >> 20)));
    }
    Ok(bytes)
}

/// What [`read_bytes`] makes of a file's bytes.
pub fn normalize(bytes: &[u8]) -> Vec<u8> {
    with_unix_line_ends(&decode(bytes))
}

/// Removes the white space around a line, which need not be UTF-8.
pub fn trim(line: &[u8]) -> &[u8] {
    str::from_utf8(line).map_or(line.trim_ascii(), |text| text.trim().as_bytes())
}

fn decode(bytes: &[u8]) -> Vec<u8> {
    match Encoding::for_bom(bytes) {
        None => bytes.to_vec(),
        Some((encoding, _)) if encoding == UTF_8 => without_marks(bytes).to_vec(),
        Some((encoding, _)) => {
            // `echo >> FILE` leaves half a code unit at the end.
            let (text, ..) = encoding.decode(&bytes[..bytes.len() / 2 * 2]);
            without_marks(text.as_bytes()).to_vec()
        }
    }
}

/// A tool that takes a byte-order mark for text saves the file with a second one.
fn without_marks(mut text: &[u8]) -> &[u8] {
    while let Some(rest) = text.strip_prefix("\u{feff}".as_bytes()) {
        text = rest;
    }
    text
}

fn with_unix_line_ends(text: &[u8]) -> Vec<u8> {
    let kept = (0..text.len()).filter(|&at| !text[at..].starts_with(b"\r\n"));
    kept.map(|at| if text[at] == b'\r' { b'\n' } else { text[at] }).collect()
}
