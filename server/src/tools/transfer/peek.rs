//! Reading items with `mg`, so as to leave the server as it was.

use anyhow::Result;

use super::client::Client;
use super::item::{Key, number};

/// memcached subtracts without a sign, so an item that has just expired can have this long left.
const WRAPPED_SECONDS_MIN: u32 = u32::MAX - 3600;

/// What a hit says of its item.
#[derive(Clone, Copy)]
pub struct Metadata {
    pub value_bytes: usize,
    pub flags: u32,
    /// Zero on a server that keeps none.
    pub cas: u64,
    pub seconds_left: Option<u32>,
    /// It is marked as stale, or only holds the place of a value that a client is making.
    pub is_stale: bool,
    won_lease: bool,
}

/// A callback for each piece of each value, with the item's index among the keys and its metadata.
type Take<'a> = &'a mut dyn FnMut(usize, &Metadata, &[u8]);

/// Returns the metadata of each key that is there. Values are read only if there is a `take`.
///
/// Use what `take` was given only if this succeeds, because only the last reply proves that each
/// reply belonged to its request.
pub fn peek(
    client: &mut Client,
    keys: &[&Key],
    mut take: Option<Take<'_>>,
) -> Result<Vec<Option<Metadata>>> {
    let (value_flag, hit) = if take.is_some() { (" v", b"VA ") } else { ("", b"HD ") };
    for (place, key) in keys.iter().enumerate() {
        // `u` leaves the item where it is in the LRU, and does not mark it as fetched.
        let flags = format!("{} u s f c t O{place}{value_flag}\r\n", key.flag());
        client.send(&[b"mg ", &key.word(), flags.as_bytes()])?;
    }
    client.send(&[b"mn\r\n"])?;
    let mut found = Vec::with_capacity(keys.len());
    for place in 0..keys.len() {
        let line = client.line()?;
        // A value that extstore has lost is a miss with no opaque.
        if line == b"EN" || line.starts_with(b"EN ") {
            found.push(None);
            continue;
        }
        let metadata = line.strip_prefix(hit).and_then(|words| parse(words, place));
        let metadata = metadata.ok_or_else(|| client.unexpected(&line))?;
        if let Some(take) = &mut take {
            client.value(metadata.value_bytes, |piece| take(place, &metadata, piece))?;
        }
        found.push(Some(metadata));
    }
    client.expect(b"MN")?;
    return_leases(client, keys, &found)?;
    Ok(found)
}

/// Reading a stale item wins its lease, and later readers are told that a refresh is under way. So
/// the item is marked stale again, or no client would ever refresh it.
fn return_leases(client: &mut Client, keys: &[&Key], found: &[Option<Metadata>]) -> Result<()> {
    let mut leases = 0;
    for (key, metadata) in keys.iter().zip(found) {
        if let Some(Metadata { won_lease: true, cas, .. }) = metadata {
            client.send(&[
                b"md ",
                &key.word(),
                format!("{} I C{cas}\r\n", key.flag()).as_bytes(),
            ])?;
            leases += 1;
        }
    }
    // An item that has changed or gone since has no such lease.
    (0..leases).try_for_each(|_| client.line().map(drop))
}

fn parse(words: &[u8], place: usize) -> Option<Metadata> {
    let flag = |letter: u8| {
        words.split(|&byte| byte == b' ').find_map(|word| word.strip_prefix(&[letter]))
    };
    number(flag(b'O')?).filter(|&opaque: &usize| opaque == place)?;
    let value_bytes = number(flag(b's')?)?;
    let seconds_left = match flag(b't')? {
        b"-1" => None,
        digits => Some(number(digits).map(|n| if n < WRAPPED_SECONDS_MIN { n } else { 0 })?),
    };
    Some(Metadata {
        value_bytes,
        flags: number(flag(b'f')?)?,
        cas: number(flag(b'c')?)?,
        seconds_left,
        is_stale: flag(b'X').is_some() || (flag(b'Z').is_some() && value_bytes == 0),
        won_lease: flag(b'W').is_some(),
    })
}
