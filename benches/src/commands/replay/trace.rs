//! Reading a trace: a list of keys in the order in which they were asked for.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::io::{IsTerminal, Read, stdin};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

const FILE_BYTES_MAX: u64 = 1 << 30;
const KEY_BYTES_MAX: usize = 250;
/// How each kind of compressed file starts.
const COMPRESSORS: [(&str, &[u8]); 4] = [
    ("xz", b"\xfd7zXZ\0"),
    ("gzip", b"\x1f\x8b\x08"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("bzip2", b"BZh91AY&SY"),
];

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum Format {
    /// One key a line
    Text,
    /// Big-endian 32-bit keys, with nothing between them
    Be32,
}

/// Keys are numbered from 0 in the order in which they first appear.
#[derive(Debug, PartialEq)]
pub(super) struct Trace {
    pub requests: Arc<[u32]>,
    pub distinct_keys: u32,
}

impl Trace {
    /// Takes the first `requests_max` keys of a file, or of standard input if the path is `-`.
    pub fn read(path: &Path, format: Format, requests_max: usize) -> Result<Self> {
        let read = || {
            let source: Box<dyn Read> = if path == Path::new("-") {
                ensure!(!stdin().is_terminal(), "standard input is a terminal; pipe a trace in");
                Box::new(stdin())
            } else {
                Box::new(File::open(path)?)
            };
            let mut bytes = Vec::new();
            source.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= FILE_BYTES_MAX, "it is over 1 GiB; cut it with `head`");
            Self::parse(&bytes, format, requests_max)
        };
        read().with_context(|| format!("cannot read the trace {}", path.display()))
    }

    fn parse(bytes: &[u8], format: Format, requests_max: usize) -> Result<Self> {
        if let Some((program, _)) = COMPRESSORS.iter().find(|(_, magic)| bytes.starts_with(magic)) {
            bail!("it is compressed; pipe it in with `{program} -dc`, and name the trace `-`");
        }
        match format {
            Format::Text => Self::number(lines(&without_bom(bytes)?).take(requests_max)),
            Format::Be32 => {
                let (keys, rest) = bytes.as_chunks::<4>();
                ensure!(
                    rest.is_empty(),
                    "its {} bytes are not a whole number of 32-bit keys; check --format",
                    bytes.len()
                );
                Self::number(keys.iter().map(Ok).take(requests_max))
            }
        }
    }

    fn number<K: Eq + Hash>(keys: impl Iterator<Item = Result<K>>) -> Result<Self> {
        let mut numbers = HashMap::new();
        let number = |key: Result<K>| {
            let next = numbers.len() as u32;
            Ok(*numbers.entry(key?).or_insert(next))
        };
        let requests: Arc<[u32]> = keys.map(number).collect::<Result<_>>()?;
        ensure!(!requests.is_empty(), "it holds no keys");
        Ok(Self { requests, distinct_keys: numbers.len() as u32 })
    }
}

/// Text that is marked as UTF-16 becomes UTF-8.
fn without_bom(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    let (rest, decode): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => return Ok(rest.into()),
    };
    let (units, odd) = rest.as_chunks::<2>();
    let text = char::decode_utf16(units.iter().copied().map(decode)).collect::<Result<String, _>>();
    let text = text.ok().filter(|_| odd.is_empty());
    Ok(text.context("it is marked as UTF-16, but is not; check --format")?.into_bytes().into())
}

/// Each line that is not blank, without the space around it.
fn lines(text: &[u8]) -> impl Iterator<Item = Result<&[u8]>> {
    let ending = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines = text.split(move |&byte| byte == ending).map(<[u8]>::trim_ascii).zip(1u32..);
    lines.filter(|(key, _)| !key.is_empty()).map(|(key, line)| {
        ensure!(
            !key.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t'),
            "line {line} is not text; for a binary trace, give --format be32"
        );
        ensure!(
            key.len() <= KEY_BYTES_MAX && !key.iter().any(u8::is_ascii_whitespace),
            "line {line} is not one key of up to {KEY_BYTES_MAX} bytes; keep only the keys' column"
        );
        Ok(key)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_a_trace_gives_the_same_keys() {
        let expected = Trace { requests: [0, 1, 0, 2].into(), distinct_keys: 3 };
        let windows = "\u{feff}a\r\né\r\na\r\nc\r\n";
        let texts: [Vec<u8>; 6] = [
            "a\né\na\nc".into(),
            "a\ré\ra\rc\r".into(),
            "\n a\t\né\n\na \nc\n\n".into(),
            windows.into(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for text in texts {
            assert_eq!(Trace::parse(&text, Format::Text, usize::MAX).unwrap(), expected);
        }
        let binary = [7, u32::MAX, 7, 0, 9].map(u32::to_be_bytes).concat();
        assert_eq!(Trace::parse(&binary, Format::Be32, 4).unwrap(), expected);
    }

    #[test]
    fn a_bad_trace_is_refused_with_the_cause() {
        let cases: [(&[u8], _, _); 8] = [
            (b"\r\n", Format::Text, "no keys"),
            (b"", Format::Be32, "no keys"),
            (b"\0\0\0\x01", Format::Text, "--format be32"),
            (b"a\n\n17 get b\n", Format::Text, "line 3 is not one key"),
            (&[b'k'; KEY_BYTES_MAX + 1], Format::Text, "line 1 is not one key"),
            (b"\xff\xfea", Format::Text, "UTF-16"),
            (b"\0\0\0\x01\0", Format::Be32, "5 bytes"),
            (b"\xfd7zXZ\0\0\x04", Format::Be32, "xz -dc"),
        ];
        for (bytes, format, cause) in cases {
            let error = Trace::parse(bytes, format, usize::MAX).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
