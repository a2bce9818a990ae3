//! Counts what happened to the items, for the summary at the end of a transfer.

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;

use super::item::excerpt;

const REFUSALS_NAMED_MAX: usize = 10;

#[derive(Default)]
pub struct Summary {
    pub copied: u64,
    /// The target has a value of its own.
    pub present: u64,
    pub gone: u64,
    /// Marked as stale, or the placeholder of a lease.
    pub stale: u64,
    /// Copied, and then deleted because the source no longer had the same item.
    pub taken_back: u64,
    refused: u64,
    refusals: Vec<String>,
}

impl Summary {
    pub fn refuse(&mut self, key: &[u8], cause: impl Display) {
        self.refused += 1;
        if self.refusals.len() < REFUSALS_NAMED_MAX {
            self.refusals.push(format!("refused {}: {cause}", excerpt(key)));
        }
    }

    /// Logs the counts, which matter also when the work has stopped halfway.
    pub fn report(self, outcome: Result<()>) -> Result<ExitCode> {
        let Self { copied, present, gone, stale, taken_back, refused, refusals } = self;
        refusals.iter().for_each(|refusal| tracing::warn!("{refusal}"));
        if outcome.is_ok() || copied + present + gone + stale + taken_back + refused > 0 {
            tracing::info!(
                "{copied} copied, {present} already there, {gone} expired or gone, {stale} stale, \
                 {taken_back} taken back, {refused} refused"
            );
        }
        outcome.map(|()| if refused == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
