//! What must hold of every parser, whatever a client sends.

// The server has no library, and this folder uses nothing else of it.
#[path = "../../server/src/protocol/mod.rs"]
pub mod protocol;
mod request;

use protocol::Parsed;

/// No parser may have a connection buffer more than the longest line, or a value that is not
/// streamed, with some room to spare.
const BUFFERED_BYTES_MAX: usize = (2 << 20) + (128 << 10);
/// The least, the default and the greatest `-I`.
const ITEM_LIMITS: [u64; 3] = [1 << 10, 1 << 20, 1 << 30];
/// Parsers keep no state, so a long run of requests would only slow the fuzzer.
const REQUESTS_MAX: usize = 4;

type Parser = fn(&[u8], u64) -> Parsed;

/// What a client sends, and how it arrives.
pub struct Case {
    stream: Vec<u8>,
    item_bytes_max: u64,
    /// Where each request is cut, in 256ths of its length.
    cut: u8,
}

impl Case {
    /// The first four bytes are settings, and the rest is the stream.
    pub fn new(input: &[u8]) -> Option<Self> {
        let (&[limit, cut, place, stretch], stream) = input.split_first_chunk()?;
        let mut stream = stream.to_vec();
        // The limits on lines and values lie far beyond the inputs that a fuzzer tries. Few
        // settings stretch one, as long inputs are slow.
        if let (240.., Some(&byte)) = (stretch, stream.get(usize::from(place))) {
            let (front, back) = stream.split_at(place.into());
            stream = [front, &vec![byte; 4 << (stretch - 240)], back].concat();
        }
        let item_bytes_max = ITEM_LIMITS[usize::from(limit) % ITEM_LIMITS.len()];
        Some(Self { stream, item_bytes_max, cut })
    }

    /// Spares the fuzzer from finding how a request starts.
    pub fn prepend(&mut self, start: &[u8]) {
        self.stream = [start, &self.stream].concat();
    }

    /// Parses one request after another, and panics if the parser misbehaves.
    pub fn check(&self, parse: Parser) {
        let mut rest = &self.stream[..];
        for _ in 0..REQUESTS_MAX {
            let Some(len) = self.check_first(parse, rest) else { return };
            rest = &rest[len..];
        }
    }

    /// Returns the length of the first request, if it is whole.
    fn check_first(&self, parse: Parser, input: &[u8]) -> Option<usize> {
        let whole = parse(input, self.item_bytes_max);
        let request_len = match whole {
            Parsed::Request { request, len, skip } => {
                assert!((1..=input.len()).contains(&len), "{whole:?}");
                request::check(&request, &input[..len], skip, self.item_bytes_max);
                assert_eq!(parse(&input[..len], self.item_bytes_max), whole, "what follows counts");
                Some(len)
            }
            Parsed::Partial { len } => {
                assert!((input.len() + 1..=BUFFERED_BYTES_MAX).contains(&len), "{whole:?}");
                None
            }
            Parsed::Unrecoverable => None,
        };

        // However the network cuts the input, a parser waits or comes to the same result. If it
        // waited for more than the request holds, the client would hang.
        let len = request_len.unwrap_or(input.len());
        for cut in [len * usize::from(self.cut) / 256, len.saturating_sub(1)] {
            match parse(&input[..cut], self.item_bytes_max) {
                Parsed::Partial { len: awaited } => {
                    let most = request_len.unwrap_or(BUFFERED_BYTES_MAX);
                    assert!((cut + 1..=most).contains(&awaited), "{awaited} at {cut}: {whole:?}");
                }
                early => assert_eq!(early, whole, "cut at {cut}"),
            }
        }
        request_len
    }
}
