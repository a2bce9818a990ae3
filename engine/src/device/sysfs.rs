//! What the kernel tells of drives under `/sys`.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::{PAGE_BYTES, write_unit_from};
use crate::base::device_spec::DeviceSpec;

/// How the kernel names the disks of NBD, Ceph, DRBD, ATA over Ethernet and RNBD, and those of ublk,
/// whose server can be restarted like a target.
const NETWORK_DISK_PREFIXES: [&str; 6] = ["nbd", "rbd", "drbd", "etherd", "rnbd", "ublkb"];
/// The classes that a SCSI host has if it is an initiator of iSCSI, Fibre Channel or SRP.
const NETWORK_HOST_CLASSES: [&str; 3] = ["iscsi_host", "fc_host", "srp_host"];
/// How far devices that are made of others are followed.
const STACK_DEPTH_MAX: usize = 16;

/// A small file's text, without its line end.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The NUMA node that a device's drive is attached to, if the kernel knows.
pub fn numa_node_of(spec: &DeviceSpec) -> Option<usize> {
    match spec.as_path() {
        Some(path) => Disk::under(path)?.numa_node(),
        None => PciDevice::at(spec.pci_address()?).numa_node(),
    }
}

/// Whether a block device is only a part of its [`Disk`].
pub(super) fn is_partition(device: &File) -> bool {
    device.metadata().is_ok_and(|metadata| block_folder(metadata.rdev()).join("partition").exists())
}

/// A whole block device, by its folder.
pub struct Disk(PathBuf);

impl Disk {
    /// The one that `path` is, or is a partition of, or whose file system has it or would.
    pub fn under(path: &Path) -> Option<Self> {
        let metadata =
            std::path::absolute(path).ok()?.ancestors().find_map(|one| one.metadata().ok())?;
        Self::holding(&metadata)
    }

    pub(super) fn holding(metadata: &std::fs::Metadata) -> Option<Self> {
        Self::numbered(if is_block(metadata) { metadata.rdev() } else { metadata.dev() })
    }

    /// None for a regular file.
    pub(super) fn of(device: &File) -> Option<Self> {
        Self::numbered(device.metadata().ok().filter(is_block)?.rdev())
    }

    fn numbered(id: u64) -> Option<Self> {
        Self::at(&block_folder(id))
    }

    /// `folder` may be a link, and may be a partition's.
    fn at(folder: &Path) -> Option<Self> {
        let mut folder = folder.canonicalize().ok()?;
        if folder.join("partition").exists() {
            folder.pop();
        }
        Some(Self(folder))
    }

    /// Whether a finished write can be lost until a flush.
    pub fn has_volatile_cache(&self) -> bool {
        read(self.0.join("queue/write_cache")).as_deref() != Some("write through")
    }

    pub(super) fn discards(&self) -> bool {
        read(self.0.join("queue/discard_max_bytes")).is_some_and(|bytes| bytes != "0")
    }

    /// The largest of its drives'. Linux gives an NVMe namespace's preferred write granularity as
    /// `minimum_io_size`. RAID and thin volumes give their chunk size there, so they are not asked.
    pub(super) fn write_unit_bytes(&self) -> usize {
        let drives = self.stack().into_iter().filter(|disk| disk.members().is_empty());
        let stated =
            drives.filter_map(|disk| read(disk.0.join("queue/minimum_io_size"))?.parse().ok());
        stated.map(write_unit_from).max().unwrap_or(PAGE_BYTES)
    }

    pub(super) fn is_nvme(&self) -> bool {
        self.is_named("nvme")
    }

    /// Whether any of its data is kept by a target, which can crash while this host runs on.
    pub(super) fn is_on_a_network(&self) -> bool {
        let is_initiator =
            |folder: &Path| NETWORK_HOST_CLASSES.iter().any(|class| folder.join(class).exists());
        self.stack().iter().any(|disk| {
            disk.is_on_a_fabric()
                || NETWORK_DISK_PREFIXES.iter().any(|prefix| disk.is_named(prefix))
                || disk.0.ancestors().any(is_initiator)
        })
    }

