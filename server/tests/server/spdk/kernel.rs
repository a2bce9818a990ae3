//! Hosts that reach a namespace through Linux's nvme-tcp. Each is a guest.

use std::fs::File;
use std::os::unix::fs::FileExt;

use windrow_testkit::{Initiator, NvmfTarget, Running, TargetSetup};

use crate::support::{Setup, WINDROW, eventually};

const DEVICE: &str = Initiator::DEVICE;
const NAMESPACE_BYTES: u64 = 96 << 20;
/// `serve USER FLAGS [DURABILITY]` returns once it is ready, and `ask` takes requests with `|` for
/// line ends.
const FUNCTIONS: &str = r#"
await() {
    until grep "$1" log; do pidof windrow su >/dev/null || grep "$1" log || { cat log; exit 1; }; sleep 0.2; done
}
serve() {
    chmod 755 /; chown "$1" /dev/nvme0n1*; : >log
    su "$1" -c "exec windrow -t 1 --durability ${3:-always} $2" >log 2>&1 &
    sleep 1; await 'ready after'
}
ended() { while pidof windrow >/dev/null; do sleep 0.1; done; cat log; }
stop() { kill -s "$1" $(pidof windrow); ended; }
ask() { printf '%squit|' "$1" | sed 's/|/\r\n/g' | nc 127.0.0.1 11211; }
"#;

fn target(has_reservations: bool) -> Option<NvmfTarget> {
    let setup = TargetSetup::new(NAMESPACE_BYTES, 512);
    NvmfTarget::start_with(TargetSetup { has_reservations, keeps_identity: true, ..setup })
}

/// Runs a script that must succeed, and returns its output.
#[track_caller]
fn run(host: &mut Running<'_>, script: &str) -> String {
    let run = host.run(&format!("{FUNCTIONS}{script}"));
    assert_eq!(run.status, 0, "{}", run.output);
    run.output
}

#[track_caller]
fn expect(host: &mut Running<'_>, script: &str, text: &str) {
    let output = run(host, script);
    assert!(output.contains(text), "no {text:?} in {output}");
}

/// Whether the target takes a write from this host, to a page that no store here reaches.
fn can_write(host: &mut Running<'_>) -> bool {
    let page = NAMESPACE_BYTES / 4096 - 1;
    let run =
        host.run(&format!("dd if=/dev/zero of={DEVICE} bs=4096 seek={page} count=1 oflag=direct"));
    // That is how Linux words a reservation conflict.
    assert!(run.status == 0 || run.output.contains("Invalid exchange"), "{}", run.output);
    run.status == 0
}

#[test]
fn a_server_keeps_other_hosts_out_through_its_own_crash_and_the_targets() {
    let Some(mut target) = target(true) else { return };
    let Some(mut one) = Initiator::new(WINDROW) else { return };
    let Some(mut two) = Initiator::new(WINDROW) else { return };
    let (owner, other) = (&mut one.boot(&target), &mut two.boot(&target));
    assert!(can_write(other));
    let first = format!("serve root '--device {DEVICE}:32M --auto-format --backend uring'");
    expect(owner, &format!("{first}; ask 'set k 0 0 5|first|'"), "STORED");
    assert!(!can_write(other));

    run(owner, "stop KILL");
    assert!(!can_write(other));
    expect(owner, &format!("serve root '--device {DEVICE} --backend aio'; ask 'get k|'"), "first");
    assert!(!can_write(other));

    target.restart();
    expect(owner, "await 'is reserved again'; ask 'set k 0 0 6|second|'", "STORED");
    assert!(!can_write(other));
    assert!(!run(owner, "stop TERM").contains("is not reserved"));
    assert!(can_write(other));

    // Since Linux 6.2, write access to the device is enough.
    let release = run(owner, "uname -r");
    let version: Vec<u32> = release.split('.').take(2).map(|part| part.parse().unwrap()).collect();
    let is_denied = version < vec![6, 2];
    expect(owner, &format!("serve user '--device {DEVICE}'; ask 'get k|'"), "second");
    assert_eq!(can_write(other), is_denied);
    let log = run(owner, "stop TERM");
    assert_eq!(log.matches("only with CAP_SYS_ADMIN").count(), usize::from(is_denied), "{log}");
}

