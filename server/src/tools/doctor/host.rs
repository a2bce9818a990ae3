//! The checks of the kernel, the limits, the memory and the CPUs.

use std::path::Path;

use core_affinity::CoreId;
use rustix::process::{Resource, getrlimit};
use windrow_engine::host::{HugePagePool, locked_bytes_max, pinned_bytes_per_drive, read_sysfs};
use windrow_engine::{Config, KernelBackend};

use super::Finding;
use crate::cli::ServeOptions;
use crate::net::{NetKind, Uring};
use crate::process::numa::Nodes;

const MIB: u64 = 1 << 20;
/// What the kernel counts against `fs.aio-max-nr` for one core's queue on one drive.
const AIO_REQUESTS: u64 = 256;

pub fn examine(
    serve: &ServeOptions,
    config: &Config,
    nodes: &Nodes,
    cpus: &[CoreId],
) -> Vec<Finding> {
    let pci_drives = config.devices.iter().filter(|spec| spec.pci_address().is_some()).count();
    let pinned_bytes =
        if pci_drives == 0 { 0 } else { pci_drives * pinned_bytes_per_drive(config).unwrap_or(0) };
    let pool = HugePagePool::for_bytes(pinned_bytes);
    let locked_bytes =
        pinned_bytes.next_multiple_of(pool.as_ref().map_or(1, |pool| pool.page_bytes));
    let is_demanded = serve.net == NetKind::Uring || config.backend == KernelBackend::Uring;
    let error = Uring::probe().err();
    let uses_aio = error.is_some() || config.backend == KernelBackend::Aio;
    let mut findings = vec![io_uring(error, is_demanded)];
    findings.extend(uses_aio.then(|| aio(config)));
    findings.extend([
        transparent_huge_pages(read_sysfs("/sys/kernel/mm/transparent_hugepage/enabled")),
        reserved_huge_pages(pool, pinned_bytes),
        iommu(pci_drives > 0),
        open_files(serve.descriptors(cpus.len())),
        locked_memory(locked_bytes as u64, serve.memory_limit),
        memory(serve.memory_limit),
        governor(Path::new("/sys/devices/system/cpu"), cpus),
        placement(nodes, cpus),
    ]);
    findings
}

fn io_uring(error: Option<std::io::Error>, is_demanded: bool) -> Finding {
    let Some(cause) = error else { return Finding::ok("io_uring", "it is available") };
    let advice = match number("/proc/sys/kernel/io_uring_disabled") {
        Some(1..) => "set the sysctl kernel.io_uring_disabled to 0",
        _ if cause.raw_os_error() == Some(libc::EINVAL) => "upgrade to Linux 5.19 or later",
        _ => "allow the io_uring system calls in the container's or the service's filter",
    };
    match is_demanded {
        true => Finding::fail("io_uring", format!("the flags ask for it: {cause}"), advice),
        false => Finding::warn("io_uring", format!("AIO will stand in: {cause}"), advice),
    }
}

fn aio(config: &Config) -> Finding {
    let Some(most) = number("/proc/sys/fs/aio-max-nr") else {
        return Finding::fail(
            "aio",
            "this kernel has no AIO",
            "use one with CONFIG_AIO, or io_uring",
        );
    };
    let taken = number("/proc/sys/fs/aio-nr").unwrap_or(0);
    let needed = AIO_REQUESTS * (config.cores * config.devices.len().max(1)) as u64;
    let found =
        format!("{needed} requests are needed, and {} are free", most.saturating_sub(taken));
    match taken + needed <= most {
        true => Finding::ok("aio", found),
        false => Finding::fail(
            "aio",
            found,
            format!("raise the sysctl fs.aio-max-nr to {}", taken + needed),
        ),
    }
}

fn transparent_huge_pages(setting: Option<String>) -> Finding {
    match setting.filter(|setting| !setting.contains("[never]")) {
        Some(_) => Finding::ok("huge_pages", "the index can use transparent ones"),
        None => Finding::warn(
            "huge_pages",
            "transparent ones are off, which slows a large index",
            "write madvise to /sys/kernel/mm/transparent_hugepage/enabled",
        ),
    }
}

fn reserved_huge_pages(pool: Option<HugePagePool>, needed_bytes: usize) -> Finding {
    let Some(HugePagePool { page_bytes, reserved, free, .. }) = pool else {
        return match needed_bytes {
            0 => Finding::ok("reserved_pages", "this kernel has none, and none are needed"),
            _ => Finding::fail("reserved_pages", "this kernel has none", "use the block devices"),
        };
    };
    let (needed, mib) = (needed_bytes.div_ceil(page_bytes), page_bytes >> 20);
    let found =
        format!("{free} of {reserved} pages of {mib} MiB are free, and {needed} are needed");
    if free >= needed {
        Finding::ok("reserved_pages", found)
    } else if reserved >= needed {
        Finding::warn("reserved_pages", found, "unless the server is what holds them, reserve more")
    } else {
        Finding::fail(
            "reserved_pages",
            found,
            format!("reserve {needed} or more with `windrow-hw-setup`"),
        )
    }
}