    /// Whether it is an NVMe namespace that is reached over a network.
    pub(super) fn is_on_a_fabric(&self) -> bool {
        let folders = std::iter::once(self.0.join("device")).chain(self.linked_controllers());
        folders.filter_map(|folder| read(folder.join("transport"))).any(|name| name != "pcie")
    }

    /// That of the nearest thing above it that has one.
    pub(super) fn numa_node(&self) -> Option<usize> {
        let mut folders = std::iter::once(self.0.clone()).chain(self.linked_controllers());
        folders.find_map(|folder| folder.ancestors().find_map(numa_node))
    }

    fn is_named(&self, prefix: &str) -> bool {
        self.0
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    }

    /// The disks that it is made of, if it is a device of RAID, the device mapper or the loop driver.
    fn members(&self) -> Vec<Self> {
        let linked = self.0.join("slaves").read_dir().into_iter().flatten().flatten();
        let backing = read(self.0.join("loop/backing_file"));
        let backing = backing.and_then(|path| Self::under(Path::new(&path)));
        linked.filter_map(|entry| Self::at(&entry.path())).chain(backing).collect()
    }

    /// Itself, its members, their members and so on.
    fn stack(&self) -> Vec<Self> {
        let below = |level: &Vec<Self>| Some(level.iter().flat_map(Self::members).collect());
        let levels = std::iter::successors(Some(vec![Self(self.0.clone())]), below);
        levels.take(STACK_DEPTH_MAX).flatten().collect()
    }

    /// A multipath NVMe disk is under no controller, but its subsystem links to them.
    fn linked_controllers(&self) -> impl Iterator<Item = PathBuf> {
        let linked = self.0.join("device").read_dir().into_iter().flatten().flatten();
        linked
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"nvme"))
            .filter_map(|entry| entry.path().canonicalize().ok())
    }
}

/// A function on the PCI bus, by its folder.
pub struct PciDevice(PathBuf);

impl PciDevice {
    /// `address` is in full, as `0000:5e:00.0`.
    pub fn at(address: &str) -> Self {
        Self(Path::new("/sys/bus/pci/devices").join(address))
    }

    /// Whether the bus has it.
    pub fn is_present(&self) -> bool {
        self.0.exists()
    }

    /// Why SPDK cannot drive it, and the way out.
    pub fn obstacle(&self) -> Option<String> {
        const NVME_CLASS: &str = "0x010802";
        Some(match (read(self.0.join("class")), self.link("driver")) {
            (None, _) => {
                "is not on this host's PCI bus; `windrow-hw-setup list` shows what is".to_owned()
            }
            (Some(class), _) if class != NVME_CLASS => {
                "is not an NVMe controller; `windrow-hw-setup list` shows those".to_owned()
            }
            (_, Some(driver)) if driver == "vfio-pci" => return None,
            (_, driver) => format!(
                "is bound to {}, not to vfio-pci; bind it with `windrow-hw-setup`",
                driver.as_deref().unwrap_or("no driver")
            ),
        })
    }

    /// The node through which its IOMMU group is opened.
    pub fn vfio_node(&self) -> PathBuf {
        let group = self.link("iommu_group").unwrap_or_default();
        let unguarded = PathBuf::from(format!("/dev/vfio/noiommu-{group}"));
        if unguarded.exists() { unguarded } else { Path::new("/dev/vfio").join(group) }
    }

    pub(super) fn numa_node(&self) -> Option<usize> {
        numa_node(&self.0)
    }

    fn link(&self, name: &str) -> Option<String> {
        Some(self.0.join(name).read_link().ok()?.file_name()?.to_string_lossy().into_owned())
    }
}

/// The file holds -1 where the firmware does not say.
fn numa_node(folder: &Path) -> Option<usize> {
    read(folder.join("numa_node"))?.parse().ok()
}

fn block_folder(id: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", rustix::fs::major(id), rustix::fs::minor(id)).into()
}

