//! The hardware of a QEMU guest: NVMe drives behind an IOMMU, for what may not be done to the host.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::tool;

/// The second line turns off defences that are slow to emulate.
pub(crate) const KERNEL_FLAGS: &str = "console=ttyS0 quiet panic=-1 intel_iommu=on \
    mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests";
/// The bus of [`PciSlot::SecondNode`], for a machine that has that node.
pub(crate) const SECOND_NODE_BUS: [&str; 4] = [
    "-device",
    "pxb-pcie,id=expander,bus=pcie.0,addr=18.0,bus_nr=128,numa_node=1",
    "-device",
    "pcie-root-port,id=second-node,bus=expander,chassis=1",
];
const FIRST_SLOT: usize = 4;

/// Where a drive is plugged in.
#[derive(Clone, Copy, Debug)]
pub enum PciSlot {
    /// A slot and an IOMMU group of its own, by its place in the list of drives.
    Own,
    /// A function of the chipset, in one IOMMU group with the SATA controller.
    Chipset,
    /// One of the functions of a card, which all share an IOMMU group. There must be a function 0.
    Card(u8),
    /// Behind a root port on NUMA node 1, which only a [`Debian`](crate::Debian) has.
    SecondNode,
}

impl PciSlot {
    /// The PCI address of the drive that has this place in the list.
    pub fn address(self, index: usize) -> String {
        match self {
            Self::Own => format!("0000:00:{:02x}.0", FIRST_SLOT + index),
            Self::Chipset => "0000:00:1f.4".to_owned(),
            Self::Card(function) => format!("0000:00:1e.{function}"),
            Self::SecondNode => "0000:81:00.0".to_owned(),
        }
    }

    fn properties(self, index: usize) -> String {
        match self {
            Self::Own => format!("bus=pcie.0,addr={:x}.0", FIRST_SLOT + index),
            Self::Chipset => "bus=pcie.0,addr=1f.4".to_owned(),
            Self::Card(function) => format!("bus=pcie.0,addr=1e.{function},multifunction=on"),
            Self::SecondNode => "bus=second-node".to_owned(),
        }
    }
}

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
    /// Without one, it is made from the drive's place in the list.
    pub serial: Option<&'a str>,
    /// Where it is on the bus.
    pub slot: PciSlot,
    /// Whether its namespace could be shared, so that Linux reaches it by native multipath.
    pub multipath: bool,
    /// With `multipath`, where a second controller of the same namespace is.
    pub second_port: Option<PciSlot>,
}

impl<'a> Drive<'a> {
    /// Sectors of 512 bytes with no metadata, transfers of up to 32 KiB, and a slot of its own.
    pub fn new(file: &'a Path) -> Self {
        Self {
            file,
            sector_bytes: 512,
            metadata_bytes: 0,
            mdts: 3,
            serial: None,
            slot: PciSlot::Own,
            multipath: false,
            second_port: None,
        }
    }

    fn arguments(&self, index: usize) -> Vec<String> {
        let Self { sector_bytes, metadata_bytes, mdts, .. } = self;
        let file = self.file.canonicalize().expect("the drive's file exists");
        let file = file.display().to_string().replace(',', ",,");
        let serial = self.serial.map_or_else(|| format!("windrow{index}"), str::to_owned);
        let place = self.slot.properties(index);
        let mut devices = vec![
            format!("nvme,id=nvme{index},serial={serial},{place},mdts={mdts}"),
            format!(
                "nvme-ns,bus=nvme{index},drive=file{index},ms={metadata_bytes},\
                 logical_block_size={sector_bytes},physical_block_size={sector_bytes}"
            ),
        ];
        if self.multipath {
            devices[0] += &format!(",subsys=subsystem{index}");
            if let Some(slot) = self.second_port {
                let place = slot.properties(index);
                devices.insert(1, format!("nvme,serial={serial},{place},subsys=subsystem{index}"));
            }
            devices.insert(0, format!("nvme-subsys,id=subsystem{index},nqn={serial}"));
        }
        let backing = format!("id=file{index},if=none,format=raw,discard=unmap,file={file}");
        let devices = devices.into_iter().flat_map(|device| ["-device".to_owned(), device]);
        ["-drive".to_owned(), backing].into_iter().chain(devices).collect()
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

pub(crate) struct Qemu(PathBuf);

impl Qemu {
    pub fn find() -> Result<Self, String> {
        if !cfg!(target_arch = "x86_64") {
            return Err("it runs the host's programs, which must be for x86-64".to_owned());
        }
        tool("qemu-system-x86_64").map(Self).ok_or("qemu-system-x86_64 is not installed".to_owned())
    }

    /// A machine with 2 CPUs and no network, emulated in software so that it needs no
    /// privileges. It runs in `folder`, where its first serial port and QEMU's messages are kept.
    pub fn command(&self, folder: &Path, iommu_bits: Option<u8>, memory_gib: u8) -> Command {
        let mut command = Command::new(&self.0);
        command
            .args(["-nodefaults", "-display", "none", "-no-reboot", "-accel", "tcg"])
            .args(["-machine", "q35", "-smp", "2", "-m", &format!("{memory_gib}G")])
            // Told that string moves are fast, Linux copies pages a byte at a time.
            // SPDK asks for the width of the IOMMU only on Intel's processors.
            .args(["-cpu", "max,vendor=GenuineIntel,erms=off,fsrm=off,la57=off"])
            .args(["-serial", "file:console"])
            .current_dir(folder)
            .stderr(File::create(folder.join("log")).expect("a log file"));
        if let Some(bits) = iommu_bits {
            command.args(["-device", &format!("intel-iommu,aw-bits={bits}")]);
        }
        command
    }

    pub fn drives(drives: &[Drive<'_>]) -> Vec<String> {
        drives.iter().enumerate().flat_map(|(index, drive)| drive.arguments(index)).collect()
    }

    /// What a serial port has put in a file.
    pub fn read(folder: &Path, name: &str) -> String {
        let bytes = std::fs::read(folder.join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).replace("\r\n", "\n")
    }

    pub fn logs(folder: &Path) -> String {
        Self::read(folder, "log") + &Self::read(folder, "console")
    }
}
