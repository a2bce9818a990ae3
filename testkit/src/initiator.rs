//! A guest whose kernel is connected to a target on the host's loopback, through nvme-tcp.

use std::path::Path;

use tempfile::TempDir;

use crate::nvmf_target::NQN;
use crate::{Guest, NvmfTarget, Running, skip_spdk};

/// In the order of loading. No kernel has them all.
const MODULES: [&str; 19] = [
    "e1000",
    "crct10dif_common",
    "crct10dif_generic",
    "crc-t10dif",
    "crc64",
    "crc64_rocksoft_generic",
    "crc64-rocksoft",
    "t10-pi",
    "hkdf",
    "nvme-auth",
    "nvme-keyring",
    "nvme-core",
    "nvme-fabrics",
    "nvme-tcp",
    "crc16",
    "crc32c_generic",
    "mbcache",
    "jbd2",
    "ext4",
];

/// A [`Guest`] that has a target's namespace as [`Self::DEVICE`].
pub struct Initiator {
    guest: Guest,
    folder: TempDir,
}

impl Initiator {
    /// The namespace's block device in the guest.
    pub const DEVICE: &str = "/dev/nvme0n1";

    /// A guest with one of the host's programs, or none if the test is reported as skipped.
    pub fn new(program: impl AsRef<Path>) -> Option<Self> {
        let guest = Guest::new()?.modules(&MODULES).program(program.as_ref());
        if !guest.has_module("nvme-tcp") || !guest.has_module("e1000") {
            skip_spdk("the guest's kernel lacks the module nvme-tcp or e1000");
            return None;
        }
        Some(Self { guest, folder: tempfile::tempdir().expect("a temporary folder") })
    }

    /// Returns once the device is there. The target must be on 127.0.0.1.
    pub fn boot(&mut self, target: &NvmfTarget) -> Running<'_> {
        // QEMU shows the host's loopback as 10.0.2.2, and the guest gets no route to anything else.
        let (port, device) = (target.port(), Self::DEVICE);
        let script = format!(
            "set -e
            mkdir -p /root /run
            ip address add 10.0.2.15/24 dev eth0
            ip link set eth0 up
            until [ $(cat /sys/class/net/eth0/carrier) = 1 ]; do sleep 0.1; done
            echo transport=tcp,traddr=10.0.2.2,trsvcid={port},nqn={NQN},reconnect_delay=1 \
                >/dev/nvme-fabrics
            until [ -b {device} ]; do sleep 0.1; done
            exec </dev/ttyS1
            stty raw -echo
            echo booted
            # On a terminal the shell would prompt. Busybox's cat can hold a pipe's input back.
            dd bs=4096 | sh"
        );
        let mut qemu = self.guest.command(self.folder.path(), &script);
        qemu.args(["-netdev", "user,id=host,ipv6=off", "-device", "e1000,netdev=host,romfile="]);
        qemu.args(["-serial", "stdio"]);
        Running::start(qemu, self.folder.path(), "sh")
    }
}
