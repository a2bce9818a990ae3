//! The server that items go to.

use anyhow::{Context, Result};

use super::client::Client;
use super::item::{Item, Key, UNIX_TIMES, excerpt, now_ms, number};
use super::summary::Summary;
use crate::protocol::item_bytes;

/// How long a reading of the server's clock is relied on.
const CLOCK_AGE_MS_MAX: u64 = 500;
/// A server that cannot write a reply stops reading. A Unix socket's buffer holds only some 200
/// separate writes, however short they are.
const UNANSWERED_MAX: usize = 128;

/// An item that was stored: its place in the batch, and the CAS that it was given.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub place: usize,
    cas: u64,
}

pub struct Target {
    client: Client,
    item_bytes_max: u64,
    /// The server's Unix time, and this host's at that moment.
    clock_seconds: i64,
    clock_read_at_ms: i64,
}

impl Target {
    pub fn new(mut client: Client) -> Result<Self> {
        let settings = client.stats("stats settings")?;
        let item_bytes_max = settings.get("item_size_max").copied().unwrap_or(u64::MAX);
        let mut target = Self { client, item_bytes_max, clock_seconds: 0, clock_read_at_ms: 0 };
        target.read_clock()?;
        Ok(target)
    }

    /// Stores the items whose keys the server lacks, and counts every item in the `summary`.
    pub fn add(&mut self, items: &[&Item], summary: &mut Summary) -> Result<Vec<Receipt>> {
        if now_ms().abs_diff(self.clock_read_at_ms) > CLOCK_AGE_MS_MAX {
            self.read_clock()?;
        }
        let (present, mut unanswered, mut receipts) = (self.has(items)?, Vec::new(), Vec::new());
        for (place, Item { key, flags, expires_at_ms, value }) in items.iter().enumerate() {
            let size_bytes = item_bytes(key.bytes().len(), *flags, value.len() as u64);
            match self.exptime(*expires_at_ms) {
                None => summary.gone += 1,
                Some(_) if present[place] => summary.present += 1,
                Some(_) if size_bytes > self.item_bytes_max => summary.refuse(
                    key.bytes(),
                    format_args!("it is too large; raise the target's -I to {size_bytes} or more"),
                ),
                Some(exptime) => {
                    let rest =
                        format!(" {}{} ME c F{flags} T{exptime}\r\n", value.len(), key.flag());
                    self.client.send(&[b"ms ", &key.word(), rest.as_bytes(), value, b"\r\n"])?;
                    unanswered.push((place, key));
                }
            }
            if unanswered.len() == UNANSWERED_MAX || place + 1 == items.len() {
                for (place, key) in unanswered.drain(..) {
                    receipts.extend(self.outcome(key, summary)?.map(|cas| Receipt { place, cas }));
                }
            }
        }
        Ok(receipts)
    }

    /// Deletes copies, but no value that a client has stored over one since.
    pub fn take_back(&mut self, copies: &[(&Key, Receipt)], summary: &mut Summary) -> Result<()> {
        for (key, Receipt { cas, .. }) in copies {
            let flags = format!("{} C{cas}\r\n", key.flag());
            self.client.send(&[b"md ", &key.word(), flags.as_bytes()])?;
        }
        for _ in copies {
            match &self.client.line()?[..] {
                b"HD" | b"NF" => summary.taken_back += 1,
                b"EX" => summary.present += 1,
                line => return Err(self.client.unexpected(line)),
            }
            summary.copied -= 1;
        }
        Ok(())
    }

    /// Counts the reply to an add, and returns the item's CAS if it was stored.
    fn outcome(&mut self, key: &Key, summary: &mut Summary) -> Result<Option<u64>> {
        let line = self.client.line()?;
        let cas = line.strip_prefix(b"HD c").and_then(number);
        if cas.is_some() {
            summary.copied += 1;
        } else if line.starts_with(b"NS") {
            summary.present += 1;
        } else if line.starts_with(b"SERVER_ERROR ") {
            summary.refuse(key.bytes(), format_args!("the target answered {}", excerpt(&line)));
        } else {
            return Err(self.client.unexpected(&line));
        }
        Ok(cas)
    }

    /// Whether each key is there. An `ms` that finds no room deletes the key's value, even as an
    /// add, so it is not sent for those that are. `me` takes no lease and counts no miss.
    fn has(&mut self, items: &[&Item]) -> Result<Vec<bool>> {
        for Item { key, .. } in items {
            self.client.send(&[b"me ", &key.word(), key.flag().as_bytes(), b"\r\n"])?;
        }
        let answer = |Item { key, .. }: &&Item| {
            let line = self.client.line()?;
            let Some(echo) = line.strip_prefix(b"ME ") else {
                return if line == b"EN" { Ok(false) } else { Err(self.client.unexpected(&line)) };
            };
            // memcached echoes a key that the binary protocol stored as it is, line ends and all.
            if !echo.starts_with(&key.word()) {
                for _ in memchr::memchr_iter(b'\n', key.bytes()) {
                    self.client.line()?;
                }
            }
            Ok(true)
        };
        items.iter().map(answer).collect()
    }

    /// An expiry as a Unix time by the server's own clock, which neither a delay on the way nor a
    /// difference between the clocks can put off. None if it has passed.
    fn exptime(&self, expires_at_ms: Option<i64>) -> Option<i64> {
        let Some(expires_at_ms) = expires_at_ms else { return Some(0) };
        let seconds_left = (expires_at_ms - self.clock_read_at_ms + 500) / 1000;
        (seconds_left > 0).then(|| (self.clock_seconds + seconds_left).min(*UNIX_TIMES.end()))
    }

    fn read_clock(&mut self) -> Result<()> {
        let time = self.client.stats("stats")?.get("time").map(|&seconds| seconds as i64);
        self.clock_read_at_ms = now_ms();
        self.clock_seconds = time.filter(|time| UNIX_TIMES.contains(time)).with_context(|| {
            format!("{} gives no usable time in its stats; set its clock", self.client.address())
        })?;
        Ok(())
    }
}
