//! Over NVMe/TCP, against SPDK's own target.

use std::fs::File;
use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use windrow_testkit::{NvmfTarget, TargetSetup, skip_spdk};

use super::*;

/// Runs the calling test in a new process, where [`INNER`] holds `input`.
fn run_in_new_process(input: &str) {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(only_this_test())
        .env(INNER, input)
        .env("RUNTIME_DIRECTORY", folder.path())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    print!("{printed}");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success() && printed.contains("1 passed"));
    assert_eq!(std::fs::read_dir(folder.path().join("dpdk")).unwrap().count(), 0);
}

#[test]
fn conforms_and_the_kernel_reads_what_it_wrote() {
    for sector_bytes in [512, 4096] {
        let Some(mut server) = NvmfTarget::start(DEVICE_BYTES, sector_bytes) else { return };
        let device = open_named(&server.device()).unwrap();
        let info = device.info();
        assert_eq!((info.backend, info.sector_bytes), ("spdk", sector_bytes));
        assert!(info.shared && info.discards);
        conforms(&*device);
        drop(device);
        server.stop();
        expect_conformed(server.path());
    }
}

#[test]
fn the_write_unit_is_the_namespaces_preferred_granularity() {
    for (sector_bytes, stated_kib, kib) in
        [(512, 16, 16), (4096, 64, 64), (512, 1, 4), (512, 128, 4)]
    {
        let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
        server.prefer_writes_of(stated_kib << 10, sector_bytes);
        assert_eq!(open_named(&server.device()).unwrap().write_unit_bytes(), kib << 10);
    }
}

#[test]
fn ipv6_works() {
    if std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
        return skip_spdk("loopback has no IPv6 address");
    }
    let setup =
        TargetSetup { address: Ipv6Addr::LOCALHOST.into(), ..TargetSetup::new(DEVICE_BYTES, 512) };
    let Some(server) = NvmfTarget::start_with(setup) else { return };
    conforms(&*open_named(&server.device()).unwrap());
}

#[test]
fn a_long_discard_covers_its_range_and_no_more_within_the_drives_limit() {
    [1 << 21, 50_000].into_iter().for_each(discard_with_limit);
}

fn discard_with_limit(deallocate_sectors_max: u32) {
    let setup = TargetSetup { deallocate_sectors_max, ..TargetSetup::new(3 << 30, 4096) };
    let Some(server) = NvmfTarget::start_with(setup) else { return };
    let mut rig = Rig::new(&*open_named(&server.device()).unwrap());
    let (start, end) = (4096, (5 << 29) + 4096);
    let (inside, outside) = ([start, 1 << 30, (1 << 30) + 4096, end - 4096], [0, end]);
    rig.succeed(inside.iter().chain(&outside).map(|&offset| rig.write(offset, 4096)).collect());
    rig.succeed(vec![
        Operation::Discard { offset: start, bytes: end - start },
        Operation::Discard { offset: 0, bytes: 0 },
    ]);
    rig.expect_pattern(&outside.map(|offset| (offset, 4096)));
    for offset in inside {
        // This target deallocates by punching a hole.
        let mut page = [1; 4096];
        File::open(server.path()).unwrap().read_exact_at(&mut page, offset).unwrap();
        assert!(page == [0; 4096], "the page at {offset} was kept");
    }
}

#[test]
fn an_error_is_its_requests_own() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 4096) else { return };
    let mut rig = Rig::new(&*open_named(&server.device()).unwrap());
    // The target fails a read of what its file no longer has.
    File::options().write(true).open(server.path()).unwrap().set_len(1 << 20).unwrap();
    let done = rig.run(vec![
        rig.write(0, 4096),
        rig.read(2 << 20, BUFFER_BYTES_MAX),
        rig.read(DEVICE_BYTES - 4096, 8192),
        rig.read(512, 4096),
        rig.read(0, 512),
        Operation::Discard { offset: 4096, bytes: u64::MAX - 4095 },
    ]);
    assert!(done[0].result.is_ok());
    assert!(done[1].result.as_ref().unwrap_err().to_string().contains("NVMe status"));
    for completion in &done[2..] {
        assert_eq!(completion.result.as_ref().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    rig.expect_pattern(&[(0, 4096)]);
}

#[test]
fn a_namespace_that_is_replaced_fails_its_device() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let device = open_named(&server.device()).unwrap();
    let mut rig = Rig::new(&*device);
    assert_eq!(device.health(), None);
    rig.succeed(vec![rig.write(1 << 20, 4096)]);

    server.replace_namespace();
    eventually(|| device.check().is_err());
    expect_all_to_fail(&mut rig, ErrorKind::NotFound);
}

