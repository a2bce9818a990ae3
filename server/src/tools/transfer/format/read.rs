//! From a dump, windrow's or memcached-tool's, to items. Nothing else in it reaches a server.

use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use windrow_engine::VALUE_BYTES_MAX;

use super::input::{CONVERTED, CUT_OFF, Input};
use super::{Checksum, HEADER, LAST_LINE, NOTE, TRAILER, VERSION};
use crate::tools::transfer::item::{Item, Key, UNIX_TIMES, excerpt, number};

/// What memcached-tool says on standard error, which is often redirected with its dump.
const TOOL_BANNER: &[u8] = b"Dumping memcache contents";
const DAMAGED: &str = "the file is damaged, so use another copy";

enum Kind {
    Windrow(Checksum),
    /// With the line that starts the next item.
    Tool(Vec<u8>),
}

pub struct Reader<R> {
    input: Input<R>,
    name: String,
    kind: Kind,
    items: u64,
}

impl<R: BufRead> Reader<R> {
    pub fn start(bytes: R, name: String) -> Result<Self> {
        let mut input = Input::new(bytes);
        let kind = recognise(&mut input).with_context(|| format!("{name}, byte 0"))?;
        Ok(Self { input, name, kind, items: 0 })
    }

    /// Where the next item starts.
    pub fn offset(&self) -> u64 {
        match &self.kind {
            Kind::Windrow(_) => self.input.offset,
            Kind::Tool(line) => self.input.offset - line.len() as u64,
        }
    }

    /// The next item, once it has passed every check that its format allows. None at the end.
    pub fn item(&mut self) -> Result<Option<Item>> {
        let offset = self.offset();
        let item = match &mut self.kind {
            Kind::Windrow(checksum) => windrow_item(&mut self.input, checksum, self.items),
            Kind::Tool(line) => tool_item(&mut self.input, line),
        };
        self.items += 1;
        item.with_context(|| format!("{}, item {} at byte {offset}", self.name, self.items))
    }
}

fn recognise(input: &mut Input<impl BufRead>) -> Result<Kind> {
    let (mut raw, header) = (input.raw_line()?, format!("{NOTE}{HEADER}"));
    if raw.starts_with(TOOL_BANNER) {
        raw = input.raw_line()?;
    }
    let is_tools = raw.starts_with(b"add ");
    match raw[..] {
        [] => bail!("it is empty, so the dump failed or was cut off; {CUT_OFF}"),
        [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            bail!("it starts with a byte-order mark; {CONVERTED}")
        }
        [0x1f, 0x8b, ..] => bail!("it is compressed; pipe it in through `gzip -dc`"),
        _ => ensure!(
            is_tools || raw.starts_with(header.as_bytes()) || header.as_bytes().starts_with(&raw),
            "it starts with {}; give a dump that windrow or memcached-tool wrote",
            excerpt(&raw)
        ),
    }
    let ends_in_cr = !raw.ends_with(b"\n") && raw[..raw.len() - 1].contains(&b'\r');
    ensure!(
        !ends_in_cr && !raw.ends_with(b"\r\r\n"),
        "its lines do not end in one CR LF; {CONVERTED}"
    );
    if is_tools {
        return Ok(Kind::Tool(raw));
    }
    let line = input.whole(&raw, "the rest of its header")?;
    let version: u32 = number(&line[header.len()..])
        .with_context(|| format!("the header {} has no version; {CONVERTED}", excerpt(line)))?;
    ensure!(
        version == VERSION,
        "its format is version {version}, and this windrow reads {VERSION}; upgrade"
    );
    Ok(Kind::Windrow(Checksum::default()))
}

