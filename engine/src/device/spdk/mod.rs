//! An NVMe namespace driven from user space by SPDK, over PCIe or TCP.
//!
//! ```text
//!   open ─┬─ pcie.rs ─┬─ env.rs               once in a process
//!         └─ tcp.rs ──┴─ link.rs              once for a device, watched by monitor.rs
//!                          ├─ controller.rs   once for a connection
//!                          └─ queue.rs        once for a core; over TCP, under network/
//!                               └─ pair.rs    the NVMe queue pair
//! ```

mod arena;
mod controller;
mod env;
mod link;
mod lock;
mod log;
mod monitor;
mod pair;
mod pcie;
mod pinned;
mod queue;
mod session;
mod small_pages;
mod snapshot;
mod status;
mod tcp;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use spdk_sys::Namespace;

use super::{Device, DeviceInfo, Health, OpenOptions, PAGE_BYTES, Queue, QueueSetup, Region};
use crate::base::device_spec::SpdkTarget;
use crate::base::error::{Doing, Error, Result};
use crate::device::host::{Host, System};
use crate::device::network::WriteThrough;
use crate::device::nvme::LATE_WRITE_WINDOW;
use crate::device::nvme::reservation::Reservation;
use arena::Arena;
use controller::Controller;
use link::Link;
use lock::Lock;
use monitor::{Dial, Monitor};
pub(super) use pcie::pinned_bytes;
use pinned::Pinned;
use queue::SpdkQueue;

/// How long a command may take before its controller counts as lost. The kernel's driver waits as
/// long.
const TIMEOUT: Duration = Duration::from_secs(30);

/// What a transport has set up.
struct Attached {
    controller: Controller,
    dial: Option<Dial>,
    lock: Lock,
    /// A PCIe controller reaches only memory that is mapped for it. A socket reaches any.
    memory: Option<(Arc<Arena>, Pinned)>,
    overhead_bytes: usize,
}

struct SpdkDevice {
    info: DeviceInfo,
    monitor: Arc<Monitor>,
    memory: Option<(Arc<Arena>, Pinned)>,
    _charge: Option<env::Charge>,
}

pub(super) fn open(target: &SpdkTarget, options: OpenOptions) -> Result<Arc<dyn Device>> {
    open_with_timeout(target, options, TIMEOUT)
}

fn open_with_timeout(
    target: &SpdkTarget,
    options: OpenOptions,
    timeout: Duration,
) -> Result<Arc<dyn Device>> {
    let name = target.to_string();
    let Attached { controller, dial, lock, memory, overhead_bytes } = match target {
        SpdkTarget::Pcie { address } => pcie::connect(&name, address, options, timeout)?,
        SpdkTarget::Tcp { host, port, nqn } => {
            tcp::connect(&name, (host, *port), nqn, options, timeout)?
        }
    };
    let namespace = *controller.namespace();
    check_format(&name, &namespace)?;
    let granted = controller.queue_count();
    if granted < options.queues {
        return Err(Error::Invalid(format!(
            "{name} grants {granted} I/O queues, but {} are needed; use fewer cores",
            options.queues
        )));
    }

    let (charge, is_remote) = (env::Charge::take(), dial.is_some());
    let monitor = Monitor::start(Link::new(name.clone(), controller, lock), dial)
        .doing(|| format!("start a thread for {name}"))?;
    let info = DeviceInfo {
        backend: "spdk",
        size_bytes: namespace.sectors.saturating_mul(namespace.sector_bytes.into()),
        sector_bytes: namespace.sector_bytes,
        volatile_cache: namespace.volatile_cache && !is_remote,
        shared: is_remote,
        times_out: true,
        discards: namespace.deallocate_sectors_max > 0,
        overhead_bytes: overhead_bytes + charge.as_ref().map_or(0, env::Charge::bytes),
        name,
    };
    Ok(Arc::new(SpdkDevice { info, monitor, memory, _charge: charge }))
}

/// A drive that has died, and a target that has lost its volume, look like this.
fn no_namespace(name: &str) -> Error {
    Error::Unavailable(format!("{name} has no active namespace; check it, or make one"))
}

fn check_format(name: &str, namespace: &Namespace) -> Result<()> {
    let Namespace { sector_bytes, metadata_bytes, .. } = *namespace;
    let fault = if !namespace.conventional {
        "is a zoned or key-value namespace; name a conventional one".to_owned()
    } else if !(512..=PAGE_BYTES).contains(&(sector_bytes as usize)) {
        format!("has sectors of {sector_bytes} bytes; format it with 512 or 4096")
    } else if metadata_bytes != 0 {
        format!(
            "has {metadata_bytes} bytes of metadata with each sector; format it with none \
             (`nvme id-ns -H` lists its formats)"
        )
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("{name} {fault}")))
}

impl Device for SpdkDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Region> {
        match &self.memory {
            Some((arena, _)) => arena.take(bytes),
            None => Region::anonymous(bytes),
        }
        .doing(|| format!("allocate {bytes} bytes of I/O buffers for {}", self.info.name))
    }

    fn claim(&self) -> Result<()> {
        if !self.info.shared {
            return Ok(());
        }
        self.monitor.link.claim(Reservation::new(System.random()? as u32)).doing(|| {
            format!("reserve {} (stop its other user, or release that reservation)", self.info.name)
        })
    }

    fn late_write_window(&self) -> Option<Duration> {
        (self.info.shared && !self.monitor.link.namespace.reservable).then_some(LATE_WRITE_WINDOW)
    }

    fn check(&self) -> io::Result<()> {
        self.monitor.link.failure().map_or(Ok(()), Err)
    }

    fn is_disconnected(&self) -> bool {
        self.monitor.link.is_disconnected()
    }

    fn write_unit_bytes(&self) -> usize {
        super::write_unit_from(self.monitor.link.namespace.write_granularity_bytes as usize)
    }

    fn health(&self) -> Option<Health> {
        self.monitor.link.health()
    }

    fn queue(&self, setup: QueueSetup<'_>) -> Result<Box<dyn Queue>> {
        let queue = SpdkQueue::new(&self.monitor, setup, self.info.shared).doing(|| {
            let name = &self.info.name;
            format!("make a queue on {name} (check the device, or use fewer cores)")
        })?;
        if !self.info.shared {
            return Ok(Box::new(queue));
        }
        let queue = WriteThrough::new(queue, self.info.sector_bytes);
        Ok(Box::new(queue.doing(|| format!("allocate an I/O buffer for {}", self.info.name))?))
    }
}
