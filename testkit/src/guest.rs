//! A guest that is only a kernel and busybox, and runs one script with its drives on vfio-pci.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::initramfs::Initramfs;
use crate::qemu::{Drive, GuestRun, KERNEL_FLAGS, PciSlot, Qemu};
use crate::{skip_spdk, tool};

/// In the order of loading. A kernel may lack some, or have them built in.
const MODULES: [&str; 7] = [
    "irqbypass",
    "iommufd",
    "vfio_virqfd",
    "vfio",
    "vfio_iommu_type1",
    "vfio-pci-core",
    "vfio-pci",
];

/// Where a kernel keeps the modules that any guest loads.
const MODULE_FOLDERS: [&str; 13] = [
    "block",
    "crypto",
    "drivers/iommu/iommufd",
    "drivers/net/ethernet/intel/e1000",
    "drivers/nvme/common",
    "drivers/nvme/host",
    "drivers/vfio",
    "drivers/vfio/pci",
    "fs",
    "fs/ext4",
    "fs/jbd2",
    "lib",
    "virt/lib",
];

/// The script's output and its status get a serial port each, apart from the kernel's console.
const INIT: &str = r#"#!/bin/busybox sh
set -e
/bin/busybox mkdir -p /dev /proc /sys /tmp /var/run /var/tmp /etc /busybox
/bin/busybox --install -s /busybox
export PATH=/bin:/busybox HOME=/tmp
ln -s busybox /bin/sh
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
ip link set lo up
echo '127.0.0.1 localhost' > /etc/hosts
printf '%s:x:%s:%s::/tmp:/bin/sh\n' root 0 0 user 1 1 > /etc/passwd
chmod 1777 /tmp /var/tmp
echo 64 > /proc/sys/vm/nr_hugepages
for module in /modules/*; do
    [ ! -e "$module" ] || insmod "$module"
done
echo 1 > /sys/devices/system/cpu/cpu1/online
for device in /sys/bus/pci/devices/*; do
    [ "$(cat "$device/class")" = 0x010802 ] || continue
    echo vfio-pci > "$device/driver_override"
    basename "$device" > /sys/bus/pci/drivers_probe
done
set +e
cd /tmp
sh /script < /dev/null > /dev/ttyS1 2>&1
echo $? > /dev/ttyS2
# Setting a port waits for what it has yet to send.
stty -F /dev/ttyS1 raw
stty -F /dev/ttyS2 raw
poweroff -f
"#;

/// A machine with 2 CPUs, 1 GiB of RAM of which 128 MiB is huge pages, busybox, a `user` beside
/// root, and no network but its own loopback. It is emulated in software, so it needs no privileges.
pub struct Guest {
    qemu: Qemu,
    busybox: PathBuf,
    kernel: PathBuf,
    /// The kernel's folder of modules.
    release: PathBuf,
    modules: Vec<PathBuf>,
    programs: Vec<PathBuf>,
    time_limit: Duration,
    iommu_bits: u8,
    has_gigantic_page: bool,
}

impl Guest {
    /// Finds what a guest needs, or reports the test as skipped. The kernel comes from `boot` and
    /// `lib/modules` under `$WINDROW_GUEST_ROOT`, or else under `/`.
    pub fn new() -> Option<Self> {
        Self::find().inspect_err(|reason| skip_spdk(&format!("no guest: {reason}"))).ok()
    }

    /// Adds one of the host's programs to the guest's search path.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.programs.push(path.into());
        self
    }

    /// Bounds each run, boot included. The default is five minutes.
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Sets the width of the IOMMU's addresses, which is 39 on desktops. The default is 48.
    pub fn iommu_bits(self, iommu_bits: u8) -> Self {
        Self { iommu_bits, ..self }
    }

    /// Adds one huge page of 1 GiB, and the RAM for it.
    pub fn gigantic_page(self) -> Self {
        Self { has_gigantic_page: true, ..self }
    }

    /// Where a drive is on the guest's bus, by its place in the list given to [`Self::run`].
    pub fn pci_address(drive: usize) -> String {
        PciSlot::Own.address(drive)
    }

    /// A drive, as `--device` names it.
    pub fn device(drive: usize) -> String {
        format!("spdk:{}", Self::pci_address(drive))
    }

    /// Boots with `drives` bound to vfio-pci, and runs a shell script as root.
    ///
    /// # Panics
    /// If the script does not end within the time limit, or the guest fails.
    pub fn run(&self, drives: &[Drive<'_>], script: &str) -> GuestRun {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let folder = folder.path();
        let mut qemu = self
            .command(folder, script)
            .args(Qemu::drives(drives))
            .args(["-serial", "file:output", "-serial", "file:status"])
            .stdin(Stdio::null())
            .spawn()
            .expect("QEMU runs");
        let deadline = Instant::now() + self.time_limit;
        while Instant::now() < deadline && matches!(qemu.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(50));
        }
        let _ = qemu.kill();
        let ending = qemu.wait().expect("QEMU ends");

        let output = Qemu::read(folder, "output");
        let Ok(status) = Qemu::read(folder, "status").trim().parse() else {
            panic!(
                "the guest failed, or ran past {:?} (QEMU: {ending})\n{}{output}",
                self.time_limit,
                Qemu::logs(folder)
            );
        };
        GuestRun { status, output }
    }

    /// Also loads those of these modules that the kernel has as files, in this order.
    pub(crate) fn modules(mut self, names: &[&str]) -> Self {
        self.modules.extend(find_modules(&self.release, names));
        self
    }

    /// Whether the module is among the files that will be loaded.
    pub(crate) fn has_module(&self, name: &str) -> bool {
        self.modules.iter().any(|file| is_module(file, name))
    }

    /// The QEMU that boots into `script`, whose output goes to the next serial port that is added.
    pub(crate) fn command(&self, folder: &Path, script: &str) -> Command {
        self.pack(folder, script);
        let pages = if self.has_gigantic_page { "hugepagesz=1G hugepages=1" } else { "" };
        let memory_gib = if self.has_gigantic_page { 6 } else { 1 };
        let mut qemu = self.qemu.command(folder, Some(self.iommu_bits), memory_gib);
        // Linux patches its own code as it boots, and on a busy host QEMU's other CPU can run a stale
        // copy and crash the guest. So that CPU is started by `INIT`.
        qemu.args([
            "-append",
            &format!("{KERNEL_FLAGS} maxcpus=1 {pages}"),
            "-initrd",
            "initramfs",
        ]);
        qemu.arg("-kernel").arg(&self.kernel);
        qemu
    }

    fn find() -> Result<Self, String> {
        let need = |name| tool(name).ok_or(format!("{name} is not installed"));
        let (qemu, busybox, _) = (Qemu::find()?, need("busybox")?, need("ldd")?);
        let root = PathBuf::from(std::env::var_os("WINDROW_GUEST_ROOT").unwrap_or("/".into()));
        let (kernel, release) = find_kernel(&root).ok_or(format!(
            "{} has no readable boot/vmlinuz-* with lib/modules; set WINDROW_GUEST_ROOT to an \
             unpacked kernel package",
            root.display()
        ))?;
        let time_limit = Duration::from_secs(300);
        Ok(Self {
            qemu,
            busybox,
            kernel,
            modules: find_modules(&release, &MODULES),
            release,
            programs: Vec::new(),
            time_limit,
            iommu_bits: 48,
            has_gigantic_page: false,
        })
    }

    fn pack(&self, folder: &Path, script: &str) {
        let files = Initramfs::new(folder.join("root"));
        for program in self.programs.iter().chain([&self.busybox]) {
            files.program(program);
        }
        for (index, module) in self.modules.iter().enumerate() {
            let name = module.file_name().expect("a module").display();
            files.copy(module, Path::new(&format!("/modules/{index:02}-{name}")));
        }
        files.script("/init", INIT);
        files.script("/script", script);
        files.pack(&self.busybox, &folder.join("initramfs"));
    }
}

/// A kernel under `root`, and its folder of modules.
fn find_kernel(root: &Path) -> Option<(PathBuf, PathBuf)> {
    let mut releases = entries(&root.canonicalize().ok()?.join("lib/modules"));
    releases.sort();
    releases.iter().rev().find_map(|release| {
        let kernel = root.join(format!("boot/vmlinuz-{}", release.file_name()?.display()));
        File::open(&kernel).ok()?;
        Some((kernel.canonicalize().ok()?, release.clone()))
    })
}

fn find_modules(release: &Path, names: &[&str]) -> Vec<PathBuf> {
    let files = MODULE_FOLDERS.map(|folder| entries(&release.join("kernel").join(folder))).concat();
    names
        .iter()
        .filter_map(|name| files.iter().find(|file| is_module(file, name)).cloned())
        .collect()
}

fn is_module(file: &Path, name: &str) -> bool {
    file.file_name().is_some_and(|own| own.to_string_lossy().starts_with(&format!("{name}.ko")))
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
