//! Opens the store that the flags describe.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use windrow_engine::DeviceSpec;
use windrow_engine::nonblocking::{Store, UnstartedWorker};
use windrow_engine::tools::resize_and_open;

use crate::cli::ServeOptions;
use crate::process::systemd;
use crate::process::user::RunAs;
use crate::storage::default_path;

/// How often the progress of a resize is reported.
const REPORT_PERIOD: Duration = Duration::from_secs(2);

/// `port` is the first port that was bound; a server on a Unix socket has none.
pub fn open(
    options: &ServeOptions,
    port: Option<u16>,
    cores: usize,
    user: &mut RunAs,
) -> Result<(Store, Vec<UnstartedWorker>)> {
    let default = options.devices().is_empty().then(|| default_store(options, port)).transpose()?;
    let default = default.map(|path| DeviceSpec::path(path, None));
    // The list depends on what the paths hold, which only the user may be able to see.
    let devices = || options.devices().into_iter().chain(default.clone()).collect::<Vec<_>>();
    for path in devices().iter().filter_map(DeviceSpec::as_path) {
        user.switch_if_denied(path)?;
    }
    let mut reported = Instant::now();
    let (store, workers) = resize_and_open(&options.config(devices(), cores)?, &mut |done| {
        if reported.elapsed() >= REPORT_PERIOD {
            reported = Instant::now();
            let status = format!("resizing: {:.0}%", done * 100.0);
            tracing::info!("{status}; requests wait until it is done");
            systemd::starting(&status);
        }
    })?;
    ensure!(
        options.max_item_size <= store.value_bytes_max(),
        "this store takes values of up to {} bytes; lower -I, or use a larger device",
        store.value_bytes_max()
    );
    Ok((store, workers))
}

/// The store's path when no device is named.
fn default_store(options: &ServeOptions, port: Option<u16>) -> Result<PathBuf> {
    let path = match (&options.memory_file, &options.unix_socket) {
        (Some(file), _) => default_path::beside(file),
        (None, Some(socket)) => default_path::for_socket(socket)?,
        (None, None) => default_path::for_port(port.expect("something is listened on"))?,
    };
    tracing::info!("no --device was given, so the store is {}", path.display());
    Ok(path)
}
