//! From items to a dump.

use std::io::{self, Write};

use super::{Checksum, HEADER, LAST_LINE, NOTE, TRAILER, VERSION};
use crate::tools::transfer::item::{Item, UNIX_TIMES};

pub struct Writer<W> {
    out: W,
    checksum: Checksum,
    items: u64,
}

impl<W: Write> Writer<W> {
    pub fn start(mut out: W) -> io::Result<Self> {
        write!(out, "{NOTE}{HEADER}{VERSION}\r\n")?;
        Ok(Self { out, checksum: Checksum::default(), items: 0 })
    }

    pub fn item(&mut self, Item { key, flags, expires_at_ms, value }: &Item) -> io::Result<()> {
        let expiry =
            expires_at_ms.map_or(0, |ms| (ms / 1000).clamp(*UNIX_TIMES.start(), *UNIX_TIMES.end()));
        let (command, rest) = match key.needs_base64() {
            false => ("add ", format!(" {flags} {expiry} {} noreply", value.len())),
            true => ("ms ", format!(" {} b ME q F{flags} T{expiry}", value.len())),
        };
        let line = [command.as_bytes(), &key.word(), rest.as_bytes()].concat();
        let note = self.checksum.next_note(&line, value);
        for part in [&line, value, note.as_bytes()] {
            self.out.write_all(part)?;
            self.out.write_all(b"\r\n")?;
        }
        self.items += 1;
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        write!(self.out, "{NOTE}{TRAILER}{}\r\n{LAST_LINE}\r\n", self.items)?;
        self.out.flush()
    }
}
