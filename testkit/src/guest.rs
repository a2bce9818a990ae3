//! A QEMU guest with emulated NVMe drives behind an IOMMU, for what may not be done to the host.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::initramfs::Initramfs;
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
const FIRST_SLOT: usize = 4;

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
echo 'root:x:0:0::/tmp:/bin/sh' > /etc/passwd
echo 64 > /proc/sys/vm/nr_hugepages
for module in /modules/*; do
    [ ! -e "$module" ] || insmod "$module"
done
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

/// An emulated NVMe controller with one namespace.
#[derive(Clone, Copy, Debug)]
pub struct Drive<'a> {
    /// The host's file that holds the namespace, and sets its size.
    pub file: &'a Path,
    /// The data in a sector.
    pub sector_bytes: u32,
    /// The metadata that goes with each sector.
    pub metadata_bytes: u32,
    /// One command moves at most `4096 << mdts` bytes.
    pub mdts: u8,
}

impl<'a> Drive<'a> {
    /// Sectors of 512 bytes with no metadata, and transfers of up to 32 KiB.
    pub fn new(file: &'a Path) -> Self {
        Self { file, sector_bytes: 512, metadata_bytes: 0, mdts: 3 }
    }

    fn arguments(&self, index: usize) -> [String; 6] {
        let Self { sector_bytes, metadata_bytes, mdts, .. } = self;
        let file = self.file.canonicalize().expect("the drive's file exists");
        let file = file.display().to_string().replace(',', ",,");
        let slot = FIRST_SLOT + index;
        [
            "-drive".to_owned(),
            format!("id=file{index},if=none,format=raw,discard=unmap,file={file}"),
            "-device".to_owned(),
            format!("nvme,id=nvme{index},serial=windrow{index},addr={slot:x}.0,mdts={mdts}"),
            "-device".to_owned(),
            format!(
                "nvme-ns,bus=nvme{index},drive=file{index},ms={metadata_bytes},\
                 logical_block_size={sector_bytes},physical_block_size={sector_bytes}"
            ),
        ]
    }
}

/// How a script ended.
#[derive(Debug)]
pub struct GuestRun {
    /// Its exit status.
    pub status: i32,
    /// Its standard output and standard error, together.
    pub output: String,
}

/// A machine with 2 CPUs, 1 GiB of RAM of which 128 MiB is huge pages, busybox, and no network but
/// its own loopback. It is emulated in software, so it needs no privileges.
pub struct Guest {
    qemu: PathBuf,
    busybox: PathBuf,
    kernel: PathBuf,
    modules: Vec<PathBuf>,
    programs: Vec<PathBuf>,
    time_limit: Duration,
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

    /// Where a drive is on the guest's bus, by its place in the list given to [`Self::run`].
    pub fn pci_address(drive: usize) -> String {
        format!("0000:00:{:02x}.0", FIRST_SLOT + drive)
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
        self.pack(folder, script);
        let mut qemu = Command::new(&self.qemu)
            .args(["-nodefaults", "-display", "none", "-no-reboot", "-accel", "tcg"])
            .args(["-machine", "q35", "-cpu", "max", "-smp", "2", "-m", "1G"])
            // With fewer bits SPDK falls back to physical addresses, unlike on real servers.
            .args(["-device", "intel-iommu,aw-bits=48"])
            .args(drives.iter().enumerate().flat_map(|(index, drive)| drive.arguments(index)))
            .args(["-serial", "file:console", "-serial", "file:output", "-serial", "file:status"])
            .args(["-append", "console=ttyS0 quiet panic=-1 intel_iommu=on mitigations=off"])
            .args(["-initrd", "initramfs", "-kernel"])
            .arg(&self.kernel)
            .current_dir(folder)
            .stdin(Stdio::null())
            .stderr(File::create(folder.join("log")).expect("a log file"))
            .spawn()
            .expect("QEMU runs");
        let deadline = Instant::now() + self.time_limit;
        while Instant::now() < deadline && matches!(qemu.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(50));
        }
        let _ = qemu.kill();
        let ending = qemu.wait().expect("QEMU ends");

        let read = |name| {
            let bytes = std::fs::read(folder.join(name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).replace("\r\n", "\n")
        };
        let output = read("output");
        let Ok(status) = read("status").trim().parse() else {
            panic!(
                "the guest failed, or ran past {:?} (QEMU: {ending})\n{}{}{output}",
                self.time_limit,
                read("log"),
                read("console")
            );
        };
        GuestRun { status, output }
    }

    fn find() -> Result<Self, String> {
        if !cfg!(target_arch = "x86_64") {
            return Err("it runs the host's programs, which must be for x86-64".to_owned());
        }
        let need = |name| tool(name).ok_or(format!("{name} is not installed"));
        let (qemu, busybox, _) = (need("qemu-system-x86_64")?, need("busybox")?, need("ldd")?);
        let root = PathBuf::from(std::env::var_os("WINDROW_GUEST_ROOT").unwrap_or("/".into()));
        let (kernel, modules) = find_kernel(&root).ok_or(format!(
            "{} has no readable boot/vmlinuz-* with lib/modules; set WINDROW_GUEST_ROOT to an \
             unpacked kernel package",
            root.display()
        ))?;
        let time_limit = Duration::from_secs(300);
        Ok(Self { qemu, busybox, kernel, modules, programs: Vec::new(), time_limit })
    }

    fn pack(&self, folder: &Path, script: &str) {
        let files = Initramfs::new(folder.join("root"));
        for program in self.programs.iter().chain([&self.busybox]) {
            files.program(program);
        }
        for (index, module) in self.modules.iter().enumerate() {
            let name = module.file_name().expect("a module").display();
            files.copy(module, Path::new(&format!("/modules/{index}-{name}")));
        }
        files.script("/init", INIT);
        files.script("/script", script);
        files.pack(&self.busybox, &folder.join("initramfs"));
    }
}

/// A kernel under `root`, and those of [`MODULES`] that it has as files.
fn find_kernel(root: &Path) -> Option<(PathBuf, Vec<PathBuf>)> {
    let mut releases = entries(&root.canonicalize().ok()?.join("lib/modules"));
    releases.sort();
    releases.iter().rev().find_map(|release| {
        let kernel = root.join(format!("boot/vmlinuz-{}", release.file_name()?.display()));
        File::open(&kernel).ok()?;
        let folders = ["virt/lib", "drivers/iommu/iommufd", "drivers/vfio", "drivers/vfio/pci"];
        let files = folders.map(|folder| entries(&release.join("kernel").join(folder))).concat();
        let file_of = |module| {
            let prefix = format!("{module}.ko");
            let named = |name: &std::ffi::OsStr| name.to_string_lossy().starts_with(&prefix);
            files.iter().find(|file| file.file_name().is_some_and(named)).cloned()
        };
        Some((kernel.canonicalize().ok()?, MODULES.into_iter().filter_map(file_of).collect()))
    })
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
