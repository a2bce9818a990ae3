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
use crate::error::{Doing, Error, Result};

const HUGE_PAGE_BYTES: usize = 2 << 20;
const HUGE_PAGES: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
const NVME_CLASS: &str = "0x010802";
/// The admin queue, the transport's code, and what rounding up to whole huge pages can waste.
const CONTROLLER_BYTES: usize = (2 << 20) + HUGE_PAGE_BYTES;
/// At the greatest depth.
const QUEUE_BYTES: usize = 704 << 10;

pub(super) fn overhead_bytes(options: OpenOptions) -> usize {
    CONTROLLER_BYTES + options.queues * QUEUE_BYTES
}

pub(super) fn connect(
    name: &str,
    address: &str,
    options: OpenOptions,
    timeout: Duration,
) -> Result<(Controller, Arc<Arena>)> {
    let folder = Path::new("/sys/bus/pci/devices").join(address);
    check_binding(name, address, &folder)?;
    let lock = Lock::take(name, address)?;
    check_group(name, &folder)?;
    check_huge_pages(name, options.dma_bytes + overhead_bytes(options))?;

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
    let arena = Arena::new(env, options.dma_bytes).doing(|| {
        format!("map I/O buffers for {name} (reserve more huge pages, or raise `ulimit -l`)")
    })?;
    Ok((controller, arena))
}

fn check_binding(name: &str, address: &str, folder: &Path) -> Result<()> {
    let fault = match (read(&folder.join("class")), link_name(&folder.join("driver"))) {
        (None, _) => "is not on this host's PCI bus; `lspci -D` lists what is".to_owned(),
        (Some(class), _) if class != NVME_CLASS => {
            "is not an NVMe controller; `lspci -D -d ::0108` lists those".to_owned()
        }
        (_, Some(driver)) if driver == "vfio-pci" => return Ok(()),
        (_, driver) => format!(
            "is bound to {}, not to vfio-pci; turn the IOMMU on, and bind it with \
             `driverctl set-override {address} vfio-pci`",
            driver.as_deref().unwrap_or("no driver")
        ),
    };
    Err(Error::Invalid(format!("{name} {fault}")))
}

/// The kernel lets one process open an IOMMU group, which also shuts out programs that do not take
/// windrow's lock, or are in another network namespace.
fn check_group(name: &str, folder: &Path) -> Result<()> {
    let group = link_name(&folder.join("iommu_group")).unwrap_or_default();
    let nodes = [group.clone(), format!("noiommu-{group}")].map(|n| Path::new("/dev/vfio").join(n));
    let node = nodes.iter().find(|node| node.exists()).unwrap_or(&nodes[0]);
    let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    // This process has it if another of its devices is in the group.
    if descriptors.filter_map(|entry| entry.path().read_link().ok()).any(|open| open == *node) {
        return Ok(());
    }
    let open = || File::options().read(true).write(true).open(node).map(drop);
    wait_for_owner(name, ErrorKind::ResourceBusy, open)?
        .doing(|| format!("open {} for {name} (give this user access to it)", node.display()))
}

fn check_huge_pages(name: &str, bytes: usize) -> Result<()> {
    let count = |file| read(&Path::new(HUGE_PAGES).join(file))?.parse::<usize>().ok();
    let free =
        count("free_hugepages").unwrap_or(0).saturating_sub(count("resv_hugepages").unwrap_or(0));
    let needed = bytes.div_ceil(HUGE_PAGE_BYTES);
    if free >= needed {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name} needs {needed} huge pages of 2 MiB, but {free} are free; raise \
         {HUGE_PAGES}/nr_hugepages by {}",
        needed - free
    )))
}

fn read(path: &Path) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

fn link_name(path: &Path) -> Option<String> {
    Some(path.read_link().ok()?.file_name()?.to_string_lossy().into_owned())
}
