//! Reaching a controller on the PCIe bus.
//!
//! DPDK cannot start twice and explains little, so the host is checked before it runs.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::arena::Arena;
use super::controller::{Address, Controller};
use super::env::{Env, Heap};
use super::lock::{Lock, wait_for_owner};
use crate::device::OpenOptions;
use crate::device::sysfs::{HUGE_PAGES, PciDevice, free_huge_pages};
use crate::error::{Doing, Error, Result};
use crate::memory::HUGE_PAGE_BYTES;

/// The admin queue, the transport's code, and what rounding up to whole huge pages can waste.
const CONTROLLER_BYTES: usize = (2 << 20) + HUGE_PAGE_BYTES;
/// At the greatest depth.
const QUEUE_BYTES: usize = 704 << 10;

pub(super) fn overhead_bytes(options: OpenOptions) -> usize {
    CONTROLLER_BYTES + options.queues * QUEUE_BYTES
}

/// The most that one device takes.
pub(in crate::device) fn huge_pages(options: OpenOptions) -> usize {
    (options.dma_bytes + overhead_bytes(options)).div_ceil(HUGE_PAGE_BYTES)
}

pub(super) fn connect(
    name: &str,
    address: &str,
    options: OpenOptions,
    timeout: Duration,
) -> Result<(Controller, Arc<Arena>)> {
    let device = PciDevice::at(address);
    if let Some(obstacle) = device.obstacle() {
        return Err(Error::Invalid(format!("{name} {obstacle}")));
    }
    let lock = Lock::take(name, address)?;
    check_group(name, &device.vfio_node())?;
    check_huge_pages(name, huge_pages(options))?;

    let env = Env::start(Heap::HugePages).doing(|| format!("start SPDK for {name}"))?;
    if env.heap() != Heap::HugePages {
        return Err(Error::Invalid(format!(
            "{name} needs huge pages, but SPDK was started without them for an NVMe/TCP device; \
             name the PCIe devices first"
        )));
    }
    let mut controller =
        Controller::connect(env, name, Address::Pcie(address), timeout).doing(|| {
            format!(
                "attach {name} (check that it has a namespace, that its whole IOMMU group is \
                 bound to vfio-pci, that /var/tmp is writable, and `ulimit -l`)"
            )
        })?;
    controller.hold(lock);
    let arena = Arena::new(env, options.dma_bytes, device.numa_node()).doing(|| {
        format!("map I/O buffers for {name} (reserve more huge pages, or raise `ulimit -l`)")
    })?;
    Ok((controller, arena))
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

fn check_huge_pages(name: &str, needed: usize) -> Result<()> {
    let free = free_huge_pages();
    if free >= needed {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name} needs {needed} huge pages of 2 MiB, but {free} are free; raise \
         {HUGE_PAGES}/nr_hugepages by {}",
        needed - free
    )))
}