#[test]
fn a_target_that_dies_before_any_write_ends_every_request() {
    let Some(mut server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let device = open_named(&server.device()).unwrap();
    let (mut busy, mut idle) = (Rig::new(&*device), Rig::new(&*device));
    // Frozen first, so that the requests are sure to be in flight when it dies.
    server.freeze();
    std::thread::scope(|scope| {
        scope.spawn(|| expect_all_to_fail(&mut busy, ErrorKind::ConnectionAborted));
        std::thread::sleep(Duration::from_millis(200));
        server.stop();
    });
    expect_all_to_fail(&mut idle, ErrorKind::ConnectionAborted);
}

#[test]
fn a_device_that_no_core_polls_keeps_its_connection() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let device = open_named(&server.device()).unwrap();
    std::thread::sleep(LATE_WRITE_WINDOW * 9 / 8);
    let mut rig = Rig::new(&*device);
    rig.succeed(vec![rig.read(0, 4096)]);
}

#[test]
fn a_silent_target_times_out() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let device = open_with_timeout(&target(&server.device()), OPTIONS, SHORT_TIMEOUT).unwrap();
    let mut rig = Rig::new(&*device);
    server.freeze();
    let start = Instant::now();
    expect_all_to_fail(&mut rig, ErrorKind::TimedOut);
    drop((rig, device));
    assert!((SHORT_TIMEOUT / 2..SHORT_TIMEOUT * 10).contains(&start.elapsed()));
}

#[test]
fn closing_does_not_wait_for_ever_on_a_silent_target() {
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let device = open_with_timeout(&target(&server.device()), OPTIONS, SHORT_TIMEOUT).unwrap();
    let rig = Rig::new(&*device);
    server.freeze();
    let start = Instant::now();
    drop((rig, device));
    assert!(start.elapsed() < SHORT_TIMEOUT * 10);
}

#[test]
fn refusals_name_their_cause() {
    let Some(mut server) = NvmfTarget::start(DEVICE_BYTES, 8192) else { return };
    let name = server.device();
    assert_refused(&name, "sectors of 8192 bytes");
    assert_refused(&format!("{name}-unknown"), "has this NQN");
    let setup = TargetSetup { queues: 1, ..TargetSetup::new(DEVICE_BYTES, 512) };
    let Some(narrow) = NvmfTarget::start_with(setup) else { return };
    assert_refused(&narrow.device(), "use fewer cores");
    narrow.freeze();
    assert_unavailable(&narrow.device(), "timed out");
    server.stop();
    assert_unavailable(&name, "start its NVMe/TCP target");
}

#[test]
fn a_namespace_has_one_owner_however_it_is_named() {
    if let Ok(name) = std::env::var(INNER) {
        return assert!(matches!(open_named(&name), Err(Error::InUse(_))));
    }
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    let (name, alias) = (server.device(), server.device().replace("127.0.0.1", "localhost"));
    // The queue alone keeps the device open.
    let mut rig = Rig::new(&*open_named(&name).unwrap());
    assert!(matches!(open_named(&name), Err(Error::InUse(_))));
    run_in_new_process(&alias);
    rig.succeed(vec![rig.write(0, 4096)]);
    drop(rig);
    Rig::new(&*open_named(&alias).unwrap()).expect_pattern(&[(0, 4096)]);
}

#[test]
fn overhead_is_reported_honestly() {
    if let Ok(input) = std::env::var(INNER) {
        let (name, queues) = input.split_once(' ').unwrap();
        return expect_honest_overhead(name, queues.parse().unwrap());
    }
    let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
    for queues in [1, 16] {
        run_in_new_process(&format!("{} {queues}", server.device()));
    }
}

#[test]
fn no_thread_is_pinned_or_unpinned() {
    let Ok(name) = std::env::var(INNER) else {
        let Some(server) = NvmfTarget::start(DEVICE_BYTES, 512) else { return };
        return run_in_new_process(&server.device());
    };
    let all = sched_getaffinity(None).unwrap();
    let mut one = CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    let _device = open_named(&name).unwrap();
    for task in std::fs::read_dir("/proc/self/task").unwrap() {
        let id = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
        let id = rustix::process::Pid::from_raw(id).unwrap();
        let expected = if id == rustix::thread::gettid() { one } else { all };
        // The thread that started SPDK may be listed, and then gone.
        assert_eq!(sched_getaffinity(Some(id)).unwrap_or(expected), expected);
    }
}
