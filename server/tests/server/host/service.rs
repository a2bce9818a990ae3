//! The installed package under systemd, on a host that has no IOMMU.

use windrow_testkit::Drive;

use super::machine::{Machine, blank};
use crate::support::Setup;

const MAIN_PID: &str = "systemctl show --value -p MainPID windrow";

#[test]
fn the_service_runs_on_a_file_and_on_a_block_device_and_its_data_outlives_a_purge() {
    let setup = Setup::new();
    let Some(mut machine) = Machine::new(&setup) else { return };
    machine.0.remove_iommu();
    let files = ["a", "b"].map(|name| blank(&setup, name));
    let drives = [
        Drive { serial: Some("a"), multipath: true, ..Drive::new(&files[0]) },
        Drive { serial: Some("b"), ..Drive::new(&files[1]) },
    ];

    let mut host = machine.install(&drives);
    host.ok("systemctl is-active windrow; store_items file");
    assert_eq!(host.ok("stat_of io_backend; stat_of net_backend"), "uring\nepoll");
    let pid = host.ok(MAIN_PID);
    host.says(
        &format!("cat /proc/{pid}/status; ps -o user= {pid}; grep locked /proc/{pid}/limits"),
        &["CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2", "\nwindrow\n", "unlimited"],
    );

    // It lives through a reload and through more than the watchdog's time, but not a standstill.
    host.ok("systemctl reload windrow; sleep 50; check_items file");
    assert_eq!(host.ok(MAIN_PID), pid);
    host.ok(&format!("kill -STOP {pid}; await test ! -e /proc/{pid}"));
    host.says(
        "await systemctl -q is-active windrow; check_items file; journalctl -u windrow",
        &["Watchdog timeout"],
    );

    // An upgrade is in place. It leaves the old server running if the flags have a mistake.
    let pid = host.ok(MAIN_PID);
    host.says(
        "echo --no-such-flag >>/etc/windrow.conf; dpkg --install windrow_*.deb; check_items file",
        &["not upgraded, and serving as before", "--no-such-flag"],
    );
    host.ok("sed -i 's/--no-such-flag/--backend aio --net uring/' /etc/windrow.conf");
    host.says("dpkg --install windrow_*.deb; journalctl -u windrow", &["the index was kept"]);
    host.ok(&format!("sleep 50; test /proc/{pid}/exe -ef /usr/bin/windrow"));
    assert_eq!(host.ok(MAIN_PID), pid);
    assert_eq!(host.ok("check_items file; stat_of io_backend; stat_of net_backend"), "aio\nuring");

    let before = host.state();
    host.refuses("windrow-hw-setup setup $(disk a)", &["is behind no IOMMU", "or use --kernel"]);
    let device = "--device /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_a";
    host.says("windrow-hw-setup setup --kernel --user alice $(disk a)", &[device]);
    host.ok(&format!("as alice 'windrow format --force {device}'; udevadm settle"));
    host.says(
        "serve --device $(disk b) || systemctl stop windrow; journalctl -n 20 -u windrow",
        &["Permission denied"],
    );
    host.ok(&format!("systemctl reset-failed; serve {device}; store_items block"));
    host.shut_down();

    let mut host = machine.boot(&drives);
    host.says("check_items block; journalctl -b -1 -n 8 -u windrow", &["stopped cleanly"]);
    host.refuses("windrow-hw-setup undo", &["windrow (process "]);
    host.ok("systemctl stop windrow; windrow-hw-setup undo; udevadm settle");
    assert_eq!(host.state(), before);

    host.says("dpkg --purge windrow", &["data is kept in /var/lib/windrow"]);
    assert_eq!(host.ok("find /etc /usr -xdev -name '*windrow*'"), "");
    host.ok("dpkg --install windrow_*.deb; check_items file");
}
