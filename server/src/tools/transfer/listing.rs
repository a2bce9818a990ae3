//! All of a server's keys, kept in a scratch file.
//!
//! memcached's `metadump all` walks its LRU lists, and misses items that move or are in use.
//! `metadump hash` walks its hash table and misses none, but holds a bucket's lock while it waits
//! for the reader, which stalls the clients that need that lock. So the listing is taken whole, as
//! fast as it comes, before any value is asked for.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode;

use super::client::Client;
use super::files;
use super::item::{Key, excerpt, number};
use super::summary::Summary;
use crate::tools::progress::counter;

/// memcached has one crawler, which it also uses to free expired items.
const BUSY_TIMEOUT: Duration = Duration::from_secs(600);
const BUSY_PAUSE: Duration = Duration::from_millis(250);

pub struct Listed {
    pub key: Key,
    /// About the value's size, when it was last seen.
    pub size_bytes: usize,
}

pub struct Listing {
    /// For each key its length in one byte, its item's size in four, and its bytes.
    file: BufReader<File>,
    keys_left: u64,
}

impl Listing {
    pub fn take(client: &mut Client, summary: &mut Summary) -> Result<Self> {
        let mut file = BufWriter::new(files::scratch().with_context(scratch_fault)?);
        let (mut line, mut keys) = (start(client)?, 0);
        let bar = counter("listing keys", None);
        while line != b"END" {
            let Some((key, size_bytes)) = parse(&line) else {
                bail!("the listing of {} broke off with {}", client.address(), excerpt(&line));
            };
            if Key::new(&key).is_some() {
                let record = [&[key.len() as u8][..], &size_bytes.to_le_bytes(), &key].concat();
                file.write_all(&record).with_context(scratch_fault)?;
                keys += 1;
            } else {
                summary.refuse(&key, "only the binary protocol can spell this key");
            }
            bar.inc(1);
            line = client.line().with_context(|| {
                format!("the listing was cut short after {keys} keys; run it again")
            })?;
        }
        let rewound = file.rewind().and_then(|()| Ok(file.into_inner()?));
        Ok(Self { file: BufReader::new(rewound.with_context(scratch_fault)?), keys_left: keys })
    }

    pub fn keys_left(&self) -> u64 {
        self.keys_left
    }

    pub fn next(&mut self) -> Result<Option<Listed>> {
        if self.keys_left == 0 {
            return Ok(None);
        }
        self.keys_left -= 1;
        self.read_record().map(Some).with_context(scratch_fault)
    }

    fn read_record(&mut self) -> io::Result<Listed> {
        let mut head = [0; 5];
        self.file.read_exact(&mut head)?;
        let [key_bytes, size @ ..] = head;
        let mut key = vec![0; key_bytes.into()];
        self.file.read_exact(&mut key)?;
        let key = Key::new(&key).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Listed { key, size_bytes: u32::from_le_bytes(size) as usize })
    }
}

/// Asks until the server is free to list, and returns the listing's first line.
fn start(client: &mut Client) -> Result<Vec<u8>> {
    let mut busy_since = None;
    loop {
        let mut line = client.ask("lru_crawler metadump hash")?;
        if line == b"OK" {
            line = client.line()?;
        }
        if line == b"END" || line.starts_with(b"key=") {
            return Ok(line);
        }
        let address = client.address();
        // The second is what newer servers say while their hash table grows.
        ensure!(
            line.starts_with(b"BUSY") || line.starts_with(b"ERROR locked"),
            "{address} does not list its keys, and answered {}; it must run without -X and \
             -o no_lru_crawler, and not be a proxy",
            excerpt(&line)
        );
        let since = busy_since.get_or_insert_with(|| {
            tracing::info!("waiting for the crawler of {address}, which is busy");
            Instant::now()
        });
        ensure!(
            since.elapsed() < BUSY_TIMEOUT,
            "the crawler of {address} stayed busy for {} s; stop any other listing, and try again",
            BUSY_TIMEOUT.as_secs()
        );
        std::thread::sleep(BUSY_PAUSE);
    }
}

/// The key and the size of a line such as `key=a%2Fb exp=-1 size=67`.
fn parse(line: &[u8]) -> Option<(Vec<u8>, u32)> {
    let mut words = line.split(|&byte| byte == b' ');
    let encoded = words.next()?.strip_prefix(b"key=")?;
    let key: Vec<u8> = percent_decode(encoded).collect();
    // The decoder passes a malformed escape through, which would name another key.
    if key.len() + 2 * memchr::memchr_iter(b'%', encoded).count() != encoded.len() {
        return None;
    }
    Some((key, words.find_map(|word| number(word.strip_prefix(b"size=")?)).unwrap_or(0)))
}

fn scratch_fault() -> String {
    let folder = std::env::temp_dir();
    format!("cannot keep the list of keys in {} (set TMPDIR to another folder)", folder.display())
}
