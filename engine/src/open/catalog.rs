//! Finds the newest list of tenants on a store's drives.

use super::discovery::StoreDevice;
use super::provision::Provisioner;
use super::unlock::locked;
use crate::background::catalog_file::{CatalogCopy, CatalogFile};
use crate::base::config::Config;
use crate::base::error::{Error, Result};
use crate::base::ids::Ids;
use crate::base::key::EncryptionKey;
use crate::device::host::Host;
use crate::format::catalog::{capacity_bytes, size_bytes};
use crate::format::cipher::Cipher;
use crate::log::keyring::Keyring;
use crate::state::tenant::Catalog;

/// Also returns the versions of each drive's copies. A catalog that must be written again with the
/// master key gets a new version, and in a conversion its tenants get their keys.
pub(super) fn newest_catalog(
    (config, keyring): (&Config, Option<&Keyring>),
    drives: &[StoreDevice],
    ids: &Ids,
    host: &dyn Host,
) -> Result<(Catalog, Vec<CatalogFile>)> {
    let old = config.old_key.as_ref().filter(|_| keyring.is_some()).map(Cipher::new);
    let mut masters = vec![keyring.map(|keyring| &keyring.master)];
    masters.extend(old.as_ref().map(Some));
    masters.extend(keyring.filter(|keyring| keyring.secrets.is_converting).map(|_| None));

    let (mut newest, mut files) = (Catalog::default(), Vec::new());
    let (mut damaged, mut locked_copies, mut must_rewrite) = (None, Vec::new(), false);
    for StoreDevice { device, file, spec } in drives {
        let (catalog_file, copies) = Provisioner::new(&**device, host)?
            .read_with(async |io| CatalogFile::read(io, &file.superblock, &masters).await);
        files.push(catalog_file);
        // The second copy is not touched until the first is durable, so a crash cannot damage both.
        damaged = damaged
            .or(matches!(copies, [CatalogCopy::Damaged, CatalogCopy::Damaged]).then_some(spec));
        for copy in copies {
            match copy {
                CatalogCopy::Readable { catalog, is_outdated } => {
                    must_rewrite |= is_outdated;
                    newest = std::cmp::max_by_key(catalog, newest, |one| one.version);
                }
                CatalogCopy::Locked { version } => locked_copies.push((version, spec)),
                CatalogCopy::Damaged => {}
            }
        }
    }
    if let Some((_, spec)) = locked_copies.iter().find(|(version, _)| *version > newest.version) {
        return Err(locked(config, spec));
    }
    if let Some(spec) = damaged.filter(|_| newest.version == 0 && !config.accept_damage) {
        return Err(Error::Invalid(format!(
            "the list of tenants on {spec} is damaged or unreadable; restore it, or give up the \
             tenants with --accept-damage"
        )));
    }
    if must_rewrite {
        newest.version = ids.take(1).max(newest.version + 1);
    }
    if let Some(keyring) = keyring {
        for entry in newest.entries.values_mut() {
            entry.key.get_or_insert_with(EncryptionKey::random);
        }
        keyring.set_tenants(&newest.entries);
    }
    let is_small = |drive: &&StoreDevice| {
        capacity_bytes(&drive.file.superblock.geometry) < size_bytes(&newest.entries)
    };
    if let Some(StoreDevice { spec, .. }) = drives.iter().find(is_small) {
        return Err(Error::Invalid(format!(
            "{spec} has no room for the list of tenants; use a larger drive"
        )));
    }
    files.iter_mut().for_each(|file| file.empty_version = newest.version);
    Ok((newest, files))
}
