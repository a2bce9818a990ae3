//! A connection that is lost, and made again.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use windrow_testkit::{NvmfTarget, TargetSetup};

use super::*;

const RANGES: [(u64, usize); 3] = [(1 << 20, 4096), (2 << 20, 8192), (3 << 20, BUFFER_BYTES_MAX)];

/// A device whose label has been written, as it has once a store runs.
fn owned(server: &NvmfTarget, timeout: Duration) -> (Arc<dyn Device>, Rig) {
    let device = open_with_timeout(&target(&server.device()), OPTIONS, timeout).unwrap();
    device.claim().unwrap();
    let mut rig = Rig::new(&*device);
    rig.succeed(vec![rig.write(0, 8192)]);
    (device, rig)
}

fn write_ranges(rig: &mut Rig) {
    rig.succeed(RANGES.iter().map(|&(offset, bytes)| rig.write(offset, bytes)).collect());
}

fn erase(server: &NvmfTarget, ranges: &[(u64, usize)]) {
    let file = File::options().write(true).open(server.path()).unwrap();
    ranges.iter().for_each(|&(offset, bytes)| file.write_all_at(&vec![0; bytes], offset).unwrap());
    file.sync_all().unwrap();
}

fn has_landed(server: &NvmfTarget) -> bool {
    let bytes = std::fs::read(server.path()).unwrap();
    RANGES.iter().all(|&(offset, len)| bytes[offset as usize + len - 8] != 0)
}

#[test]
fn writes_that_a_target_forgets_in_its_crash_are_made_again() {
    let Some(mut server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let (device, mut rig) = owned(&server, TIMEOUT);
    let mut reader = Rig::new(&*device);
    // The writes reach the target, and stay unflushed.
    server.inject("flush", 1_000_000, (0, 0x82));
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| write_ranges(&mut rig));
        eventually(|| has_landed(&server));
        server.stop();
        erase(&server, &RANGES);
        eventually(|| device.is_disconnected());
        let read = reader.run(vec![reader.read(0, 4096)]).remove(0);
        assert_eq!(read.result.unwrap_err().kind(), ErrorKind::NotConnected);
        assert!(!writing.is_finished());
        server.restart();
    });
    eventually(|| !device.is_disconnected());
    reader.expect_pattern(&RANGES);
}

#[test]
fn a_target_that_falls_silent_is_connected_to_again_with_its_reservation() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let (device, mut rig) = owned(&server, SHORT_TIMEOUT);
    server.freeze();
    std::thread::scope(|scope| {
        scope.spawn(|| write_ranges(&mut rig));
        eventually(|| device.is_disconnected());
        server.thaw();
    });
    rig.expect_pattern(&RANGES);
}

#[test]
fn a_volume_that_has_changed_meanwhile_is_not_written_to() {
    let Some(mut server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let (device, mut rig) = owned(&server, TIMEOUT);
    server.stop();
    erase(&server, &[(4096, 512)]);
    let writes = RANGES.iter().map(|&(offset, bytes)| rig.write(offset, bytes)).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(rig.run(writes).iter().all(|done| done.result.is_err())));
        eventually(|| device.is_disconnected());
        server.restart();
    });
    assert!(device.check().unwrap_err().to_string().contains("changed or replaced"));
    assert!(std::fs::read(server.path()).unwrap()[8192..].iter().all(|&byte| byte == 0));
}

#[test]
fn another_namespace_is_not_taken_for_the_one_that_is_away() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let (device, mut rig) = owned(&server, TIMEOUT);
    write_ranges(&mut rig);
    server.without_namespace(|| {
        eventually(|| device.is_disconnected());
        // That is time for several attempts to reconnect.
        std::thread::sleep(Duration::from_secs(2));
        device.check().unwrap();
    });
    eventually(|| !device.is_disconnected());
    rig.expect_pattern(&RANGES);
}

#[test]
fn a_write_that_goes_to_another_volume_is_not_reported_as_done() {
    // The host may hear of the swap before it writes. That has the same outcome, but proves less.
    for _ in 0..3 {
        let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
        let (device, mut rig) = owned(&server, TIMEOUT);
        server.swap_volume();
        assert!(rig.run(vec![rig.write(1 << 20, 4096)]).remove(0).result.is_err());
        eventually(|| device.check().is_err());
        let cause = device.check().unwrap_err().to_string();
        println!("{cause}");
        assert!(cause.contains("replaced"), "{cause}");
    }
}

#[test]
fn without_reservations_a_restart_is_survived_and_a_time_out_is_not() {
    let setup = TargetSetup { has_reservations: false, ..TargetSetup::new(DEVICE_BYTES, 512) };
    let Some(mut server) = NvmfTarget::start_with(setup) else { return };
    let (device, mut rig) = owned(&server, SHORT_TIMEOUT);
    server.stop();
    eventually(|| device.is_disconnected());
    server.restart();
    write_ranges(&mut rig);
    rig.expect_pattern(&RANGES);

    server.freeze();
    let write = rig.run(vec![rig.write(1 << 20, 4096)]).remove(0);
    assert_eq!(write.result.unwrap_err().kind(), ErrorKind::TimedOut);
    server.thaw();
    assert!(device.check().is_err());
}
