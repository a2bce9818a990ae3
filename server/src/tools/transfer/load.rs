//! `windrow load`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::batch::Capacity;
use super::flags::{OperatorFlags, TargetFlags, TlsFlags};
use super::format::Reader;
use super::item::Item;
use super::rate_limit::{Rate, RateLimit};
use super::summary::Summary;
use super::target::Target;
use crate::access::tenants::Rights;
use crate::tools::progress::counter;

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug, Args)]
pub struct Options {
    /// The dump; by default, standard input
    file: Option<PathBuf>,

    #[command(flatten)]
    target: TargetFlags,

    #[command(flatten)]
    operator: OperatorFlags,

    #[command(flatten)]
    rate: Rate,

    #[command(flatten)]
    tls: TlsFlags,
}

impl Options {
    pub fn run(&self, summary: &mut Summary) -> Result<()> {
        let (name, file) = match self.file.as_deref().filter(|path| path.as_os_str() != "-") {
            Some(path) => (path.display().to_string(), File::open(path)),
            None => {
                ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
            }
        };
        let file = file.with_context(|| format!("cannot read {name}"))?;
        ensure!(!file.is_terminal(), "{name} is a terminal; name a dump, or pipe one in");
        let size_bytes = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        // A dump that is piped in starts only after its listing, so the target is not kept waiting.
        let mut reader = Reader::start(BufReader::with_capacity(BUFFER_BYTES, file), name)?;
        let operator = self.operator.login(Rights::NoFlush, &self.tls)?;
        let mut target = Target::new(self.target.connect(&self.tls, operator)?)?;

        let mut rate_limit = RateLimit::new(&self.rate);
        let bar = counter("loading bytes", size_bytes);
        loop {
            let mut batch = Vec::new();
            let has_more = fill(&mut batch, rate_limit.capacity(), &mut reader);
            // The items before a damaged one passed their checks, so they are stored.
            target.add(&batch.iter().collect::<Vec<_>>(), summary)?;
            if !has_more? {
                return Ok(());
            }
            bar.set_position(reader.offset());
            rate_limit.finish_batch(batch.len())?;
        }
    }
}

/// Returns false at the dump's end.
fn fill(
    batch: &mut Vec<Item>,
    mut capacity: Capacity,
    reader: &mut Reader<impl BufRead>,
) -> Result<bool> {
    while capacity.is_left() {
        let Some(item) = reader.item()? else { return Ok(false) };
        capacity.take(&item.key, item.value.len());
        batch.push(item);
    }
    Ok(true)
}