fn iommu(is_needed: bool) -> Finding {
    let groups = Path::new("/sys/kernel/iommu_groups").read_dir();
    match (groups.is_ok_and(|mut groups| groups.next().is_some()), is_needed) {
        (true, _) => Finding::ok("iommu", "it is on"),
        (false, false) => Finding::ok("iommu", "it is off, and only SPDK over PCIe needs it"),
        (false, true) => Finding::fail(
            "iommu",
            "it is off, and SPDK over PCIe needs it",
            "turn VT-d or AMD-Vi on in the firmware, and on Intel boot with intel_iommu=on",
        ),
    }
}

fn open_files(needed: u64) -> Finding {
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let found = format!("-c needs {needed}, and {most} are allowed");
    match most >= needed {
        true => Finding::ok("open_files", found),
        false => Finding::warn(
            "open_files",
            found,
            format!("raise `ulimit -Hn`, or LimitNOFILE, to {needed}"),
        ),
    }
}

/// The I/O buffers are under an eighth of `-m`, and half of the limit may go to them.
fn locked_memory(needed_bytes: u64, memory_bytes: u64) -> Finding {
    let Some(most) = locked_bytes_max() else {
        return Finding::ok("locked_memory", "it has no limit");
    };
    let found = format!("{} KiB may be locked", most >> 10);
    let advice = "make `ulimit -l`, or LimitMEMLOCK, unlimited";
    if most < needed_bytes {
        Finding::fail(
            "locked_memory",
            format!("{found}, and SPDK needs {}", needed_bytes >> 10),
            advice,
        )
    } else if most < (memory_bytes / 4).max(32 * MIB) {
        Finding::warn(
            "locked_memory",
            format!("{found}, so some I/O buffers stay unpinned"),
            advice,
        )
    } else {
        Finding::ok("locked_memory", found)
    }
}

fn memory(memory_bytes: u64) -> Finding {
    let system = rustix::system::sysinfo();
    let host_bytes = system.totalram as u64 * u64::from(system.mem_unit);
    // Any group above this process's may have the lowest limit.
    let groups = read_sysfs("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let limits = Path::new(own)
        .ancestors()
        .map(|group| Path::new("/sys/fs/cgroup").join(group).join("memory.max"));
    let (most, needed) =
        (limits.filter_map(number).fold(host_bytes, u64::min), memory_bytes / 10 * 11);
    let found = format!("-m and a tenth more is {} MiB, of {}", needed / MIB, most / MIB);
    match needed <= most {
        true => Finding::ok("memory", found),
        false => {
            Finding::fail("memory", found, format!("lower -m to under {}", most / 11 * 10 / MIB))
        }
    }
}

fn governor(folder: &Path, cpus: &[CoreId]) -> Finding {
    let of = |cpu: &CoreId| {
        Some((cpu.id, read_sysfs(folder.join(format!("cpu{}/cpufreq/scaling_governor", cpu.id)))?))
    };
    let governors: Vec<_> = cpus.iter().filter_map(of).collect();
    match governors.iter().find(|(_, governor)| governor != "performance") {
        None if governors.is_empty() => {
            Finding::ok("governor", "this kernel does not scale the CPUs")
        }
        None => Finding::ok("governor", "it is performance"),
        Some((cpu, governor)) => Finding::warn(
            "governor",
            format!("CPU {cpu} has {governor}, which slows the first requests after a lull"),
            "run `cpupower frequency-set -g performance`",
        ),
    }
}

fn placement(nodes: &Nodes, cpus: &[CoreId]) -> Finding {
    match &nodes.remote(cpus)[..] {
        [] => Finding::ok(
            "cores",
            format!("it prefers CPUs {:?}", cpus.iter().map(|cpu| cpu.id).collect::<Vec<_>>()),
        ),
        remote => Finding::warn(
            "cores",
            format!("CPUs {remote:?} are on another NUMA node than the drives"),
            "lower -t, or leave --cores out",
        ),
    }
}

fn number(path: impl AsRef<Path>) -> Option<u64> {
    read_sysfs(path)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::*;

    #[test]
    fn only_the_governors_of_the_cores_count() {
        let folder = tempfile::tempdir().unwrap();
        for (cpu, name) in ["performance\n", "powersave\n"].into_iter().enumerate() {
            let own = folder.path().join(format!("cpu{cpu}/cpufreq"));
            std::fs::create_dir_all(&own).unwrap();
            std::fs::write(own.join("scaling_governor"), name).unwrap();
        }
        let cpus = [0, 1].map(|id| CoreId { id });
        assert_eq!(governor(folder.path(), &cpus[..1]).verdict, Verdict::Ok);
        assert!(governor(folder.path(), &cpus).found.starts_with("CPU 1 has powersave"));
    }

    #[test]
    fn transparent_huge_pages_need_only_be_allowed() {
        let verdict = |text: &str| transparent_huge_pages(Some(text.to_owned())).verdict;
        assert_eq!(verdict("always [madvise] never"), Verdict::Ok);
        assert_eq!(verdict("always madvise [never]"), Verdict::Warn);
    }
}