#[test]
fn a_kernel_host_and_an_spdk_host_take_over_from_each_other() {
    let Some(target) = target(true) else { return };
    let Some(mut initiator) = Initiator::new(WINDROW) else { return };
    let (guest, setup) = (&mut initiator.boot(&target), Setup::new());
    let device = format!("--device {}", target.device());
    run(guest, &format!("serve root '--device {DEVICE}:32M --auto-format'; stop TERM"));
    let server = setup.start(&format!("{device} -t 1 --durability always"));
    server.client().set("k", b"from spdk");
    expect(guest, &format!("! windrow -t 1 --device {DEVICE}"), "is in use");
    server.kill();
    assert!(!can_write(guest));

    expect(guest, &format!("serve root '--device {DEVICE}'; ask 'get k|'"), "from spdk");
    expect(guest, "ask 'set k 0 0 11|from kernel|'", "STORED");
    assert!(setup.refusal(&format!("-p -1 -t 1 {device}")).contains("is in use"));

    run(guest, "kill -s STOP $(pidof windrow)");
    let server = setup.start(&format!("{device} -t 1"));
    assert_eq!(server.client().get("k").unwrap(), b"from kernel");
    assert!(!can_write(guest));
    expect(guest, "kill -s CONT $(pidof windrow); ended", "has failed: another");
    assert!(!can_write(guest));
    server.client().set("k", b"from spdk again");
    server.stop();
    assert!(can_write(guest));
    assert!(setup.run(&format!("check {device}")).contains("sound: no findings"));
}

#[test]
fn a_partition_is_not_reserved_and_a_reservation_conflict_fails_its_drive() {
    let Some(target) = target(true) else { return };
    let Some(mut one) = Initiator::new(WINDROW) else { return };
    let Some(mut two) = Initiator::new(WINDROW) else { return };
    // A master boot record, with one Linux partition on the second 32 MiB.
    let sectors = (1_u32 << 16).to_le_bytes();
    let file = File::options().write(true).open(target.path()).unwrap();
    file.write_all_at(&[[0; 4], [0x83, 0, 0, 0], sectors, sectors].concat(), 446).unwrap();
    file.write_all_at(&[0x55, 0xaa], 510).unwrap();
    file.sync_all().unwrap();
    let (guest, other) = (&mut one.boot(&target), &mut two.boot(&target));
    run(guest, &format!("until [ -b {DEVICE}p1 ]; do sleep 0.1; done"));

    for backend in ["uring", "aio"] {
        let flags = format!("--device {DEVICE}p1 --auto-format --backend {backend}");
        expect(guest, &format!("serve root '{flags}'; cat log"), "it is only a partition");
        run(other, &format!("serve root '--device {DEVICE}:32M --auto-format'"));
        expect(guest, "ended", "has failed: another host has reserved it (a reservation conflict)");
        run(other, "stop TERM");
    }
}

/// Makes the target's file hold `bytes`, and stay the same file.
fn restore(target: &NvmfTarget, bytes: &[u8]) {
    let file = File::options().write(true).open(target.path()).unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.sync_all()).unwrap();
}

#[test]
fn writes_that_a_target_forgets_in_its_crash_are_made_again() {
    let Some(mut target) = target(true) else { return };
    let Some(mut initiator) = Initiator::new(WINDROW) else { return };
    let guest = &mut initiator.boot(&target);
    // On so small a drive the values fill a segment, which is written without waiting for a flush.
    let set_all = |word: &str| {
        format!(
            r"value=$(printf '{word}%.0s' $(seq 10000))
            for key in $(seq 12); do printf 'set %s 0 0 30000\r\n%s\r\n' $key $value; done >sets
            (cat sets; printf 'quit\r\n') | nc 127.0.0.1 11211 | grep -c STORED"
        )
    };
    for (backend, word) in [("uring", "two"), ("aio", "six")] {
        let flags = format!("--device {DEVICE}:16M --auto-format --backend {backend}");
        let serve = format!("serve root '{flags}' periodic");
        run(guest, &format!("{serve}; {}; stop TERM; {serve}", set_all("old")));

        target.hold_flushes();
        let flushed = std::fs::read(target.path()).unwrap();
        assert_eq!(run(guest, &set_all(word)), "12");
        let value = word.repeat(100);
        eventually("new values have reached the target", || {
            memchr::memmem::find(&std::fs::read(target.path()).unwrap(), value.as_bytes()).is_some()
        });
        target.stop();
        restore(&target, &flushed);
        target.restart();

        // A clean stop promises that every change is durable.
        let log = run(guest, "await 'is reserved again'; stop TERM");
        assert!(!log.contains("has failed"), "{log}");
        let gets = "ask \"get $(seq -s ' ' 12)|\" | cut -c -3 | sed '/VAL/d; /END/d'";
        let values = run(guest, &format!("{serve} >/dev/null; {gets}; stop TERM >/dev/null"));
        assert_eq!(values.lines().collect::<Vec<_>>(), [word; 12], "{backend}");
    }
}

