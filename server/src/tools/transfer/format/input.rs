//! A dump's lines and values, and how far into it they are.

use std::io::{BufRead, Read};

use anyhow::{Result, bail, ensure};

use crate::tools::transfer::item::excerpt;

const LINE_BYTES_MAX: u64 = 512;
pub const CUT_OFF: &str = "copy the file or make the dump again";
pub const CONVERTED: &str = "use a copy that was never edited or converted as text";

pub struct Input<R> {
    bytes: R,
    pub offset: u64,
}

impl<R: BufRead> Input<R> {
    pub fn new(bytes: R) -> Self {
        Self { bytes, offset: 0 }
    }

    /// The next line with whatever end it has, which is empty at the end of the input.
    pub fn raw_line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        self.offset += (&mut self.bytes).take(LINE_BYTES_MAX).read_until(b'\n', &mut line)? as u64;
        Ok(line)
    }

    /// The next line without its end. `what` names it.
    pub fn line(&mut self, what: &str) -> Result<Vec<u8>> {
        let raw = self.raw_line()?;
        Ok(self.whole(&raw, what)?.to_vec())
    }

    /// The line that was read last, without its end.
    pub fn whole<'a>(&self, raw: &'a [u8], what: &str) -> Result<&'a [u8]> {
        match raw {
            [line @ .., b'\r', b'\n'] => Ok(line),
            [.., b'\n'] => bail!("{} ends in LF, not CR LF; {CONVERTED}", excerpt(raw)),
            _ if raw.len() as u64 == LINE_BYTES_MAX => {
                bail!("{} is too long for {what}; {CONVERTED}", excerpt(raw))
            }
            _ => bail!("it is cut off at byte {}, and lacks {what}; {CUT_OFF}", self.offset),
        }
    }

    pub fn value(&mut self, bytes: usize) -> Result<Vec<u8>> {
        let whole_bytes = bytes + 2;
        let mut value = Vec::with_capacity(whole_bytes);
        self.offset += (&mut self.bytes).take(whole_bytes as u64).read_to_end(&mut value)? as u64;
        ensure!(
            value.len() == whole_bytes,
            "it is cut off at byte {}, within a value of {bytes} bytes; {CUT_OFF}",
            self.offset
        );
        ensure!(
            value.ends_with(b"\r\n"),
            "the value does not end after its {bytes} bytes; {CONVERTED}"
        );
        value.truncate(bytes);
        Ok(value)
    }
}
