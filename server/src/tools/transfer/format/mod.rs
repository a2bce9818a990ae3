//! A dump: requests that a server can be sent as they are, and answers with silence.
//!
//! ```text
//! mg ~dump q Owindrow-dump-1                   the header, with the format's version
//! add KEY FLAGS EXPIRY BYTES noreply           an item, or for a key that is not one word:
//! VALUE                                          ms BASE64 BYTES b ME q FFLAGS TEXPIRY
//! mg ~dump q O5c1e0b7a9d3f2e48                 its checksum
//! mg ~dump q Oend-1                            the trailer, with the count of items
//! quit
//! ```
//!
//! The protocol has no comments, so a note is the opaque of a quiet get that misses. Lines end in
//! CR LF. An expiry is a Unix time, or 0 for never.
//!
//! memcached-tool writes only `add KEY FLAGS EXPIRY BYTES` and the value, for each item.

mod input;
mod read;
mod write;

use aws_lc_rs::digest::{Context, SHA256};
pub use read::Reader;
pub use write::Writer;

const NOTE: &str = "mg ~dump q O";
const HEADER: &str = "windrow-dump-";
const VERSION: u32 = 1;
const TRAILER: &str = "end-";
/// Has the server close the connection, which tells `nc` that all has been stored.
const LAST_LINE: &str = "quit";

/// The first 8 bytes of the SHA-256 of the checksum before, an item's line without its end, and its
/// value. The chain starts from zeros, and shows up items that are missing or out of order.
#[derive(Default)]
struct Checksum([u8; 8]);

impl Checksum {
    /// The note that follows the next item.
    fn next_note(&mut self, line: &[u8], value: &[u8]) -> String {
        let mut digest = Context::new(&SHA256);
        [&self.0, line, value].into_iter().for_each(|part| digest.update(part));
        self.0.copy_from_slice(&digest.finish().as_ref()[..8]);
        format!("{NOTE}{:016x}", u64::from_be_bytes(self.0))
    }
}