#[test]
fn a_change_that_goes_to_another_volume_is_not_acknowledged() {
    let Some(target) = target(true) else { return };
    let Some(mut initiator) = Initiator::new(WINDROW) else { return };
    let guest = &mut initiator.boot(&target);
    for backend in ["uring", "aio"] {
        let serve = format!("serve root '--device {DEVICE}:16M --auto-format --backend {backend}'");
        // The pauses give each change a commit of its own, so many fit between two looks at the lease.
        let count = r"for _ in $(seq 10000); do printf 'incr n 1\r\n'; usleep 5000; done |
            nc 127.0.0.1 11211 >counts &";
        run(guest, &format!("{serve}; ask 'set n 0 0 1|0|'; rm -f counts; {count}"));
        run(guest, "until grep -q ^20 counts; do sleep 0.1; done");

        // This stands for a new volume with the old one's identifiers, which the kernel never notices.
        target.freeze();
        let mut own = vec![0; 16 << 20];
        File::open(target.path()).unwrap().read_exact_at(&mut own, 0).unwrap();
        restore(&target, &[0; 8192]);
        target.thaw();
        expect(guest, "ended", "has failed");
        let last_number = "tr -d '\\r' | grep -x '[0-9][0-9]*' | tail -n 1";
        let acknowledged: u64 = run(guest, &format!("<counts {last_number}")).parse().unwrap();

        restore(&target, &own);
        let read =
            format!("{serve} >/dev/null; ask 'get n|' | {last_number}; stop TERM >/dev/null");
        let kept: u64 = run(guest, &read).parse().unwrap();
        assert!(kept >= acknowledged, "{backend}: {acknowledged} was acknowledged, {kept} kept");
    }
}

#[test]
fn a_namespace_and_a_file_on_it_have_its_preferred_granularity_as_their_write_unit() {
    let Some(target) = target(true) else { return };
    let Some(mut initiator) = Initiator::new(WINDROW) else { return };
    target.prefer_writes_of(16 << 10, 512);
    let guest = &mut initiator.boot(&target);
    let mount = format!("mke2fs -F -b 4096 {DEVICE}; mkdir disk; mount -t ext4 {DEVICE} disk");
    for (preparation, device) in [("true", DEVICE), (&mount, "disk/store:16M")] {
        let serve = format!("serve root '-v --device {device} --auto-format'");
        let log = run(guest, &format!("{preparation}; {serve}; ask 'set k 0 0 1|v|'; stop TERM"));
        assert!(log.contains("has a write unit of 16 KiB") && log.contains("STORED"), "{log}");
    }
}

#[test]
fn without_reservations_a_server_says_so_once_and_serves() {
    let Some(target) = target(false) else { return };
    let Some(mut initiator) = Initiator::new(WINDROW) else { return };
    let guest = &mut initiator.boot(&target);
    let serve = format!("serve root '--device {DEVICE}:32M --auto-format'");
    let log = run(guest, &format!("{serve}; ask 'set k 0 0 5|value|'; stop KILL"));
    assert_eq!(log.matches("its target has no reservations").count(), 1, "{log}");
    let log = run(guest, &format!("{serve}; ask 'get k|'; stop TERM"));
    for text in ["watching for 3 s", "waiting 20 s for late writes", "VALUE k 0 5"] {
        assert!(log.contains(text), "no {text:?} in {log}");
    }
}
