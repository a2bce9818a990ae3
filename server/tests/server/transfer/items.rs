//! Items of every kind, to store and to look for.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::support::{Client, noise};

pub const DAY: i64 = 24 * 60 * 60;
pub const COUNT: usize = 1010;

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64
}

struct Item {
    /// The key as a meta command has it, and the flag that it needs.
    key: (Vec<u8>, &'static str),
    flags: u32,
    /// Seconds, or -1 for no expiry.
    life: i64,
    value: Vec<u8>,
}

fn assortment() -> Vec<Item> {
    let plain = |key: &[u8]| (key.to_vec(), "");
    let encoded = |key: &[u8]| (STANDARD.encode(key).into_bytes(), "b");
    let special = [
        (plain(b"empty"), 0, -1, Vec::new()),
        (plain(b"requests"), u32::MAX, 100, b"\r\nflush_all\r\nEND\r\n".to_vec()),
        (plain(b"month"), 1, 30 * DAY, noise(1, 70_000)),
        (plain(b"year"), 2, 365 * DAY, noise(2, 1_000_000)),
        (plain(b"\x10\x1d\xff\t%41+\rkey"), 3, -1, noise(3, 9)),
        (plain(&[0x90; 250]), 4, 1000, noise(4, 9)),
        (plain(b"noreply"), 5, -1, noise(5, 9)),
        (plain(b"return\r"), 6, -1, noise(6, 9)),
        (encoded(b"a b\r\nflush_all\r\n\0"), 7, 1000, noise(7, 9)),
        (encoded(&[0; 186]), 8, -1, noise(8, 9)),
    ];
    let common = (special.len()..COUNT)
        .map(|n| (plain(format!("k{n}").as_bytes()), n as u32, -1, noise(n as u64, n)));
    let all = special.into_iter().chain(common);
    all.map(|(key, flags, life, value)| Item { key, flags, life, value }).collect()
}

/// Stores `COUNT` items, and returns when that was.
pub fn store(client: &mut Client) -> i64 {
    let (stored_at, mut requests) = (now(), Vec::new());
    for Item { key: (key, base64), flags, life, value } in assortment() {
        let exptime = if life > 30 * DAY { stored_at + life } else { life.max(0) };
        let rest = format!(" {} {base64} q F{flags} T{exptime}\r\n", value.len());
        requests.extend([b"ms ", &key[..], rest.as_bytes(), &value, b"\r\n"].concat());
    }
    client.send(requests);
    assert_eq!(client.ask("mn"), "MN");
    stored_at
}

/// Checks that a server has those items and no others.
pub fn verify(client: &mut Client, stored_at: i64) {
    for Item { key: (key, base64), flags, life, value } in assortment() {
        client.send([b"mg ", &key[..], format!(" {base64} v f t\r\n").as_bytes()].concat());
        let (line, name) = (client.line(), key.escape_ascii());
        let left = line.strip_prefix(&format!("VA {} f{flags} t", value.len()));
        let left: i64 = left.unwrap_or_else(|| panic!("{name}: {line}")).parse().unwrap();
        let allowed = if life < 0 { -1..=-1 } else { life - (now() - stored_at) - 5..=life + 2 };
        assert!(allowed.contains(&left), "{name} has {left} s left of {life}");
        assert!(client.bytes(value.len()) == value && client.line().is_empty(), "{name}");
    }
    assert_eq!(client.stat("curr_items"), COUNT as u64);
}