fn is_block(metadata: &Metadata) -> bool {
    metadata.file_type().is_block_device()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_disk_has_its_controllers_node_and_transport_through_multipath_too() {
        let root = tempfile::tempdir().unwrap();
        let [plain, shared] = ["pci/nvme/nvme0/nvme0n1", "subsystem/nvme0n2"].map(|path| {
            std::fs::create_dir_all(root.path().join(path)).unwrap();
            Disk(root.path().join(path))
        });
        [&plain, &shared].iter().for_each(|disk| symlink("..", disk.0.join("device")).unwrap());
        symlink("../pci/nvme/nvme0", root.path().join("subsystem/nvme0")).unwrap();
        for (text, node) in [("-1\n", None), ("1\n", Some(1))] {
            std::fs::write(root.path().join("pci/numa_node"), text).unwrap();
            assert_eq!([plain.numa_node(), shared.numa_node()], [node; 2]);
        }
        for (text, is_remote) in [("pcie\n", false), ("tcp\n", true)] {
            std::fs::write(root.path().join("pci/nvme/nvme0/transport"), text).unwrap();
            assert_eq!([plain.is_on_a_fabric(), shared.is_on_a_fabric()], [is_remote; 2]);
            assert_eq!([plain.is_on_a_network(), shared.is_on_a_network()], [is_remote; 2]);
        }
    }

    fn make_disk(root: &Path, path: &str) -> Disk {
        std::fs::create_dir_all(root.join(path).join("queue")).unwrap();
        Disk(root.join(path))
    }

    /// A device of the device mapper, on the first partition of each disk.
    fn stack_on(root: &Path, name: &str, disks: &[&Disk]) -> Disk {
        let stacked = make_disk(root, &format!("virtual/block/{name}"));
        std::fs::create_dir(stacked.0.join("slaves")).unwrap();
        for (number, disk) in disks.iter().enumerate() {
            let partition = disk.0.join("p1");
            std::fs::create_dir_all(&partition).unwrap();
            std::fs::write(partition.join("partition"), "1\n").unwrap();
            symlink(partition, stacked.0.join(format!("slaves/{number}"))).unwrap();
        }
        stacked
    }

    #[test]
    fn a_write_unit_is_a_drives_own_and_a_power_of_two_from_4_to_64_kib() {
        let root = tempfile::tempdir().unwrap();
        let state = |disk: &Disk, text| std::fs::write(disk.0.join("queue/minimum_io_size"), text);
        let [one, other] = ["nvme0n1", "nvme1n1"].map(|name| make_disk(root.path(), name));
        let volume = stack_on(root.path(), "dm-0", &[&one, &other]);
        state(&volume, "65536\n").unwrap();
        state(&other, "4096\n").unwrap();
        assert_eq!(one.write_unit_bytes(), 4096);
        for (text, kib) in [
            ("0\n", 4),
            ("512\n", 4),
            ("8192\n", 8),
            ("16384\n", 16),
            ("49152\n", 4),
            ("65536\n", 64),
            ("131072\n", 4),
            ("none\n", 4),
        ] {
            state(&one, text).unwrap();
            assert_eq!(
                [one.write_unit_bytes(), volume.write_unit_bytes()],
                [kib << 10; 2],
                "{text}"
            );
        }
    }

    #[test]
    fn a_disk_is_on_a_network_if_any_disk_below_it_is() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let sata = make_disk(root, "pci/ata1/host0/target0:0:0/0:0:0:0/block/sda");
        let iscsi = make_disk(root, "platform/host1/session1/target1:0:0/1:0:0:0/block/sdb");
        std::fs::create_dir(root.join("platform/host1/iscsi_host")).unwrap();
        let nbd = make_disk(root, "virtual/block/nbd0");
        let local = stack_on(root, "dm-0", &[&sata]);
        let mixed = stack_on(root, "dm-1", &[&sata, &iscsi]);
        let upper = stack_on(root, "dm-2", &[&local, &mixed]);
        assert!([iscsi, nbd, mixed, upper].iter().all(Disk::is_on_a_network));
        assert!(![sata, local].iter().any(Disk::is_on_a_network));
    }
}
