//! An NVMe namespace driven from user space by SPDK, over PCIe or TCP.
//!
//! ```text
//!   open ─┬─ pcie.rs ─┬─ env.rs          once in a process
//!         └─ tcp.rs ──┴─ controller.rs   once for a device: admin queue, failure
//!                           └─ queue.rs  once for a core: requests, time-outs
//!                                └─ pair.rs   the NVMe queue pair
//! ```

mod arena;
mod controller;
mod env;
mod lock;
mod log;
mod pair;
mod pcie;
mod queue;
mod small_pages;
mod tcp;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use spdk_sys::Namespace;

use super::spec::SpdkTarget;
use super::{Device, DeviceInfo, Health, OpenOptions, PAGE_BYTES, Queue, QueueSetup, Region};
use crate::error::{Doing, Error, Result};
use arena::Arena;
use controller::Controller;
pub(super) use pcie::huge_pages;
use queue::SpdkQueue;

/// How long a command may take before its device counts as dead. The kernel's driver waits as long.
const TIMEOUT: Duration = Duration::from_secs(30);

struct SpdkDevice {
    info: DeviceInfo,
    controller: Arc<Controller>,
    /// A PCIe controller reaches only memory that is mapped for it. A socket reaches any.
    arena: Option<Arc<Arena>>,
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
    let (controller, arena, own_bytes) = match target {
        SpdkTarget::Pcie { address } => {
            let (controller, arena) = pcie::connect(&name, address, options, timeout)?;
            (controller, Some(arena), pcie::overhead_bytes(options))
        }
        SpdkTarget::Tcp { host, port, nqn } => {
            let controller = tcp::connect(&name, (host, *port), nqn, options, timeout)?;
            (controller, None, tcp::overhead_bytes(options))
        }
    };
    let namespace = controller.namespace();
    check_format(&name, namespace)?;
    let granted = controller.queue_count();
    if granted < options.queues {
        return Err(Error::Invalid(format!(
            "{name} grants {granted} I/O queues, but {} are needed; use fewer cores",
            options.queues
        )));
    }

    let charge = env::Charge::take();
    let info = DeviceInfo {
        backend: "spdk",
        size_bytes: namespace.sectors.saturating_mul(namespace.sector_bytes.into()),
        sector_bytes: namespace.sector_bytes,
        volatile_cache: namespace.volatile_cache,
        discards: namespace.deallocates,
        overhead_bytes: own_bytes + charge.as_ref().map_or(0, env::Charge::bytes),
        name,
    };
    Ok(Arc::new(SpdkDevice { info, controller: Arc::new(controller), arena, _charge: charge }))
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
        match &self.arena {
            Some(arena) => arena.take(bytes),
            None => Region::anonymous(bytes),
        }
        .doing(|| format!("allocate {bytes} bytes of I/O buffers for {}", self.info.name))
    }

    fn health(&self) -> Option<Health> {
        self.controller.health()
    }

    fn queue(&self, setup: QueueSetup<'_>) -> Result<Box<dyn Queue>> {
        let queue = SpdkQueue::new(Arc::clone(&self.controller), setup.depth).doing(|| {
            let name = &self.info.name;
            format!("make a queue on {name} (check the device, or use fewer cores)")
        })?;
        Ok(Box::new(queue))
    }
}
