//! The checks of one device. None is locked or written to, so a server may be running.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::fs::{Access, Mode, OFlags};
use windrow_engine::host::Health;
use windrow_engine::host::{Disk, PciDevice};
use windrow_engine::host::{is_under_dev, use_direct_io};
use windrow_engine::{Config, DeviceSpec};

use super::Finding;
use crate::storage::default_size::is_in_ram;
use crate::storage::folder_of;
use crate::storage::health::describe;

pub fn examine(spec: &DeviceSpec, config: &Config) -> Vec<Finding> {
    match (spec.as_path(), spec.pci_address().map(PciDevice::at)) {
        (Some(path), _) => {
            through_kernel(path, spec.size_bytes().unwrap_or(config.default_file_bytes))
        }
        _ if !cfg!(feature = "spdk") => vec![Finding::fail(
            "device",
            format!("{spec} needs SPDK, which this build lacks"),
            "install SPDK, and build with `--features spdk`",
        )],
        (_, Some(device)) => vec![on_the_bus(spec, &device)],
        _ => {
            vec![Finding::ok("device", format!("{spec} is on the network, and was not contacted"))]
        }
    }
}

fn on_the_bus(spec: &DeviceSpec, device: &PciDevice) -> Finding {
    if let Some(obstacle) = device.obstacle() {
        let (cause, advice) = obstacle.split_once("; ").expect("it names the way out");
        return Finding::fail("device", format!("{spec} {cause}"), advice);
    }
    let node = device.vfio_node();
    match rustix::fs::access(&node, Access::READ_OK | Access::WRITE_OK) {
        Ok(()) => Finding::ok("device", format!("{spec} is bound to vfio-pci")),
        Err(cause) => Finding::fail(
            "device",
            format!("{spec} needs {}: {cause}", node.display()),
            "run as the user that `windrow-hw-setup` gave it to",
        ),
    }
}

/// `new_bytes` is the size of a file that has yet to be made.
fn through_kernel(path: &Path, new_bytes: u64) -> Vec<Finding> {
    let (name, kind) = (path.display(), path.metadata().ok().map(|metadata| metadata.file_type()));
    let file = match kind {
        Some(kind) if !kind.is_file() && !kind.is_block_device() => {
            let found = format!("{name} is neither a regular file nor a block device");
            return vec![Finding::fail("device", found, "name one of those")];
        }
        None if is_under_dev(path) => {
            return vec![Finding::fail("device", format!("there is no {name}"), "check its name")];
        }
        Some(_) => rustix::fs::access(path, Access::WRITE_OK)
            .map_err(Into::into)
            .and_then(|()| File::open(path)),
        None => stand_in(path),
    };
    let file = match file {
        Ok(file) => file,
        Err(cause) => {
            let advice = match cause.kind() {
                std::io::ErrorKind::NotFound => "make its folder",
                _ => "give this user access, or run as one who has it",
            };
            return vec![Finding::fail("device", format!("cannot use {name}: {cause}"), advice)];
        }
    };
    let is_block = kind.is_some_and(|kind| kind.is_block_device());
    let system = rustix::fs::fstatfs(&file).ok().filter(|_| !is_block);
    let free_bytes =
        system.as_ref().map_or(u64::MAX, |system| system.f_bavail * system.f_bsize as u64);
    let mut findings = vec![if kind.is_none() && free_bytes < new_bytes {
        let found =
            format!("{name} would take {} MiB, and {} are free", new_bytes >> 20, free_bytes >> 20);
        Finding::fail("device", found, "free some space, or give it a smaller size")
    } else if system.as_ref().is_some_and(is_in_ram) {
        Finding::warn(
            "device",
            format!("{name} is in RAM, and a reboot ends it"),
            "put it on a drive",
        )
    } else {
        Finding::ok(
            "device",
            format!("{name} can be {}", if kind.is_some() { "written" } else { "made" }),
        )
    }];
    findings.push(match use_direct_io(&file) {
        Ok(_) => Finding::ok("direct_io", format!("{name} takes it")),
        Err(cause) => Finding::warn(
            "direct_io",
            format!("{name} refuses it, so the page cache would be used: {cause}"),
            "use a block device, ext4 or XFS",
        ),
    });
    findings.extend(Disk::under(path).map(|disk| write_cache(path, &disk)));
    findings.extend(Health::through_kernel(&file).map(|health| wear(path, &health)));
    findings
}

/// A file with no name, in the folder where `path` would be made.
fn stand_in(path: &Path) -> std::io::Result<File> {
    let folder = folder_of(path);
    match rustix::fs::open(folder, OFlags::TMPFILE | OFlags::RDWR, Mode::RUSR) {
        // Some file systems have no such files.
        Err(rustix::io::Errno::OPNOTSUPP) => {
            let probe = folder.join(format!(".windrow-doctor-{}", std::process::id()));
            let file = File::create_new(&probe)?;
            std::fs::remove_file(probe).map(|()| file)
        }
        file => Ok(file?.into()),
    }
}

fn write_cache(path: &Path, disk: &Disk) -> Finding {
    let name = path.display();
    match disk.has_volatile_cache() {
        false => {
            Finding::ok("write_cache", format!("the drive of {name} says that it needs no flushes"))
        }
        true => Finding::warn(
            "write_cache",
            format!(
                "the drive of {name} has a volatile cache: safe, but each delete waits for a flush"
            ),
            "for quick deletes and `always`, use a drive with power-loss protection",
        ),
    }
}

fn wear(path: &Path, health: &Health) -> Finding {
    let found = format!("{} {}", path.display(), describe(health));
    match &health.concerns()[..] {
        [] if health.used_percent < 90 => Finding::ok("health", found),
        [] => Finding::warn("health", found, "plan to replace it"),
        concerns => Finding::warn(
            "health",
            found,
            format!("cool or replace it; it warns of: {}", concerns.join(", ")),
        ),
    }
}
