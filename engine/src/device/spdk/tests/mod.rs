//! SPDK's tests run against `nvmf_tgt` on loopback, and against emulated drives in a guest.

mod pcie;
mod reconnect;
mod reservation;
mod retries;
mod tcp;

use std::path::Path;

use super::queue::DEPTH_MAX;
use super::*;
use crate::base::device_spec::{DeviceSpec, KernelBackend, Place};
use crate::base::doorbell::Doorbell;
use crate::device::tests::{DEVICE_BYTES, OPTIONS, Rig, conforms};
use crate::device::{BUFFER_BYTES_MAX, Completion, Operation, Pool, Request};

const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
/// Set in a copy of the test program that a test has started, to what that copy needs to know.
const INNER: &str = "WINDROW_TEST_INNER";

fn target(name: &str) -> SpdkTarget {
    match name.parse::<DeviceSpec>().unwrap().place {
        Place::Spdk(target) => target,
        Place::Path(_) => panic!("{name} was taken for a path"),
    }
}

fn open_named(name: &str) -> Result<Arc<dyn Device>> {
    crate::device::open(&name.parse().unwrap(), OPTIONS)
}

/// The host is to blame, so no store may start without the device.
#[track_caller]
fn assert_refused(name: &str, words: &str) {
    assert!(!matches!(refusal(name, words), Error::Unavailable(_)));
}

/// The device may have died.
#[track_caller]
fn assert_unavailable(name: &str, words: &str) {
    assert!(matches!(refusal(name, words), Error::Unavailable(_)));
}

#[track_caller]
fn refusal(name: &str, words: &str) -> Error {
    let error = open_named(name).err().expect("a refusal");
    let message = error.to_string();
    println!("{message}");
    assert!(message.contains(name) && message.contains(words), "{message}");
    error
}

/// The arguments that make the test program run only the calling test.
fn only_this_test() -> [String; 3] {
    let name = std::thread::current().name().expect("a test's thread").to_owned();
    [name, "--exact".to_owned(), "--nocapture".to_owned()]
}

/// Checks through the kernel that `file` holds what [`conforms`] wrote.
fn expect_conformed(file: &Path) {
    let options = OpenOptions { backend: KernelBackend::Uring, ..OPTIONS };
    let device = crate::device::open(&DeviceSpec::path(file, None), options).unwrap();
    let mut ranges = vec![(0, BUFFER_BYTES_MAX), (DEVICE_BYTES - PAGE_BYTES as u64, PAGE_BYTES)];
    ranges.extend((0..512).map(|page| ((1 << 20) + page * 8192, PAGE_BYTES)));
    Rig::new(&*device).expect_pattern(&ranges);
}

/// Runs more requests of every kind than a queue holds, and checks that each ends with `kind`.
fn expect_all_to_fail(rig: &mut Rig, kind: std::io::ErrorKind) {
    let mut operations = vec![Operation::Flush, Operation::Discard { offset: 0, bytes: 4096 }];
    operations.extend((0..20).map(|_| rig.read(0, PAGE_BYTES)));
    operations.extend((0..8).map(|_| rig.write(0, BUFFER_BYTES_MAX)));
    for Completion { result, .. } in rig.run(operations) {
        let cause = result.unwrap_err();
        assert_eq!(cause.kind(), kind, "{cause}");
    }
}

/// Returns once `condition` holds.
fn eventually(condition: impl Fn() -> bool) {
    let deadline = std::time::Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(std::time::Instant::now() < deadline, "it never came about");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = |field| {
        let rest = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        rest.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    (kib("VmRSS:") + kib("HugetlbPages:")) << 10
}

/// Fills every queue of a process's first device, and holds its overhead against the kernel's
/// count.
fn expect_honest_overhead(name: &str, queues: usize) {
    let options = OpenOptions { dma_bytes: 8 << 20, queues, ..OPTIONS };
    let before = resident_bytes();
    let device = open(&target(name), options).unwrap();
    let pool = Pool::new(device.allocate(options.dma_bytes).unwrap());
    let buffers: Vec<_> = std::iter::from_fn(|| pool.take(BUFFER_BYTES_MAX)).collect();
    buffers.into_iter().for_each(|mut buffer| buffer.fill(1));

    let doorbell = Arc::new(Doorbell::new().unwrap());
    let setup = || QueueSetup { depth: DEPTH_MAX, pools: &[], doorbell: Arc::clone(&doorbell) };
    let mut queues: Vec<_> = (0..queues).map(|_| device.queue(setup()).unwrap()).collect();
    for queue in &mut queues {
        for tag in 0..DEPTH_MAX as u64 {
            let operation = Operation::Read { offset: 0, buffer: pool.take(PAGE_BYTES).unwrap() };
            assert!(queue.submit(Request { tag, operation }).is_ok());
        }
        let mut done = Vec::new();
        while !queue.arm() {
            queue.poll(&mut done);
        }
        assert_eq!(done.iter().filter(|completion| completion.result.is_ok()).count(), DEPTH_MAX);
    }

    let measured = resident_bytes() - before - options.dma_bytes;
    let reported = device.info().overhead_bytes;
    let count = queues.len();
    println!("{count} queues: {} KiB measured, {} KiB reported", measured >> 10, reported >> 10);
    assert!(measured <= reported && reported <= 2 * measured);
}

#[test]
fn formats_that_cannot_be_served_are_refused() {
    let plain = Namespace { sector_bytes: 512, conventional: true, ..Namespace::default() };
    assert!(check_format("it", &plain).is_ok());
    for (namespace, words) in [
        (Namespace { sector_bytes: 8192, ..plain }, "sectors of 8192 bytes"),
        (Namespace { metadata_bytes: 8, ..plain }, "8 bytes of metadata"),
        (Namespace { conventional: false, ..plain }, "zoned"),
    ] {
        assert!(check_format("it", &namespace).unwrap_err().to_string().contains(words));
    }
}
