//! `windrow dump`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::address::Address;
use super::files::Draft;
use super::flags::{LOCAL, SourceFlags, TlsFlags};
use super::format::Writer;
use super::pace::{Pace, Rate};
use super::source::Source;
use super::summary::Summary;
use crate::tools::progress::counter;

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug, Args)]
pub struct Options {
    /// The server to back up: HOST:PORT, tls://HOST:PORT, or a Unix socket's path
    #[arg(value_name = "SOURCE", default_value = LOCAL)]
    address: Address,

    /// The file to make or replace, once the dump is complete; by default, standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    source: SourceFlags,

    #[command(flatten)]
    rate: Rate,

    #[command(flatten)]
    tls: TlsFlags,
}

impl Options {
    pub fn run(&self, summary: &mut Summary) -> Result<()> {
        let path = self.output.as_deref().filter(|path| path.as_os_str() != "-");
        match path {
            // A wrong path is found before the listing, during which a signal would leave a draft.
            Some(path) => drop(Draft::create(path)?),
            None => ensure!(
                !io::stdout().is_terminal(),
                "a dump is not for a terminal; give --output FILE, or redirect it"
            ),
        }
        let source = Source::list(self.source.connect(&self.address, &self.tls)?, summary)?;
        let pace = Pace::new(&self.rate);
        let Some(path) = path else {
            return write(source, pace, io::stdout().lock(), "standard output", summary);
        };
        pace.defer_signals()?;
        let draft = Draft::create(path)?;
        write(source, pace, &draft.file, &path.display().to_string(), summary)?;
        draft.publish()
    }
}

fn write(
    mut source: Source,
    mut pace: Pace,
    out: impl Write,
    name: &str,
    summary: &mut Summary,
) -> Result<()> {
    let fault = || format!("cannot write to {name}");
    let out = BufWriter::with_capacity(BUFFER_BYTES, out);
    let mut writer = Writer::start(out).with_context(fault)?;
    let bar = counter("dumping", Some(source.keys_left()));
    while let keys @ 1.. = source.keys_left() {
        for read in source.read(pace.room(), summary)? {
            writer.item(&read.item).with_context(fault)?;
            summary.copied += 1;
        }
        bar.inc(keys - source.keys_left());
        pace.finish_batch((keys - source.keys_left()) as usize)?;
    }
    writer.finish().with_context(fault)
}
