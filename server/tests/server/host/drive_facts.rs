//! What the server learns from a drive, with either driver: its NUMA node and its health.

use windrow_testkit::{Drive, PciSlot};

use super::machine::{Host, Machine, blank};
use crate::support::Setup;

/// The CPUs and the memory policy of the core's thread.
const PLACE: &str = r"core=$(dirname $(grep -l '^core' /proc/$(pidof windrow)/task/*/comm))
    sed -n 's/^Cpus_allowed_list:\s*//p' $core/status; cut -d' ' -f2 $core/numa_maps | sort -u";

#[test]
fn the_server_stays_on_its_drives_node_and_reports_its_health() {
    let setup = Setup::new();
    let Some(mut machine) = Machine::with_spdk(&setup) else { return };
    let file = blank(&setup, "a");
    let drive = Drive {
        serial: Some("a"),
        slot: PciSlot::SecondNode,
        multipath: true,
        ..Drive::new(&file)
    };
    let mut host = machine.install(&[drive]);

    // The kernel gives a drive's health only to root.
    host.ok(
        "systemctl stop windrow; windrow -d -u root -t 1 --admin 127.0.0.1:9150 --device $(disk a)",
    );
    check(&mut host, "uring");
    host.says("windrow doctor --device $(disk a)", &["of its rated life"]);
    host.ok("pid=$(pidof windrow); kill $pid; await test ! -e /proc/$pid");

    let device = format!("--device spdk:{}", drive.slot.address(0));
    host.ok(&format!(
        "windrow-hw-setup setup $(disk a); serve -t 1 --admin 127.0.0.1:9150 {device}"
    ));
    check(&mut host, "spdk");

    host.says(
        &format!("serve --cores 0 {device}; journalctl -u windrow"),
        &["CPUs [0] are on another NUMA node than the drives"],
    );
    // DPDK puts the default policy back under this name.
    assert_eq!(host.ok(PLACE), "0\nlocal");
}

fn check(host: &mut Host<'_>, backend: &str) {
    assert_eq!(host.ok("stat_of io_backend"), backend);
    assert_eq!(host.ok(PLACE), "1\nprefer:1");
    host.ok("await eval '[[ $(stat_of drive_0_temperature_celsius) ]]'");
    // QEMU's drives are always at 323 K.
    assert_eq!(host.ok("stat_of drive_0_temperature_celsius"), "50");
    host.says(
        r"printf 'GET /metrics HTTP/1.0\r\n\r\n' | nc 127.0.0.1 9150 | grep ^windrow_drive_temp",
        &["\"} 50"],
    );
}
