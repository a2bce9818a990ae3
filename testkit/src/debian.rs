//! A whole Debian guest, with systemd and udev, whose disk lasts from one boot to the next.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::qemu::{Drive, KERNEL_FLAGS, Qemu, SECOND_NODE_BUS};
use crate::{Running, skip_spdk};

/// A machine of two NUMA nodes, with its own copy of the disk that `scripts/guest-image` makes.
pub struct Debian {
    qemu: Qemu,
    image: PathBuf,
    folder: TempDir,
    has_iommu: bool,
}

impl Debian {
    /// Copies the image in `$WINDROW_GUEST_IMAGE` into a temporary folder under `parent`, or
    /// reports the test as skipped.
    pub fn new(parent: &Path) -> Option<Self> {
        let found = Qemu::find().and_then(|qemu| Ok((qemu, find_image()?)));
        let (qemu, image) =
            found.inspect_err(|reason| skip_spdk(&format!("no Debian guest: {reason}"))).ok()?;
        let folder = TempDir::new_in(parent).expect("a temporary folder");
        // Unlike `fs::copy`, this keeps the holes.
        succeed(
            Command::new("cp").arg("--reflink=auto").arg(image.join("disk")).arg(folder.path()),
        );
        let debian = Self { qemu, image, folder, has_iommu: true };
        debian.share(&[]);
        Some(debian)
    }

    /// From the next boot, `tar -xf /dev/vdb` in the guest unpacks these files of the host's.
    pub fn share(&self, files: &[&Path]) {
        let mut tar = Command::new("tar");
        tar.args(["--files-from=/dev/null", "-cf"]).arg(self.folder.path().join("shared"));
        for file in files {
            let file = file.canonicalize().expect("a file to share");
            tar.arg("-C").args(file.parent()).args(file.file_name());
        }
        succeed(&mut tar);
    }

    /// From the next boot there is no IOMMU, as when the firmware has it off.
    pub fn remove_iommu(&mut self) {
        self.has_iommu = false;
    }

    /// Returns once systemd has started every service that is enabled.
    pub fn boot(&mut self, drives: &[Drive<'_>]) -> Running<'_> {
        let mut qemu = self.qemu.command(self.folder.path(), self.has_iommu.then_some(48), 1);
        for node in 0..2 {
            qemu.args(["-object", &format!("memory-backend-ram,id=ram{node},size=512M")]);
            qemu.args(["-numa", &format!("node,nodeid={node},cpus={node},memdev=ram{node}")]);
        }
        for (slot, name) in [(2, "disk"), (3, "shared")] {
            // The guest's flushes need not reach the host's disk, as only QEMU is ever killed.
            qemu.args([
                "-drive",
                &format!("id={name},if=none,format=raw,cache=unsafe,file={name}"),
            ]);
            qemu.args([
                "-device",
                &format!("virtio-blk-pci,drive={name},bus=pcie.0,addr={slot}.0"),
            ]);
        }
        qemu.args(SECOND_NODE_BUS)
            .args(Qemu::drives(drives))
            .args(["-serial", "stdio", "-append", &format!("{KERNEL_FLAGS} root=/dev/vda rw")])
            .arg("-kernel")
            .arg(self.image.join("kernel"))
            .arg("-initrd")
            .arg(self.image.join("initramfs"));
        Running::start(qemu, self.folder.path(), "bash")
    }
}

fn find_image() -> Result<PathBuf, String> {
    let folder = std::env::var_os("WINDROW_GUEST_IMAGE").map(PathBuf::from);
    let folder = folder.and_then(|folder| folder.canonicalize().ok());
    folder
        .filter(|folder| folder.join("disk").is_file())
        .ok_or("set WINDROW_GUEST_IMAGE to a folder that scripts/guest-image has filled".to_owned())
}

fn succeed(command: &mut Command) {
    let output = command.output().expect("the command runs");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
