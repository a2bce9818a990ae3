//! What the server takes for granted of a request that a parser has handed it.

use windrow_engine::KEY_BYTES_MAX;
use windrow_engine::nonblocking::INLINE_BYTES_MAX;

use crate::protocol::{
    Command, Dialect, Metadata, Payload, Reply, Request, Span, Storage, item_bytes,
};

/// `bytes` are exactly the request's, so a span that leaves them panics.
pub fn check(request: &Request, bytes: &[u8], skip: usize, item_bytes_max: u64) {
    let mut bytes = bytes.to_vec();
    request.decode_key(&mut bytes);
    if let Some(key) = request.command.key() {
        assert!((1..=KEY_BYTES_MAX).contains(&key.of(&bytes).len()), "{request:?}");
    }
    match request.command {
        Command::GetMany { keys, .. } => {
            let mut keys = keys.of(&bytes).split(|&byte| byte == b' ');
            assert!(keys.all(|key| key.len() <= KEY_BYTES_MAX));
        }
        Command::Login(login) => _ = login.parts(&bytes),
        Command::Stats(arguments) => assert!(end(arguments) <= bytes.len()),
        Command::Store(storage) => check_value(request, &storage, &bytes, skip, item_bytes_max),
        _ => {}
    }
    if let Command::Malformed(_) = request.command {
        check_refusal(request, &bytes, skip);
    }
    if !matches!(request.command, Command::Store(_) | Command::Login(_) | Command::Malformed(_)) {
        assert_eq!(skip, 0, "{request:?}");
    }
    check_replies(request, &bytes);
}

fn check_value(request: &Request, storage: &Storage, bytes: &[u8], skip: usize, limit: u64) {
    let Storage { key, flags, payload, .. } = *storage;
    let fits = item_bytes(key.len as usize, flags, payload.size_bytes()) <= limit;
    match payload {
        Payload::Inline(value) => {
            assert!(fits && skip == 0 && value.len as usize <= INLINE_BYTES_MAX);
            assert!(end(key) <= value.start as usize);
            assert_eq!(&bytes[end(value)..], request.value_end());
        }
        Payload::Streamed(len) => assert!(fits && skip == 0 && len as usize > INLINE_BYTES_MAX),
        Payload::TooLarge(len) => {
            assert!(!fits);
            assert_eq!(skip, len as usize + request.value_end().len());
        }
    }
}

/// A connection that goes on after a refused storage command must pass over exactly the value that
/// the command declares.
fn check_refusal(request: &Request, bytes: &[u8], skip: usize) {
    if let Dialect::Binary { .. } = request.dialect {
        let body_bytes = u32::from_be_bytes(*bytes[8..].first_chunk().unwrap());
        return assert_eq!(bytes.len() + skip, 24 + body_bytes as usize);
    }
    let line = bytes.split_inclusive(|&byte| byte == b'\n').next().unwrap();
    let text = String::from_utf8_lossy(&line[..line.len() - 1]);
    let text = text.strip_suffix('\r').unwrap_or(&text).to_ascii_lowercase();
    let words: Vec<_> = text.split(' ').filter(|word| !word.is_empty()).collect();
    let length = match words[..] {
        ["set" | "add" | "replace" | "append" | "prepend" | "cas", _, _, _, length, ..]
        | ["ms", _, length, ..] => length,
        _ => "",
    };
    // memcached reads a bare sign as zero.
    let declared_bytes = Some(if length == "-" { "0" } else { length })
        .filter(|length| length.len() <= 11 && !length.starts_with('+'))
        .and_then(|length| usize::try_from(length.parse::<i32>().ok()?).ok())
        .map(|value_bytes| value_bytes + 2)
        .filter(|&with_end| with_end <= i32::MAX as usize);
    assert_eq!(bytes.len() + skip, line.len() + declared_bytes.unwrap_or(0), "{request:?}");
}

/// Replies echo parts of the request, and those must not be able to break their framing.
fn check_replies(request: &Request, bytes: &[u8]) {
    let metadata = Metadata::default();
    let replies: &[Reply] = match request.command {
        Command::Get { .. } | Command::Describe { .. } => {
            &[Reply::Hit { metadata, value_follows: false }, Reply::Miss]
        }
        Command::Store(_) => &[Reply::Stored(metadata), Reply::NotStored, Reply::Exists],
        Command::Arithmetic(_) => &[Reply::Number { number: 7, metadata }, Reply::NotFound],
        Command::Delete(_) => &[Reply::Deleted, Reply::NotFound],
        Command::Malformed(fault) | Command::Unframed(fault) => &[Reply::Fault(fault)],
        _ => &[],
    };
    for &reply in replies {
        let mut out = Vec::new();
        request.write_reply(&mut out, bytes, reply);
        match request.dialect {
            Dialect::Text { noreply: true, .. } => assert_eq!(out, []),
            _ if out.is_empty() => {}
            Dialect::Binary { .. } => {
                let body_bytes = u32::from_be_bytes(*out[8..].first_chunk().unwrap());
                assert_eq!(out.len(), 24 + body_bytes as usize);
                // The opcode and the opaque.
                assert_eq!((out[1], &out[12..16]), (bytes[1], &bytes[12..16]));
            }
            Dialect::Text { .. } | Dialect::Meta { .. } => {
                let lines = out.iter().filter(|&&byte| byte == b'\n').count();
                assert_eq!(lines, if out.starts_with(b"VA ") { 2 } else { 1 });
                assert!(out.ends_with(b"\r\n"));
            }
        }
    }
}

fn end(span: Span) -> usize {
    span.start as usize + span.len as usize
}
