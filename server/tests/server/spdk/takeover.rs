//! What a start does before it trusts a namespace that has had an owner.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use windrow_testkit::{NvmfTarget, TargetSetup};

use crate::support::{Server, Setup};

const NAMESPACE_NOT_READY: (u8, u8) = (0, 0x82);

#[test]
fn late_writes_are_waited_for_only_after_a_crash_on_a_target_without_reservations() {
    for has_reservations in [true, false] {
        let target = TargetSetup { has_reservations, ..TargetSetup::new(64 << 20, 512) };
        let Some(target) = NvmfTarget::start_with(target) else { return };
        let setup = Setup::new();
        let flags = format!("--device {} -t 1 --durability always", target.device());
        let server = setup.start(&flags);
        server.client().set("k", b"v");
        server.kill();

        for must_wait in [!has_reservations, false] {
            let (started, server) = (Instant::now(), setup.start(&flags));
            assert_eq!(server.client().get("k").unwrap(), b"v");
            assert!(!must_wait || started.elapsed() > Duration::from_secs(20));
            assert_eq!(server.whole_log().contains("waiting 20 s for late writes"), must_wait);
        }
    }
}

#[test]
fn a_forced_format_outlasts_late_writes_on_a_target_without_reservations() {
    for has_reservations in [true, false] {
        let target = TargetSetup { has_reservations, ..TargetSetup::new(64 << 20, 512) };
        let Some(target) = NvmfTarget::start_with(target) else { return };
        let (setup, device) = (Setup::new(), format!("--device {}", target.device()));
        let server = setup.start(&format!("{device} -t 1 --durability always"));
        server.client().set("k", b"old");
        server.kill();
        let old_store = std::fs::read(target.path()).unwrap();

        let mut format = Server::launch(setup.command(&format!("format --force {device}")));
        if !has_reservations {
            format.await_log("waiting 20 s for late writes");
            // All of the old owner's writes arrive now.
            let file = File::options().write(true).open(target.path()).unwrap();
            file.write_all_at(&old_store, 0).and_then(|()| file.sync_all()).unwrap();
        }
        let (status, log) = format.await_exit();
        assert!(status.success() && !(has_reservations && log.contains("late writes")), "{log}");
        assert_eq!(setup.start(&format!("{device} -t 1")).client().get("k"), None);
    }
}

#[test]
fn a_start_reads_the_superblock_again_if_that_fails_and_gives_up_in_the_end() {
    let Some(target) = NvmfTarget::start(64 << 20, 512) else { return };
    let (setup, flags) = (Setup::new(), format!("--device {} -t 1", target.device()));
    let server = setup.start(&flags);
    server.client().set("k", b"v");
    server.stop();
    let start_with_failed_reads = |count| {
        let mut server = Server::launch(setup.command(&format!("-p -1 {flags}")));
        server.await_log("watching for 3 s");
        target.inject("read", count, NAMESPACE_NOT_READY);
        server
    };

    // The queue tries each read three times, so this fails two looks at the superblock.
    let mut server = start_with_failed_reads(6);
    server.await_log("ready after");
    server.stop();

    let (status, log) = start_with_failed_reads(1000).await_exit();
    assert!(status.code() == Some(1) && log.contains("read the superblock of"), "{log}");
    target.inject("read", 0, NAMESPACE_NOT_READY);
    assert_eq!(setup.start(&flags).client().get("k").unwrap(), b"v");
}
