//! Reading items with `mg`, so as to leave the server as it was.

use anyhow::Result;

use super::item::{Key, number};
use super::link::Link;

/// memcached subtracts without a sign, so an item that has just expired can have this long left.
const WRAPPED_SECONDS_MIN: u32 = u32::MAX - 3600;

/// What a hit says of its item.
#[derive(Clone, Copy)]
pub struct Facts {
    pub value_bytes: usize,
    pub flags: u32,
    /// Zero on a server that keeps none.
    pub cas: u64,
    pub seconds_left: Option<u32>,
    /// It is marked as stale, or only holds the place of a value that a client is making.
    pub is_stale: bool,
    won_lease: bool,
}

/// Is given each piece of each value, with its item's place among the keys and its facts.
type Take<'a> = &'a mut dyn FnMut(usize, &Facts, &[u8]);

/// Returns the facts of each key that is there. Values are read only if there is a `take`.
///
/// Nothing may be believed unless this succeeds: only the last reply shows that all were in step.
pub fn peek(
    link: &mut Link,
    keys: &[&Key],
    mut take: Option<Take<'_>>,
) -> Result<Vec<Option<Facts>>> {
    let (value_flag, hit) = if take.is_some() { (" v", b"VA ") } else { ("", b"HD ") };
    for (place, key) in keys.iter().enumerate() {
        // `u` leaves the item where it is in the LRU, and does not mark it as fetched.
        let flags = format!("{} u s f c t O{place}{value_flag}\r\n", key.flag());
        link.send(&[b"mg ", &key.word(), flags.as_bytes()])?;
    }
    link.send(&[b"mn\r\n"])?;
    let mut found = Vec::with_capacity(keys.len());
    for place in 0..keys.len() {
        let line = link.line()?;
        // A value that extstore has lost is a miss with no opaque.
        if line == b"EN" || line.starts_with(b"EN ") {
            found.push(None);
            continue;
        }
        let facts = line.strip_prefix(hit).and_then(|words| parse(words, place));
        let facts = facts.ok_or_else(|| link.unexpected(&line))?;
        if let Some(take) = &mut take {
            link.value(facts.value_bytes, |piece| take(place, &facts, piece))?;
        }
        found.push(Some(facts));
    }
    link.expect(b"MN")?;
    return_leases(link, keys, &found)?;
    Ok(found)
}

/// The first reader of a stale item is told to refresh it, and later ones that this is in hand. So
/// the item is marked stale anew, or no client would ever refresh it.
fn return_leases(link: &mut Link, keys: &[&Key], found: &[Option<Facts>]) -> Result<()> {
    let mut leases = 0;
    for (key, facts) in keys.iter().zip(found) {
        if let Some(Facts { won_lease: true, cas, .. }) = facts {
            link.send(&[b"md ", &key.word(), format!("{} I C{cas}\r\n", key.flag()).as_bytes()])?;
            leases += 1;
        }
    }
    // An item that has changed or gone since has no such lease.
    (0..leases).try_for_each(|_| link.line().map(drop))
}

fn parse(words: &[u8], place: usize) -> Option<Facts> {
    let flag = |letter: u8| {
        words.split(|&byte| byte == b' ').find_map(|word| word.strip_prefix(&[letter]))
    };
    number(flag(b'O')?).filter(|&opaque: &usize| opaque == place)?;
    let value_bytes = number(flag(b's')?)?;
    let seconds_left = match flag(b't')? {
        b"-1" => None,
        digits => Some(number(digits).map(|n| if n < WRAPPED_SECONDS_MIN { n } else { 0 })?),
    };
    Some(Facts {
        value_bytes,
        flags: number(flag(b'f')?)?,
        cas: number(flag(b'c')?)?,
        seconds_left,
        is_stale: flag(b'X').is_some() || (flag(b'Z').is_some() && value_bytes == 0),
        won_lease: flag(b'W').is_some(),
    })
}
