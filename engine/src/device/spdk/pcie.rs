//! Reaching a controller on the PCIe bus.
//!
//! DPDK cannot start twice and explains little, so the host is checked before it runs.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use super::Attached;
use super::arena::Arena;
use super::controller::{Address, Controller, Refusal};
use super::env::{Env, Heap};
use super::lock::{Lock, wait_for_owner};
use super::pinned::Pinned;
use crate::base::error::{Doing, Error, Result};
use crate::device::OpenOptions;
use crate::device::sysfs::PciDevice;

/// The smallest huge page that is used.
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The admin queue, the transport's code, and what rounding up to whole huge pages can waste.
const CONTROLLER_BYTES: usize = (2 << 20) + HUGE_PAGE_BYTES;
/// At the greatest depth.
const QUEUE_BYTES: usize = 704 << 10;

fn overhead_bytes(options: OpenOptions) -> usize {
    CONTROLLER_BYTES + options.queues * QUEUE_BYTES
}

/// The most that one device takes.
pub(in crate::device) fn pinned_bytes(options: OpenOptions) -> usize {
    (options.dma_bytes + overhead_bytes(options)).next_multiple_of(HUGE_PAGE_BYTES)
}

pub(super) fn connect(
    name: &str,
    address: &str,
    options: OpenOptions,
    timeout: Duration,
) -> Result<Attached> {
    let device = PciDevice::at(address);
    if let Some(obstacle) = device.obstacle() {
        let error = Error::Invalid(format!("{name} {obstacle}"));
        return Err(if device.is_present() { error } else { error.unavailable() });
    }
    let lock = Lock::take(name, address)?;
    check_group(name, &device.vfio_node())?;
    let pinned = Pinned::promise(name, pinned_bytes(options))?;

    let env = Env::start(Heap::HugePages).doing(|| format!("start SPDK for {name}"))?;
    if env.heap() != Heap::HugePages {
        return Err(Error::Invalid(format!(
            "{name} needs huge pages, but SPDK was started without them for an NVMe/TCP device; \
             name the PCIe devices first"
        )));
    }
    let arena = Arena::new(env, options.dma_bytes, device.numa_node()).doing(|| {
        format!("map I/O buffers for {name} (reserve more huge pages on its NUMA node)")
    })?;
    let controller = Controller::connect(env, Address::Pcie(address), timeout);
    let controller = controller.map_err(|refusal| match refusal {
        Refusal::Unreached(cause) => Error::Io {
            action: format!(
                "attach {name} (check that its whole IOMMU group is bound to vfio-pci, and that \
                 this user can write its lock file in /var/tmp; if the drive has died, leave it out)"
            ),
            cause,
        },
        Refusal::NotReady(cause) => {
            Error::Unavailable(format!("{name} does not become ready ({cause}); check the drive"))
        }
        Refusal::NoNamespace => super::no_namespace(name),
    })?;
    let overhead_bytes = overhead_bytes(options) + pinned.rounding_bytes;
    Ok(Attached { controller, dial: None, lock, memory: Some((arena, pinned)), overhead_bytes })
}

/// The kernel lets one process open an IOMMU group, which also shuts out programs that do not take
/// windrow's lock, or are in another network namespace.
fn check_group(name: &str, node: &Path) -> Result<()> {
    let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    // This process has it if another of its devices is in the group.
    if descriptors.filter_map(|entry| entry.path().read_link().ok()).any(|open| open == node) {
        return Ok(());
    }
    let open = || File::options().read(true).write(true).open(node).map(drop);
    wait_for_owner(name, ErrorKind::ResourceBusy, open)?
        .doing(|| format!("open {} for {name} (give this user access to it)", node.display()))
}
