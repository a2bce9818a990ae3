//! Makes devices an empty store.

use std::time::Duration;

use crate::base::config::Config;
use crate::base::error::Error;
use crate::base::error::Result;
use crate::device::Access;
use crate::device::host::{Host, System};
use crate::open::discovery::{Discovery, StoreDevice};

/// Makes the devices an empty store. Unless `force` is set, they must be blank.
pub fn format(config: &Config, force: bool) -> Result<()> {
    if force {
        let Some(window) = format_over(config)? else { return Ok(()) };
        // A late write could bring the old superblock back, or land on the new store's records.
        tracing::info!("waiting {} s for late writes of an earlier owner", window.as_secs());
        System.sleep(window);
        return format_over(config).map(drop);
    }
    let mut discovery = Discovery::new(config, &System, Access::Write)?;
    discovery.unusable.pop().map_or(Ok(()), Err)?;
    if let Some(StoreDevice { spec, .. }) = discovery.members.first() {
        return Err(Error::Invalid(format!(
            "{spec} already holds a windrow store; add --force to erase it"
        )));
    }
    discovery.check_blank()?;
    discovery.format_candidates(false)
}

/// Returns for how long an earlier owner's writes may still arrive, if they can. That is known only
/// once the devices have been claimed.
fn format_over(config: &Config) -> Result<Option<Duration>> {
    let mut discovery = Discovery::unexamined(config, &System)?;
    discovery.format_candidates(false)?;
    Ok(discovery.members.iter().filter_map(|drive| drive.device.late_write_window()).max())
}
