//! Taking over the files of memcached's extstore.

use windrow_engine::{Config, Core, Error, Result, Store};

use super::ExtPath;

/// Opens the store, first formatting any regular file of `ext_paths` that holds other data.
/// memcached empties these files at every start, so nothing in them was meant to last.
///
/// The engine calls a device foreign only when it has no superblock at all. So a store is never
/// erased, even a damaged or a newer one, and a running memcached's file is refused for its
/// lock.
pub fn open_taking_over<'a>(
    config: &Config,
    ext_paths: impl Iterator<Item = &'a ExtPath>,
) -> Result<(Store, Vec<Core>)> {
    let mut files: Vec<_> = ext_paths.filter(|named| named.path.is_file()).collect();
    loop {
        let opened = Store::open(config);
        let Err(Error::Foreign { device, .. }) = &opened else { return opened };
        let is_foreign = |file: &&ExtPath| file.path.display().to_string() == *device;
        let Some(at) = files.iter().position(is_foreign) else { return opened };
        tracing::warn!("taking over {device}, which ext_path names; what it held is discarded");
        let mut alone = config.clone();
        alone.devices = vec![files.swap_remove(at).device()];
        Store::format(&alone, true)?;
    }
}
