//! Several hosts on one namespace. Each connection is a host of its own.

use std::io::ErrorKind;

use windrow_testkit::{NvmfTarget, TargetSetup};

use super::super::session::Session;
use super::*;
use crate::device::nvme::reservation::{Commands, Takeover};

/// Another host, which this one's lock does not stop.
fn stranger(server: &NvmfTarget) -> Session {
    let SpdkTarget::Tcp { host, port, nqn } = target(&server.device()) else { unreachable!() };
    let attached = super::super::tcp::connect("it", (&host, port), &nqn, OPTIONS, TIMEOUT).unwrap();
    Session::new(&Arc::new(attached.controller)).ok().unwrap()
}

fn can_write(session: &mut Session) -> bool {
    session.send((0x01, 64, 0), &[1; 512]).is_ok()
}

#[test]
fn a_claim_shuts_other_hosts_out_until_the_device_is_closed() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let mut other = stranger(&server);
    let device = open_named(&server.device()).unwrap();
    assert!(can_write(&mut other));
    device.claim().unwrap();
    assert!(!can_write(&mut other) && other.read_page(0).is_ok());
    assert!(Reservation::new(1).take(&mut other, Takeover::Own).is_err());
    drop(device);
    assert!(can_write(&mut other));
}

#[test]
fn a_host_that_is_taken_over_from_fails_and_does_not_take_it_back() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let mut other = stranger(&server);
    let device = open_named(&server.device()).unwrap();
    device.claim().unwrap();
    let mut rig = Rig::new(&*device);
    rig.succeed(vec![rig.write(0, 8192)]);
    assert!(Reservation::new(1).take(&mut other, Takeover::AnyWindrow).is_ok());
    let cause = rig.run(vec![rig.write(1 << 20, 4096)]).remove(0).result.unwrap_err();
    assert_eq!(cause.kind(), ErrorKind::ResourceBusy, "{cause}");
    assert!(can_write(&mut other));
}

#[test]
fn another_programs_reservation_is_never_taken() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let (mut other, key) = (stranger(&server), 0xabc_u64.to_le_bytes());
    assert!(other.send((0x0d, 0, 0), &[[0; 8], key].concat()).is_ok());
    assert!(other.send((0x11, 1 << 8, 0), &[key, [0; 8]].concat()).is_ok());
    let refusal = open_named(&server.device()).unwrap().claim().unwrap_err().to_string();
    assert!(refusal.contains("another program has reserved it, with the key 0xabc"), "{refusal}");
    assert!(can_write(&mut other));
}

#[test]
fn a_claim_fails_if_the_target_cannot_end_the_holders_write() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    // SPDK's target waits 10 s for the commands of a host that is preempted.
    server.delay_writes(Duration::from_secs(20));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut holder = stranger(&server);
            Reservation::new(1).take(&mut holder, Takeover::AnyWindrow).unwrap();
            can_write(&mut holder)
        });
        eventually(|| std::fs::read(server.path()).unwrap()[64 * 512] == 1);
        let refusal = open_named(&server.device()).unwrap().claim().unwrap_err().to_string();
        assert!(refusal.contains("cannot end an earlier connection's commands"), "{refusal}");
    });
}

#[test]
fn without_reservations_a_silent_host_cannot_write_after_the_late_write_window() {
    let setup = TargetSetup { has_reservations: false, ..TargetSetup::new(DEVICE_BYTES, 512) };
    let Some(server) = NvmfTarget::start_with(setup) else { return };
    // A session sends no keep-alives.
    let mut silent = stranger(&server);
    assert!(can_write(&mut silent));
    let window = open_named(&server.device()).unwrap().late_write_window().unwrap();
    std::thread::sleep(window * 9 / 8);
    assert!(!can_write(&mut silent));
}
