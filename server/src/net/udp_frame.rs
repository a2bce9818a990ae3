//! memcached's UDP frame header: four big-endian numbers of 16 bits.
//!
//! ```text
//! request id │ this datagram's number │ datagrams in the message │ 0
//! ```

const HEADER_BYTES: usize = 8;
/// memaslap finds a datagram's place in a reply by taking all before it to be 1,400 bytes.
const PAYLOAD_BYTES: usize = 1400 - HEADER_BYTES;

/// A request's id and its bytes. As in memcached, one that is empty or has several datagrams is
/// not answered.
pub fn request(datagram: &[u8]) -> Option<(u16, &[u8])> {
    match datagram.split_first_chunk::<HEADER_BYTES>()? {
        (&[high, low, _, _, 0, 1, _, _], bytes) if !bytes.is_empty() => {
            Some((u16::from_be_bytes([high, low]), bytes))
        }
        _ => None,
    }
}

/// The header and the payload of one of a reply's datagrams, if it has that many.
pub fn reply(id: u16, bytes: &[u8], number: u16) -> Option<([u8; HEADER_BYTES], &[u8])> {
    let mut payloads = bytes.chunks(PAYLOAD_BYTES);
    let count = u16::try_from(payloads.len()).ok()?;
    let fields = [id, number, count, 0].map(u16::to_be_bytes);
    Some((std::array::from_fn(|at| fields[at / 2][at % 2]), payloads.nth(number.into())?))
}
