//! Overwrites devices, so that they can be retired.

use super::resize::leftover_of;
use crate::base::config::Config;
use crate::base::error::{Error, Result};
use crate::device::Device;
use crate::device::host::{Host, System};
use crate::format::journal::JournalRoot;
use crate::format::superblock::SUPERBLOCK_BYTES;
use crate::format::{BLOCK_BYTES, Geometry};
use crate::open::discovery::Discovery;
use crate::open::provision::{Overwritten, Provisioner};

/// Writing is about this share of a device's work, and reading back the rest.
const WRITING_SHARE: f64 = 0.7;

/// A device that has been overwritten with zeros, and has given nothing else when read back.
#[derive(Clone, Debug)]
pub struct Erased {
    /// The device's name.
    pub name: String,
    /// How much was overwritten.
    pub bytes: u64,
    /// Whether the device then took a discard of all of it.
    pub is_discarded: bool,
}

/// Overwrites all of each device, which needs no key. Unless `force` is set, each must hold part of a
/// store. `progress` is told the share that is done, from 0 to 1.
pub fn erase(config: &Config, force: bool, progress: &mut dyn FnMut(f64)) -> Result<Vec<Erased>> {
    let leftovers: Vec<_> = config.devices.iter().filter_map(leftover_of).collect();
    let all = Config { devices: [&config.devices[..], &leftovers].concat(), ..config.clone() };
    let mut devices = Vec::new();
    for (spec, device) in Discovery::unexamined(&all, &System)?.into_devices() {
        let device = device.ok_or_else(|| {
            Error::Invalid(format!("{spec} does not exist, so nothing was erased; check its name"))
        })?;
        let first_copy = 0..SUPERBLOCK_BYTES as u64;
        let secrets = match Provisioner::new(&*device, &System)?.examine(Overwritten::Ignore) {
            Ok(Some(file)) => {
                let second = file.superblock.copies()[1].0;
                let first_segment = 0..file.superblock.geometry.segment_bytes.into();
                vec![second..second + first_copy.end, first_segment]
            }
            Ok(None) if !force && !leftovers.contains(&spec) => {
                return Err(Error::Invalid(format!(
                    "{spec} holds no windrow store, so nothing was erased; add --force to erase it \
                     all the same, as after an erase that was cut short"
                )));
            }
            Err(error @ Error::Io { .. }) if !force => return Err(error),
            _ => vec![JournalRoot::ANCHOR.0..JournalRoot::ANCHOR.0 + first_copy.end, first_copy],
        };
        devices.push((device, secrets));
    }

    // These hold the keys, so from here on an encrypted store is unreadable on every drive.
    for (device, secrets) in &mut devices {
        secrets.retain(|range| range.end <= device.info().size_bytes);
        Provisioner::claim(&**device, &System)?.overwrite(secrets, |_| {})?;
    }
    if let Some(window) = devices.iter().filter_map(|(one, _)| one.late_write_window()).max() {
        tracing::info!("waiting {} s for late writes of an earlier owner", window.as_secs());
        System.sleep(window);
    }
    let count = devices.len() as f64;
    let erase = |(number, (device, _)): (usize, &(std::sync::Arc<dyn Device>, _))| {
        overwrite(&**device, &mut |done| progress((number as f64 + done) / count))
    };
    devices.iter().enumerate().map(erase).collect()
}

fn overwrite(device: &dyn Device, progress: &mut dyn FnMut(f64)) -> Result<Erased> {
    let (provisioner, info) = (Provisioner::new(device, &System)?, device.info());
    // A file's last block may be partial, and no store reaches into a device's.
    let bytes = device.reserve(info.size_bytes.next_multiple_of(BLOCK_BYTES as u64));
    let whole = 0..Geometry::whole_blocks(bytes.unwrap_or(info.size_bytes));
    provisioner.overwrite(std::slice::from_ref(&whole), |done| progress(done * WRITING_SHARE))?;
    let report = |done| progress(WRITING_SHARE + done * (1.0 - WRITING_SHARE));
    if let Some(offset) = provisioner.first_data(report)?.filter(|offset| whole.contains(offset)) {
        return Err(Error::Invalid(format!(
            "{} still has data at byte {offset} after it was overwritten; destroy the drive",
            info.name
        )));
    }
    Ok(Erased {
        name: info.name.clone(),
        bytes: whole.end,
        is_discarded: provisioner.discard(whole),
    })
}
