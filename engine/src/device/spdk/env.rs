//! SPDK's environment, which a process can start only once and all its devices share.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::log;
use super::small_pages::with_small_pages;

/// Resident tables and code, apart from any controller. The tests hold this against the kernel's
/// count.
const RESIDENT_BYTES: usize = 4608 << 10;
/// DPDK's lists of huge pages, which it clears for every NUMA node.
const NODE_BYTES: usize = 1600 << 10;

/// What the driver's own structures live in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Heap {
    /// Taken as needed. This serves both transports.
    HugePages,
    /// Of a fixed size, and resident only where it is used. This serves TCP alone.
    Ordinary { size_mib: u32 },
}

static STARTED: OnceLock<Result<Heap, String>> = OnceLock::new();
static CHARGED: AtomicBool = AtomicBool::new(false);

/// Proof that the environment runs.
#[derive(Clone, Copy)]
pub(super) struct Env {
    heap: Heap,
}

impl Env {
    /// Starts the environment on `heap`, unless it runs already.
    pub fn start(heap: Heap) -> io::Result<Self> {
        // DPDK cannot try again after a failure, so that is remembered too.
        let started = STARTED.get_or_init(|| {
            with_small_pages(|| start(heap)).map(|()| heap).map_err(|cause| cause.to_string())
        });
        started.clone().map(|heap| Self { heap }).map_err(io::Error::other)
    }

    pub fn heap(self) -> Heap {
        self.heap
    }
}

fn start(heap: Heap) -> io::Result<()> {
    let lcores = CString::new(format!("0@({})", process_cpus()?))?;
    let heap_mib = match heap {
        Heap::HugePages => 0,
        Heap::Ordinary { size_mib } => size_mib,
    };
    // DPDK changes the affinity of the thread that starts it, so it gets one of its own.
    let thread = std::thread::Builder::new().name("spdk-start".to_owned()).spawn(move || {
        log::explained(|| {
            // SAFETY: `STARTED` lets this run once, and `lcores` outlives the call.
            let result =
                unsafe { spdk_sys::windrow_env_start(lcores.as_ptr(), heap_mib, log::receive) };
            (result == 0).then_some(())
        })
    })?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The main thread's CPUs, since the caller may be pinned. When DPDK's one core is spread over
/// them all, so is its interrupt thread.
fn process_cpus() -> io::Result<String> {
    let allowed = sched_getaffinity(Some(rustix::process::getpid()))?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    Ok(cpus.map(|cpu| cpu.to_string()).collect::<Vec<_>>().join(","))
}

fn numa_nodes() -> usize {
    let entries = std::fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("node")).count().max(1)
}

/// The duty to report the environment's memory. One open device has it, so that the devices'
/// overheads add up to the process's.
pub(super) struct Charge(());

impl Charge {
    pub fn take() -> Option<Self> {
        (!CHARGED.swap(true, Ordering::Relaxed)).then(|| Self(()))
    }

    pub fn bytes(&self) -> usize {
        match STARTED.get() {
            Some(Ok(Heap::HugePages)) => RESIDENT_BYTES + numa_nodes() * NODE_BYTES,
            _ => RESIDENT_BYTES,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        CHARGED.store(false, Ordering::Relaxed);
    }
}
