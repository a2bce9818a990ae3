//! A whole Debian guest, with systemd and udev, whose disk lasts from one boot to the next.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::qemu::{Drive, GuestRun, KERNEL_FLAGS, Qemu, SECOND_NODE_BUS};
use crate::skip_spdk;

/// For a boot, or for one script.
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// Starts the line that follows a script's output, and holds its status.
const END: &str = "the script ended with ";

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
        let mut process = qemu
            .args(SECOND_NODE_BUS)
            .args(Qemu::drives(drives))
            .args(["-serial", "stdio", "-append", &format!("{KERNEL_FLAGS} root=/dev/vda rw")])
            .arg("-kernel")
            .arg(self.image.join("kernel"))
            .arg("-initrd")
            .arg(self.image.join("initramfs"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("QEMU runs");
        let port = BufReader::new(process.stdout.take().expect("a pipe"));
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let mut lines = port.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        let running = Running { process, lines, folder: self.folder.path() };
        running.read_until("booted");
        running
    }
}

/// A guest that has booted. Its power is cut when this is dropped.
pub struct Running<'a> {
    process: Child,
    lines: Receiver<String>,
    folder: &'a Path,
}

impl Running<'_> {
    /// Runs a script in `bash -e`, as root and in `/root`.
    ///
    /// # Panics
    /// If it does not end in time, or the guest fails.
    pub fn run(&mut self, script: &str) -> GuestRun {
        let quoted = script.replace('\'', r"'\''");
        // Through a file, as the port is slow and a background job would write to it later.
        self.send(&format!(
            "cd /root; bash -eo pipefail -c '{quoted}' </dev/null >/run/output 2>&1; status=$?; \
             cat /run/output; rm /run/output; printf '\\n{END}%s\\n' $status"
        ));
        let (output, status) = self.read_until(END);
        GuestRun { status: status.parse().expect("a status"), output: output.trim_end().to_owned() }
    }

    /// Kills QEMU, which loses all that is in the guest's RAM.
    pub fn cut_power(self) {}

    /// Stops every service, and waits for the machine to turn itself off.
    pub fn shut_down(mut self) {
        self.send("systemctl poweroff");
        while self.lines.recv_timeout(TIME_LIMIT).is_ok() {}
        let deadline = Instant::now() + Duration::from_secs(10);
        while self.process.try_wait().expect("QEMU's status").is_none() {
            assert!(Instant::now() < deadline, "the guest runs on\n{}", Qemu::logs(self.folder));
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn send(&mut self, line: &str) {
        let port = self.process.stdin.as_mut().expect("a pipe");
        writeln!(port, "{line}").expect("QEMU runs");
    }

    /// The lines before the first that starts with `start`, and the rest of that one.
    fn read_until(&self, start: &str) -> (String, String) {
        let (deadline, mut before) = (Instant::now() + TIME_LIMIT, String::new());
        loop {
            let line = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let line = line.unwrap_or_else(|cause| {
                panic!("the guest failed ({cause})\n{}{before}", Qemu::logs(self.folder))
            });
            match line.strip_prefix(start) {
                Some(rest) => return (before, rest.to_owned()),
                None => before.extend([&line, "\n"]),
            }
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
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