fn windrow_item(
    input: &mut Input<impl BufRead>,
    checksum: &mut Checksum,
    items_before: u64,
) -> Result<Option<Item>> {
    let line = input.line("an item or its trailer")?;
    if line.starts_with(NOTE.as_bytes()) {
        ensure!(
            line == format!("{NOTE}{TRAILER}{items_before}").as_bytes(),
            "{} is not the trailer of {items_before} items; {DAMAGED}",
            excerpt(&line)
        );
        let last_line = input.line("the end of its trailer")?;
        ensure!(last_line == LAST_LINE.as_bytes(), "the trailer has a wrong end; {DAMAGED}");
        ensure!(input.raw_line()?.is_empty(), "more follows the trailer; load one dump at a time");
        return Ok(None);
    }
    let head = match words(&line)[..] {
        [b"add", key, flags, expiry, bytes, b"noreply"] => {
            Head::parse(Key::new(key), flags, expiry, bytes)
        }
        [b"ms", key, bytes, b"b", b"ME", b"q", [b'F', flags @ ..], [b'T', expiry @ ..]] => {
            Head::parse(Key::from_base64(key), flags, expiry, bytes)
        }
        _ => bail!("{} is not an item's line; {DAMAGED}", excerpt(&line)),
    };
    let item = head.with_context(|| format!("in {}", excerpt(&line)))?.read_value(input)?;
    ensure!(
        input.line("the item's checksum")? == checksum.next_note(&line, &item.value).as_bytes(),
        "the checksum of {} is wrong, or an item before it is missing; {DAMAGED}",
        excerpt(item.key.bytes())
    );
    Ok(Some(item))
}

fn tool_item(input: &mut Input<impl BufRead>, next_line: &mut Vec<u8>) -> Result<Option<Item>> {
    if next_line.is_empty() {
        return Ok(None);
    }
    let line = input.whole(next_line, "the rest of an item's line")?;
    // The tool writes keys unescaped, and for one with a space or a NUL fetches another's value.
    let head = match words(line)[..] {
        [b"add", key, flags, expiry, bytes] if !key.contains(&0) => {
            Head::parse(Key::new(key), flags, expiry, bytes)
        }
        _ => bail!(
            "{} is not `add KEY FLAGS EXPIRY BYTES`; if memcached-tool has met a key with a space \
             or a NUL, use windrow import",
            excerpt(line)
        ),
    };
    let item = head.with_context(|| format!("in {}", excerpt(line)))?.read_value(input)?;
    // With no checksum, only what follows shows that the value did not end early by chance.
    *next_line = input.raw_line()?;
    ensure!(
        next_line.starts_with(b"add ") || b"add ".starts_with(next_line),
        "the value is followed by {}, which is not an item; {CONVERTED}",
        excerpt(next_line)
    );
    Ok(Some(item))
}

/// What an item's line says.
struct Head {
    key: Key,
    flags: u32,
    expires_at_ms: Option<i64>,
    value_bytes: u64,
}

impl Head {
    fn parse(key: Option<Key>, flags: &[u8], expiry: &[u8], bytes: &[u8]) -> Result<Self> {
        let wrong = |what| format!("{what}; {DAMAGED}");
        // Seconds from now would give an item a new life at each load.
        let expiry = number::<u32>(expiry)
            .map(i64::from)
            .filter(|&expiry| expiry == 0 || expiry >= *UNIX_TIMES.start())
            .with_context(|| wrong("the expiry is neither 0 nor a Unix time"))?;
        Ok(Self {
            key: key.with_context(|| wrong("the key is not 1 to 250 bytes, or bad base64"))?,
            flags: number(flags).with_context(|| wrong("the flags are not a 32-bit number"))?,
            expires_at_ms: (expiry != 0).then_some(expiry * 1000),
            value_bytes: number(bytes)
                .filter(|&bytes| bytes <= VALUE_BYTES_MAX)
                .with_context(|| wrong("the length is not a number up to 512 MiB"))?,
        })
    }

    fn read_value(self, input: &mut Input<impl BufRead>) -> Result<Item> {
        let Self { key, flags, expires_at_ms, value_bytes } = self;
        Ok(Item { key, flags, expires_at_ms, value: input.value(value_bytes as usize)? })
    }
}

fn words(line: &[u8]) -> Vec<&[u8]> {
    line.split(|&byte| byte == b' ').collect()
}
