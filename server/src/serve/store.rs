//! Opens the store that the flags describe.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use windrow_engine::DeviceSpec;
use windrow_engine::nonblocking::{Handover, Store, UnstartedWorker};
use windrow_engine::tools::resize_and_open;

use super::upgrade::Origin;
use crate::cli::ServeOptions;
use crate::process::systemd;
use crate::process::user::RunAs;
use crate::storage::default_path;

/// How often the progress of a resize is reported.
const REPORT_PERIOD: Duration = Duration::from_secs(2);

/// `handover` is the store from before an upgrade in place.
pub fn open(
    options: &ServeOptions,
    (origin, handover): (&Origin, Option<Handover>),
    cores: usize,
    user: &mut RunAs,
) -> Result<(Store, Vec<UnstartedWorker>)> {
    // The keys are read before privileges are dropped.
    let mut config = user.with_access(|| options.config(devices(options, origin), cores))?;
    if let Some(handover) = handover {
        return Ok(Store::take_over(&config, handover)?);
    }
    // The list depends on what the paths hold, which only the user may be able to see.
    for path in devices(options, origin).iter().filter_map(DeviceSpec::as_path) {
        user.switch_if_denied(path)?;
    }
    options.set_devices(&mut config, devices(options, origin));
    let mut reported = Instant::now();
    let (store, workers) = resize_and_open(&config, &mut |done| {
        if reported.elapsed() >= REPORT_PERIOD {
            reported = Instant::now();
            let status = format!("resizing: {:.0}%", done * 100.0);
            tracing::info!("{status}; requests wait until it is done");
            systemd::starting(&status);
        }
    })?;
    check_item_size(options, store.value_bytes_max())?;
    Ok((store, workers))
}

pub fn devices(options: &ServeOptions, origin: &Origin) -> Vec<DeviceSpec> {
    let named = options.devices();
    match &origin.default_store {
        Some(path) if named.is_empty() => vec![DeviceSpec::path(path, None)],
        _ => named,
    }
}

pub fn check_item_size(options: &ServeOptions, value_bytes_max: u64) -> Result<()> {
    ensure!(
        options.max_item_size <= value_bytes_max,
        "this store takes values of up to {value_bytes_max} bytes; lower -I, or use a larger device"
    );
    Ok(())
}

/// The store's path if no device is named. `port` is the first port that was bound.
pub fn default_store(options: &ServeOptions, port: Option<u16>) -> Result<Option<OsString>> {
    let path = match (&options.memory_file, &options.unix_socket) {
        _ if !options.devices().is_empty() => return Ok(None),
        (Some(file), _) => default_path::beside(file),
        (None, Some(socket)) => default_path::for_socket(socket)?,
        (None, None) => default_path::for_port(port.expect("something is listened on"))?,
    };
    tracing::info!("no --device was given, so the store is {}", path.display());
    Ok(Some(path.into()))
}
