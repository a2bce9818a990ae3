//! Over PCIe, in a guest.

use std::path::PathBuf;

use windrow_testkit::{Drive, Guest, skip_spdk, tool};

use crate::support::{Setup, WINDROW, check_memaslap_report};

/// `serve COMMAND...` returns once it is ready, and `ask` takes requests with `|` for line ends.
const FUNCTIONS: &str = r#"set -e
serve() {
    : >log
    "$@" 2>log &
    until grep -q 'ready after' log; do kill -0 $! || { cat log; exit 1; }; sleep 0.2; done
}
stop() { kill $(pidof windrow); wait $!; }
ask() { printf '%squit|' "$1" | sed 's/|/\r\n/g' | nc 127.0.0.1 11211; }
refused() { if timeout 60 "$@" 2>&1; then exit 1; fi; }
"#;

fn blank_files<const COUNT: usize>(setup: &Setup) -> [PathBuf; COUNT] {
    std::array::from_fn(|number| {
        let path = setup.path(&number.to_string());
        std::fs::File::create(&path).unwrap().set_len(32 << 20).unwrap();
        path
    })
}

fn devices(count: usize) -> String {
    (0..count).map(|drive| format!("--device {} ", Guest::device(drive))).collect()
}

/// Runs a script that must succeed and print each of `texts`, and returns its output.
fn run(guest: Guest, drives: &[Drive<'_>], script: &str, texts: &[&str]) -> String {
    let run = guest.program(WINDROW).run(drives, &format!("{FUNCTIONS}{script}"));
    assert_eq!(run.status, 0, "{}", run.output);
    texts
        .iter()
        .for_each(|text| assert!(run.output.contains(text), "no {text:?} in {}", run.output));
    run.output
}

#[test]
fn what_spdk_wrote_over_pcie_opens_whole_through_io_uring() {
    let Some(guest) = Guest::new() else { return };
    let Some(memaslap) = tool("memcaslap") else { return skip_spdk("memcaslap is not installed") };
    let setup = Setup::new();
    let (files, devices) = (blank_files::<2>(&setup), devices(2));
    let script = format!(
        "serve windrow {devices} -t 1
        memcaslap -s 127.0.0.1:11211 -T 1 -c 128 -v 1.0 -x 10000
        kill -USR2 $!
        until grep upgraded log; do kill -0 $! || {{ cat log; exit 1; }}; sleep 0.2; done
        ask 'set from 0 0 5|guest|stats|'
        stop
        windrow check -m 128 {devices}
        windrow inspect -m 128 --json {devices}"
    );
    let drives = [Drive::new(&files[0]), Drive { sector_bytes: 4096, ..Drive::new(&files[1]) }];
    let texts = ["the index was kept", "STAT io_backend spdk", "sound: no findings", "\"stopped\""];
    let output = run(guest.program(memaslap), &drives, &script, &texts);
    check_memaslap_report(&output);

    let server = setup.start("--device 1 --device 0 --backend uring");
    let mut client = server.client();
    assert_eq!(client.get("from").unwrap(), b"guest");
    let items = format!("STAT curr_items {}", client.stat("curr_items"));
    assert!(output.lines().any(|line| line.trim() == items), "{output}");
}

/// Each mistake leaves room for two of the three drives, which would be a majority.
#[test]
fn a_user_serves_behind_a_narrow_iommu_and_the_hosts_mistakes_cost_no_key() {
    let Some(guest) = Guest::new() else { return };
    let setup = Setup::new();
    let (files, devices) = (blank_files::<3>(&setup), devices(3));
    let script = format!(
        r#"chown user /dev/vfio/*; chmod 755 /; ulimit -l unlimited
        command='windrow {devices} -t 1 -m 128'
        serve su user -c "exec $command"
        ask "$(seq 90 | sed 's/.*/set k& 0 0 1 noreply|v|/' | tr -d '\n')"
        stop

        (ulimit -l 70000; refused su user -c "exec $command")
        echo 36 >/proc/sys/vm/nr_hugepages; refused $command; echo 64 >/proc/sys/vm/nr_hugepages
        lock=/var/tmp/spdk_pci_lock_{}; rm -f $lock; touch $lock; chmod 600 $lock
        refused su user -c "exec $command"; rm $lock

        serve su user -c "exec $command"
        ask 'stats|'
        echo 1 >/sys/bus/pci/devices/{}/remove
        until grep 'has been removed' log; do sleep 0.2; done
        ask 'stats|' | grep devices_failed
        kill $(pidof windrow); wait $! || echo "exit $?""#,
        Guest::pci_address(2),
        Guest::pci_address(0),
    );
    let drives = files.each_ref().map(|file| Drive::new(file));
    let texts = [
        "raise `ulimit -l`",
        "huge pages of 2 MiB",
        "its lock file",
        "curr_items 90",
        "devices_failed 1",
        "exit 1",
    ];
    run(guest.iommu_bits(39), &drives, &script, &texts);
}

#[test]
fn two_drives_share_a_huge_page_of_1_gib() {
    let Some(guest) = Guest::new() else { return };
    let setup = Setup::new();
    let (files, devices) = (blank_files::<2>(&setup), devices(2));
    let script = format!(
        "echo 0 >/proc/sys/vm/nr_hugepages
        windrow doctor {devices} -t 1 -m 1200
        refused windrow {devices} -t 1 -m 128
        serve windrow {devices} -t 1 -m 1200
        ask 'set k 0 0 5|large|get k|'
        stop"
    );
    let drives = files.each_ref().map(|file| Drive::new(file));
    let texts = ["1 of 1 pages of 1024 MiB are free", "memory limit is too low", "large"];
    run(guest.gigantic_page(), &drives, &script, &texts);
}
