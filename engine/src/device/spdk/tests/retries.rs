//! Statuses that may pass.

use std::time::Instant;

use spdk_sys::Finished;
use windrow_testkit::{NvmfTarget, TargetSetup};

use super::super::status::Status;
use super::*;
use crate::device::is_media_error;

const NOT_READY: (u8, u8) = (0, 0x82);
const INTERNAL_ERROR: (u8, u8) = (0, 0x06);

#[test]
fn a_command_is_sent_again_after_the_delay_that_the_controller_asks_for() {
    let setup = TargetSetup { retry_delay: 3, ..TargetSetup::new(DEVICE_BYTES, 512) };
    let Some(server) = NvmfTarget::start_with(setup) else { return };
    let mut rig = Rig::new(&*open_named(&server.device()).unwrap());
    for (kind, operation) in [
        ("write", rig.write(0, 8192)),
        ("flush", rig.write(8192, 4096)),
        ("read", rig.read(0, 4096)),
        ("unmap", Operation::Discard { offset: 1 << 20, bytes: 4096 }),
    ] {
        server.inject(kind, 2, NOT_READY);
        let start = Instant::now();
        rig.succeed(vec![operation]);
        assert!(start.elapsed() >= Duration::from_millis(600), "{kind}");
    }
    rig.expect_pattern(&[(0, 3 * 4096)]);
}

#[test]
fn an_error_that_lasts_is_reported_in_the_end() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let device = open_with_timeout(&target(&server.device()), OPTIONS, SHORT_TIMEOUT).unwrap();
    let mut rig = Rig::new(&*device);
    for (kind, operation) in
        [("read", rig.read(0, 4096)), ("flush", rig.write(0, 4096)), ("write", rig.write(0, 4096))]
    {
        server.inject(kind, 1_000_000, INTERNAL_ERROR);
        let cause = rig.run(vec![operation]).remove(0).result.unwrap_err();
        assert!(cause.to_string().contains("NVMe status 0/06"), "{kind}: {cause}");
    }
}

#[test]
fn do_not_retry_is_heeded_and_only_then_is_data_lost() {
    let status = |do_not_retry| {
        let unrecovered = Finished { status_type: 2, status_code: 0x81, ..Finished::default() };
        Status::of(Finished { do_not_retry, ..unrecovered }).unwrap_err()
    };
    for do_not_retry in [false, true] {
        assert_eq!(status(do_not_retry).retry_delay(&Namespace::default()).is_none(), do_not_retry);
        assert_eq!(is_media_error(&status(do_not_retry).error()), do_not_retry);
    }
}
