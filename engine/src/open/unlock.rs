//! Opens a store's secrets with the keys that were given, or refuses it.

use crate::base::config::Config;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Error, Result};
use crate::format::cipher::Cipher;
use crate::format::secret::{HashSecret, Secret, Unwrapped};
use crate::log::keyring::Keyring;

/// The secret of the key hash, and the keys if the store is encrypted. There must be a drive.
pub(crate) fn unlock<'a>(
    config: &Config,
    drives: impl Iterator<Item = (&'a DeviceSpec, &'a Secret)> + Clone,
) -> Result<(HashSecret, Option<Keyring>)> {
    let (spec, first) = drives.clone().next().expect("a store has a drive");
    let wrapped = drives.clone().filter_map(|(_, secret)| secret.wrapped());
    let clear = drives.filter_map(|(_, secret)| match secret {
        Secret::Clear(secret) => Some(*secret),
        Secret::Wrapped(_) => None,
    });
    let (clear, is_encrypted) = (clear.last(), wrapped.clone().next().is_some());
    let master = match (&config.key, first) {
        (Some(key), _) => Cipher::new(key),
        (None, Secret::Clear(secret)) if !is_encrypted => return Ok((*secret, None)),
        (None, _) => return Err(locked(config, spec)),
    };

    // A drive that was missing at a change of keys still has the secrets under an earlier one.
    let old = config.old_key.as_ref().map(Cipher::new);
    let open = |master| wrapped.clone().filter_map(move |one| one.open(master));
    let is_rotating = old.iter().flat_map(open).next().is_some();
    let opened = open(&master).chain(old.iter().flat_map(open));
    let mut secrets = match (opened.max_by_key(|one| one.is_converting), clear) {
        (Some(secrets), _) => secrets,
        _ if is_encrypted => return Err(locked(config, spec)),
        (None, Some(secret)) if config.encrypts_below.is_some() => Unwrapped::new(secret, true),
        (None, _) => {
            return Err(Error::Invalid(format!(
                "the store on {spec} is not encrypted; stop it and convert it with `windrow \
                 encrypt`, or leave out --key-file"
            )));
        }
    };
    secrets.is_converting |= clear.is_some();
    if secrets.is_converting && !config.is_tool {
        return Err(Error::Invalid(format!(
            "the store on {spec} is only partly encrypted; finish that with `windrow encrypt`"
        )));
    }
    Ok((secrets.hash_secret, Some(Keyring::new(master, secrets, is_rotating))))
}

pub(super) fn locked(config: &Config, spec: &DeviceSpec) -> Error {
    Error::Locked { device: spec.to_string(), has_key: config.key.is_some() }
}
