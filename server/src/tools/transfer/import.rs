//! `windrow import`.

use anyhow::{Context, Result};
use clap::Args;

use super::address::Address;
use super::flags::{SourceFlags, TargetFlags, TlsFlags};
use super::rate_limit::{Rate, RateLimit};
use super::source::{Read, Source};
use super::summary::Summary;
use super::target::Target;
use crate::tools::progress::counter;

const UNCHECKED: &str = "the target may hold a batch of copies that were not checked against the \
                         source (if clients were writing, flush it before importing again)";

#[derive(Debug, Args)]
pub struct Options {
    /// The server to copy from: HOST:PORT, tls://HOST:PORT, or a Unix socket's path
    #[arg(value_name = "SOURCE")]
    address: Address,

    #[command(flatten)]
    source: SourceFlags,

    #[command(flatten)]
    target: TargetFlags,

    #[command(flatten)]
    rate: Rate,

    #[command(flatten)]
    tls: TlsFlags,
}

impl Options {
    pub fn run(&self, summary: &mut Summary) -> Result<()> {
        // Try the target now, to fail before the listing. The connection is not kept, as it could
        // time out meanwhile.
        drop(self.target.connect(&self.tls, None)?);
        let mut source =
            Source::list(self.source.connect(&self.address, &self.tls, None)?, summary)?;
        let mut target = Target::new(self.target.connect(&self.tls, None)?)?;

        let mut rate_limit = RateLimit::new(&self.rate);
        rate_limit.defer_signals()?;
        let bar = counter("copying", Some(source.keys_left()));
        while let keys @ 1.. = source.keys_left() {
            let batch = source.read(rate_limit.capacity(), summary)?;
            copy(&batch, &mut source, &mut target, summary)?;
            bar.inc(keys - source.keys_left());
            rate_limit.finish_batch((keys - source.keys_left()) as usize)?;
        }
        Ok(())
    }
}

/// A client may delete a key from both servers after it was read, and the add would then bring it
/// back. So each copy is kept only if the source still has that item after the add.
fn copy(
    batch: &[Read],
    source: &mut Source,
    target: &mut Target,
    summary: &mut Summary,
) -> Result<()> {
    let items: Vec<_> = batch.iter().map(|read| &read.item).collect();
    let receipts = target.add(&items, summary).context(UNCHECKED)?;
    let copied: Vec<_> = receipts.iter().map(|receipt| &batch[receipt.place]).collect();
    let verdicts = source.confirm(&copied);
    let is_confirmed = |index: usize| verdicts.as_ref().is_ok_and(|verdicts| verdicts[index]);
    let doubtful: Vec<_> = (0..receipts.len())
        .filter(|&index| !is_confirmed(index))
        .map(|index| (&copied[index].item.key, receipts[index]))
        .collect();
    target.take_back(&doubtful, summary).context(UNCHECKED)?;
    verdicts.map(drop)
}
