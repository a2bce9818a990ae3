//! The server that items come from.

use std::collections::VecDeque;

use anyhow::Result;
use windrow_engine::VALUE_BYTES_MAX;

use super::batch::{Capacity, ITEMS_MAX};
use super::client::Client;
use super::item::{Item, now_ms};
use super::listing::{Listed, Listing};
use super::peek::{Metadata, peek};
use super::summary::Summary;

/// Values can grow after they are listed. Those that come once a batch holds this much are read
/// again in the next.
const HELD_BYTES_MAX: usize = 16 << 20;
/// Two readings of one expiry can differ by this much, as servers count whole seconds.
const ROUNDING_MS: i64 = 2000;

/// An item, and which version of it this is.
pub struct Read {
    pub item: Item,
    cas: u64,
}

pub struct Source {
    client: Client,
    listing: Listing,
    /// Keys that have left the listing and are yet to be read. At most a batch of them.
    upcoming: VecDeque<Listed>,
    /// For an item in extstore, memcached lists the size of its stub.
    lists_true_sizes: bool,
}

impl Source {
    pub fn list(mut client: Client, summary: &mut Summary) -> Result<Self> {
        let stats = client.stats("stats")?;
        let lists_true_sizes =
            stats.contains_key("index_capacity") || !stats.contains_key("extstore_limit_maxbytes");
        let listing = Listing::take(&mut client, summary)?;
        Ok(Self { client, listing, upcoming: VecDeque::new(), lists_true_sizes })
    }

    pub fn keys_left(&self) -> u64 {
        self.listing.keys_left() + self.upcoming.len() as u64
    }

    /// Reads the next batch, and counts the keys that yield no item in the `summary`.
    pub fn read(&mut self, capacity: Capacity, summary: &mut Summary) -> Result<Vec<Read>> {
        let batch = self.next_keys(capacity)?;
        let (mut values, mut held_bytes) = (vec![None; batch.len()], 0);
        let mut hold = |place: usize, metadata: &Metadata, piece: &[u8]| {
            let value: &mut Option<Vec<u8>> = &mut values[place];
            if value.is_none() && held_bytes < HELD_BYTES_MAX && !is_too_large(metadata) {
                *value = Some(Vec::with_capacity(metadata.value_bytes));
                held_bytes += metadata.value_bytes;
            }
            value.iter_mut().for_each(|value| value.extend_from_slice(piece));
        };
        // The time left is counted from before the request, so that delays only shorten a life.
        let asked_at_ms = now_ms();
        let keys: Vec<_> = batch.iter().map(|listed| &listed.key).collect();
        let found = peek(&mut self.client, &keys, Some(&mut hold))?;

        let mut items = Vec::with_capacity(batch.len());
        for ((Listed { key, .. }, metadata), value) in batch.into_iter().zip(found).zip(values) {
            match metadata {
                None | Some(Metadata { seconds_left: Some(0), .. }) => summary.gone += 1,
                Some(metadata) if metadata.is_stale => summary.stale += 1,
                Some(metadata) if is_too_large(&metadata) => {
                    summary.refuse(key.bytes(), "its value is over 512 MiB");
                }
                Some(metadata) if value.is_none() && metadata.value_bytes > 0 => {
                    self.upcoming.push_back(Listed { key, size_bytes: metadata.value_bytes });
                }
                Some(metadata @ Metadata { flags, cas, .. }) => {
                    let (expires_at_ms, value) =
                        (expiry_ms(&metadata, asked_at_ms), value.unwrap_or_default());
                    items.push(Read { item: Item { key, flags, expires_at_ms, value }, cas });
                }
            }
        }
        Ok(items)
    }

    /// Whether the server still has each item as it was read.
    pub fn confirm(&mut self, reads: &[&Read]) -> Result<Vec<bool>> {
        // Without CAS values, the bytes must be compared. These are the bytes that have yet to
        // match.
        let mut unmatched: Vec<_> = reads.iter().map(|read| Some(&read.item.value[..])).collect();
        let mut compare = |place: usize, _: &Metadata, piece: &[u8]| {
            unmatched[place] = unmatched[place].and_then(|rest| rest.strip_prefix(piece));
        };
        let by_value = reads.iter().any(|read| read.cas == 0);
        let keys: Vec<_> = reads.iter().map(|read| &read.item.key).collect();
        let found =
            peek(&mut self.client, &keys, if by_value { Some(&mut compare) } else { None })?;

        let answered_at_ms = now_ms();
        let is_same = |Read { item, cas }: &Read, now: Metadata| {
            // A touch shortens a life without a new CAS.
            let lasts = expiry_ms(&now, answered_at_ms).is_none_or(|end_ms| {
                item.expires_at_ms.is_some_and(|copy_ms| copy_ms <= end_ms + ROUNDING_MS)
            });
            let version = (now.cas, now.flags, now.value_bytes);
            version == (*cas, item.flags, item.value.len()) && lasts && !now.is_stale
        };
        let verdicts = reads.iter().zip(found).zip(unmatched).map(|((read, now), unmatched)| {
            unmatched.is_some() && now.is_some_and(|now| is_same(read, now))
        });
        Ok(verdicts.collect())
    }

    fn next_keys(&mut self, mut capacity: Capacity) -> Result<Vec<Listed>> {
        if self.upcoming.is_empty() {
            self.look_ahead()?;
        }
        let mut batch = Vec::new();
        while capacity.is_left()
            && let Some(listed) = self.upcoming.pop_front()
        {
            capacity.take(&listed.key, listed.size_bytes);
            batch.push(listed);
        }
        Ok(batch)
    }

    fn look_ahead(&mut self) -> Result<()> {
        let mut capacity = Capacity::new(ITEMS_MAX);
        while capacity.is_left()
            && let Some(listed) = self.listing.next()?
        {
            capacity.take(&listed.key, 0);
            self.upcoming.push_back(listed);
        }
        // extstore evicts items from RAM to make room for the values in flight, so their sizes
        // must be known before they are asked for.
        if !self.lists_true_sizes {
            let keys: Vec<_> = self.upcoming.iter().map(|listed| &listed.key).collect();
            let found = peek(&mut self.client, &keys, None)?;
            for (listed, metadata) in self.upcoming.iter_mut().zip(found) {
                listed.size_bytes = metadata.map_or(0, |metadata| metadata.value_bytes);
            }
        }
        Ok(())
    }
}

fn is_too_large(metadata: &Metadata) -> bool {
    metadata.value_bytes as u64 > VALUE_BYTES_MAX
}

fn expiry_ms(metadata: &Metadata, from_ms: i64) -> Option<i64> {
    metadata.seconds_left.map(|seconds| from_ms + i64::from(seconds) * 1000)
}
