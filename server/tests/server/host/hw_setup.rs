//! `windrow-hw-setup` on emulated drives.

use std::process::Command;

use windrow_testkit::{Drive, PciSlot};

use super::machine::{Machine, blank};
use crate::support::{Setup, output_of};

/// The addresses of the first two drives in slots of their own, and of the other slots.
const FIRST: &str = "0000:00:04.0";
const SECOND: &str = "0000:00:05.0";
const FAR: &str = "0000:81:00.0";
const CHIPSET: &str = "0000:00:1f.4";

#[test]
fn drives_are_set_up_serve_through_a_power_cut_and_are_given_back() {
    let setup = Setup::new();
    let Some(mut machine) = Machine::with_spdk(&setup) else { return };
    let files = ["a", "b"].map(|name| blank(&setup, name));
    let drives = [
        Drive { serial: Some("a"), ..Drive::new(&files[0]) },
        Drive {
            serial: Some("b"),
            slot: PciSlot::SecondNode,
            multipath: true,
            ..Drive::new(&files[1])
        },
    ];
    let devices = format!("--device spdk:{FIRST} --device spdk:{FAR}");
    let set_up = format!("windrow-hw-setup setup --user alice {FIRST} {FAR}");

    let mut host = machine.install(&drives);
    // The host has huge pages of its own, which must outlast all this.
    host.ok("echo vm.nr_hugepages=4 >/etc/sysctl.d/pages.conf; sysctl --system >/dev/null");
    host.ok("systemctl stop windrow");
    let before = host.state();
    host.says("windrow-hw-setup list", &[FIRST, FAR, "64M  nvme", "QEMU NVMe Ctrl (b)\n  usable"]);
    host.says(
        "windrow-hw-setup setup --dry-run $(disk a) /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_b",
        &["would reserve 36 huge pages of 2 MiB on NUMA node 1", &format!("would bind {FAR}")],
    );
    assert_eq!(host.state(), before);

    host.says(&set_up, &[&format!("--device spdk:{FAR}")]);
    assert_eq!(host.ok(&format!("drivers {FIRST} {FAR}")), "vfio-pci vfio-pci");
    // The first drive is on no node, so its pages are on node 0.
    assert_eq!(host.ok("huge_pages"), "38 38");
    let after = host.state();
    host.says(&set_up, &["Nothing needed changing"]);
    host.ok("udevadm trigger --settle --subsystem-match=vfio; windrow-hw-setup undo --dry-run");
    assert_eq!(host.state(), after);

    // From a login, and with enough RAM for the largest buffers that windrow ever takes.
    host.ok(&format!(
        "as alice 'windrow -d -P pid -m 1024 --durability always {devices}'
        [[ $(stat_of io_backend) == spdk && $(ps -o user= -C windrow) == alice ]]
        store_items login"
    ));
    host.refuses("windrow-hw-setup undo", &["windrow (process ", "stop it first"]);
    host.ok("pid=$(</home/alice/pid); kill -9 $pid; await test ! -e /proc/$pid");
    host.says(&set_up, &["remove /var/tmp/spdk_pci_lock_"]);

    host.ok(&format!("serve {devices}; check_items login"));
    assert_eq!(host.ok("stat_of io_backend; ps -o user= -C windrow"), "spdk\nwindrow");
    host.says(&set_up, &["Nothing needed changing"]);
    host.says("windrow-hw-setup list", &[&format!("(b)\n  set up: --device spdk:{FAR}")]);
    host.ok("await eval '[[ $(stat_of drive_1_temperature_celsius) ]]'");
    host.ok("as alice 'windrow doctor --config /etc/windrow.conf'");
    host.ok("store_items service");
    host.cut_power();

    let mut host = machine.boot(&drives);
    host.ok("systemctl is-active windrow-hw-setup; check_items service");
    assert_eq!(host.ok("stat_of io_backend; stat_of devices"), "spdk\n2");
    assert_eq!(host.state(), after);
    host.refuses("windrow-hw-setup undo", &["windrow (process "]);
    host.ok(&format!("systemctl stop windrow; windrow-hw-setup undo {FAR}"));
    assert_eq!(host.ok(&format!("drivers {FIRST} {FAR}; huge_pages")), "vfio-pci nvme\n38 2");
    host.ok("windrow-hw-setup undo");
    assert_eq!(host.state(), before);
    host.says("windrow-hw-setup undo", &["Nothing needed changing"]);
    host.cut_power();

    let mut host = machine.boot(&drives);
    assert_eq!(host.state(), before);
    host.says("windrow-hw-setup list", &["usable, and holds a windrow store"]);
    host.ok("systemctl stop windrow; windrow -d -u windrow --device $(disk a) --device $(disk b)
        check_items service");
}

#[test]
fn a_drive_that_is_in_use_or_holds_data_is_refused() {
    let setup = Setup::new();
    let Some(mut machine) = Machine::new(&setup) else { return };
    let files = ["a", "b", "c"].map(|name| blank(&setup, name));
    let mut host = machine.install(&[
        Drive { serial: Some("a"), ..Drive::new(&files[0]) },
        Drive { serial: Some("b"), multipath: true, ..Drive::new(&files[1]) },
        Drive { serial: Some("c"), slot: PciSlot::Chipset, ..Drive::new(&files[2]) },
    ]);
    host.ok("systemctl stop windrow");
    host.ok(r"[[ $(echo /sys/class/block/nvme*c*n1) != *\** ]]");

    // The first drive is sound, and must be left alone too.
    let both = format!("windrow-hw-setup setup {FIRST} {SECOND}");
    let hold = |script: &str| format!("{script} & echo $! >holder; await test -e held; rm held");
    let hidden = hold("unshare -m sh -c \"mount $b /mnt; touch held; exec sleep 999\"");
    let open = hold("sh -c 'touch held; exec sleep 999' <$b");
    let release = "kill $(<holder); await test ! -e /proc/$(<holder)";
    for (change, cause) in [
        ("mkfs.ext4 -q $b", "holds data (ext4); if that is not needed, erase it with `wipefs"),
        ("mount $b /mnt", "is mounted on /mnt; unmount it"),
        (&format!("umount /mnt; {hidden}"), "cannot be had alone (Device or resource busy)"),
        (&format!("{release}; wipefs -a $b; {open}"), "is open in sleep (process"),
        (&format!("{release}; mkswap $b; swapon $b"), "is swap space; run `swapoff"),
        ("swapoff $b; wipefs -a $b; dmsetup create v --table \"0 64 linear $b 0\"", "part of dm-0"),
        ("dmsetup remove --retry v; losetup /dev/loop0 $b", "is under a loop device"),
        ("losetup -d /dev/loop0; echo , | sfdisk -q -X gpt $b", "holds data (PMBR, gpt)"),
        ("mkfs.ext4 -q ${b}p1; mount ${b}p1 /mnt", "p1 is mounted on /mnt"),
    ] {
        host.ok(&format!("b=$(disk b); {change}; udevadm settle"));
        host.refuses(&both, &[&format!("{SECOND} is refused: /dev/nvme"), cause]);
    }
    host.says("windrow-hw-setup list", &["not usable: /dev/nvme", "not for SPDK, as its IOMMU"]);
    host.refuses("windrow-hw-setup setup $(disk b)p1", &["is not a whole NVMe drive"]);
    host.refuses("windrow-hw-setup setup --kernel $(disk b)", &["is mounted on /mnt"]);
    host.ok("umount /mnt; wipefs -a $(disk b); udevadm settle");

    let one = format!("windrow-hw-setup setup {FIRST}");
    host.refuses(&format!("windrow-hw-setup setup {CHIPSET}"), &["also holds 0000:00:1f."]);
    host.refuses("windrow-hw-setup setup 00:02.0", &["there is no NVMe drive at this address"]);
    host.refuses(&format!("{one} --user bob"), &["there is no user 'bob'"]);
    host.refuses(&format!("as alice '/usr/sbin/{one}'"), &["run this with sudo"]);
    // There is room for the first drive's pages, so that one is taken and must be given back.
    host.refuses(
        &format!("{both} --huge-pages 130"),
        &[&format!("bind {FIRST} to nvme\nfree 130"), "lower"],
    );
    host.ok(&format!("echo {FIRST} >/sys/bus/pci/drivers/nvme/unbind"));
    host.refuses(&one, &["bound to no driver, so what it holds cannot be checked"]);
}

#[test]
fn what_the_kernel_cannot_part_is_taken_together_or_not_at_all() {
    let setup = Setup::new();
    let Some(mut machine) = Machine::with_spdk(&setup) else { return };
    let files = ["a", "b", "c"].map(|name| blank(&setup, name));
    let mut host = machine.install(&[
        Drive { multipath: true, second_port: Some(PciSlot::SecondNode), ..Drive::new(&files[0]) },
        Drive { slot: PciSlot::Card(0), ..Drive::new(&files[1]) },
        Drive { slot: PciSlot::Card(1), ..Drive::new(&files[2]) },
    ]);
    host.ok("systemctl stop windrow");
    let before = host.state();
    host.refuses(&format!("windrow-hw-setup setup {FIRST}"), &["through another controller"]);

    host.refuses("windrow-hw-setup setup 00:1e.0", &["also holds 0000:00:1e.1, which nvme drives"]);
    host.ok("windrow-hw-setup setup 00:1e.0 00:1e.1");
    host.ok("devices='--device spdk:0000:00:1e.0 --device spdk:0000:00:1e.1'
        windrow format --force $devices; serve $devices; store_items both; check_items both
        systemctl stop windrow");
    host.refuses("windrow-hw-setup setup --kernel 00:1e.0", &["set up for another driver"]);
    host.refuses("windrow-hw-setup undo 00:1e.0", &["undo both together"]);
    host.ok("windrow-hw-setup undo");
    assert_eq!(host.state(), before);
}

#[test]
fn a_boot_takes_no_drive_that_has_changed() {
    let setup = Setup::new();
    let Some(mut machine) = Machine::new(&setup) else { return };
    let names = ["a", "b", "c", "d", "e"];
    let files = names.map(|name| blank(&setup, name));
    let [a, b, c, d, e] =
        [0, 1, 2, 3, 4].map(|n| Drive { serial: Some(names[n]), ..Drive::new(&files[n]) });
    let all = format!("{FIRST} {SECOND} 0000:00:06.0 0000:00:07.0");

    // From a checkout, which is gone by the next boot.
    let mut host = machine.install(&[a, b, c, d]);
    host.ok("systemctl disable --now windrow");
    host.ok(&format!("hw-setup/windrow-hw-setup setup --huge-pages 5 {all}; rm -r hw-setup; sync"));
    host.cut_power();

    // `a` gets a file system, `b` is replaced, `c` moves to another slot, and `d` stays.
    output_of(Command::new("/sbin/mkfs.ext4").arg("-q").arg(a.file));
    let spare = blank(&setup, "f");
    let c = Drive { slot: PciSlot::SecondNode, ..c };
    let mut host = machine.boot(&[a, e, Drive::new(&spare), d, c]);
    assert_eq!(host.ok(&format!("drivers {all} {FAR}")), "nvme nvme nvme vfio-pci nvme");
    assert_eq!(host.ok("huge_pages"), "5 0");
    host.says(
        "systemctl is-failed windrow-hw-setup; journalctl -b -u windrow-hw-setup",
        &["holds data (ext4)", "(b) is no longer there", &format!("(c) has moved to {FAR}")],
    );
    host.says(
        &format!("windrow-hw-setup setup --huge-pages 5 {SECOND} {FAR}"),
        &["remove /var/lib/windrow-hw-setup/0000:00:06.0"],
    );
    host.ok(&format!("windrow-hw-setup undo {FIRST}; systemctl restart windrow-hw-setup"));
    assert_eq!(host.ok(&format!("drivers {all} {FAR}")), "nvme vfio-pci nvme vfio-pci vfio-pci");

    // Removing the package takes the tool away, so that undoes all.
    host.ok("dpkg --remove windrow");
    assert_eq!(
        host.ok(&format!("drivers {all} {FAR}; huge_pages")),
        "nvme nvme nvme nvme nvme\n0 0"
    );
    assert_eq!(host.ok("find /etc /usr /var/lib -xdev -name 'windrow-*'"), "");
}
