//! Makes devices an empty store.

use crate::base::config::Config;
use crate::base::error::Error;
use crate::base::error::Result;
use crate::device::Access;
use crate::device::host::System;
use crate::open::discovery::{Discovery, StoreDevice};

/// Makes the devices an empty store. Unless `force` is set, they must be blank.
pub fn format(config: &Config, force: bool) -> Result<()> {
    if force {
        return Discovery::unexamined(config, &System)?.format_candidates(false);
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
