//! `windrow dump`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::address::Address;
use super::files::PartialFile;
use super::flags::{LOCAL, OperatorFlags, SourceFlags, TlsFlags};
use super::format::Writer;
use super::rate_limit::{Rate, RateLimit};
use super::source::Source;
use super::summary::Summary;
use crate::access::tenants::Rights;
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
    operator: OperatorFlags,

    #[command(flatten)]
    rate: Rate,

    #[command(flatten)]
    tls: TlsFlags,
}

impl Options {
    pub fn run(&self, summary: &mut Summary) -> Result<()> {
        let path = self.output.as_deref().filter(|path| path.as_os_str() != "-");
        match path {
            // Try the path now, to fail before the listing. The file is not kept, as a signal
            // during the listing would leave it behind.
            Some(path) => drop(PartialFile::create(path)?),
            None => ensure!(
                !io::stdout().is_terminal(),
                "a dump is not for a terminal; give --output FILE, or redirect it"
            ),
        }
        let operator = self.operator.login(Rights::ReadOnly, &self.tls)?;
        let source =
            Source::list(self.source.connect(&self.address, &self.tls, operator)?, summary)?;
        let rate_limit = RateLimit::new(&self.rate);
        let Some(path) = path else {
            return write(source, rate_limit, io::stdout().lock(), "standard output", summary);
        };
        rate_limit.defer_signals()?;
        let partial = PartialFile::create(path)?;
        write(source, rate_limit, &partial.file, &path.display().to_string(), summary)?;
        partial.publish()
    }
}

fn write(
    mut source: Source,
    mut rate_limit: RateLimit,
    out: impl Write,
    name: &str,
    summary: &mut Summary,
) -> Result<()> {
    let fault = || format!("cannot write to {name}");
    let out = BufWriter::with_capacity(BUFFER_BYTES, out);
    let mut writer = Writer::start(out).with_context(fault)?;
    let bar = counter("dumping", Some(source.keys_left()));
    while let keys @ 1.. = source.keys_left() {
        for read in source.read(rate_limit.capacity(), summary)? {
            writer.item(&read.item).with_context(fault)?;
            summary.copied += 1;
        }
        bar.inc(keys - source.keys_left());
        rate_limit.finish_batch((keys - source.keys_left()) as usize)?;
    }
    writer.finish().with_context(fault)
}
