//! One test body for every back end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use windrow_testkit::LoopDevice;

use super::*;
use crate::base::error::Error;

pub(super) const DEVICE_BYTES: u64 = 32 << 20;
pub(super) const OPTIONS: OpenOptions = OpenOptions {
    access: Access::Create,
    backend: KernelBackend::Auto,
    dma_bytes: 16 << 20,
    queues: 2,
};
const DEPTH: usize = 16;

/// A queue with a pool, driven as a core drives it.
pub(super) struct Rig {
    queue: Box<dyn Queue>,
    pool: Arc<Pool>,
    doorbell: Arc<Doorbell>,
    /// How often the queue has handed a request back.
    refusals: usize,
}

impl Rig {
    pub fn new(device: &dyn Device) -> Self {
        let pool = Pool::new(device.allocate(4 << 20).unwrap());
        let doorbell = Arc::new(Doorbell::new().unwrap());
        let pools = [Arc::clone(&pool)];
        let setup = QueueSetup { depth: DEPTH, pools: &pools, doorbell: Arc::clone(&doorbell) };
        Self { queue: device.queue(setup).unwrap(), pool, doorbell, refusals: 0 }
    }

    pub fn read(&self, offset: u64, bytes: usize) -> Operation {
        Operation::Read { offset, buffer: self.pool.take(bytes).unwrap() }
    }

    /// A write of [`pattern`].
    pub fn write(&self, offset: u64, bytes: usize) -> Operation {
        let mut buffer = self.pool.take(bytes).unwrap();
        buffer.copy_from_slice(&pattern(offset, bytes));
        Operation::Write { offset, buffer: Arc::new(buffer) }
    }

    /// Runs the operations together, and returns their completions in the same order. It sleeps
    /// whenever the queue allows, so a doorbell that stays silent fails the test.
    pub fn run(&mut self, operations: Vec<Operation>) -> Vec<Completion> {
        let count = operations.len();
        let mut waiting: Vec<_> =
            (0..).zip(operations).map(|(tag, operation)| Request { tag, operation }).collect();
        let mut done = Vec::new();
        let deadline = Instant::now() + Duration::from_secs(60);
        while done.len() < count {
            while let Some(request) = waiting.pop() {
                if let Err(request) = self.queue.submit(request) {
                    self.refusals += 1;
                    waiting.push(request);
                    break;
                }
            }
            let before = done.len();
            self.queue.poll(&mut done);
            if done.len() == before && self.queue.arm() {
                self.doorbell.sleep_unless_rung(|| self.doorbell.wait(Duration::from_secs(60)));
            }
            assert!(Instant::now() < deadline, "{} of {count} requests finished", done.len());
        }
        done.sort_by_key(|completion| completion.request.tag);
        assert!(done.iter().map(|completion| completion.request.tag).eq(0..count as u64));
        done
    }

    pub fn succeed(&mut self, operations: Vec<Operation>) {
        for completion in self.run(operations) {
            completion.result.unwrap();
        }
    }

    /// Reads the ranges together, and checks that each holds [`pattern`].
    pub fn expect_pattern(&mut self, ranges: &[(u64, usize)]) {
        let reads = ranges.iter().map(|&(offset, bytes)| self.read(offset, bytes)).collect();
        for Completion { request, result } in self.run(reads) {
            result.unwrap();
            let Operation::Read { offset, buffer } = request.operation else {
                panic!("not a read")
            };
            assert!(*buffer == *pattern(offset, buffer.len()), "wrong bytes at {offset}");
        }
    }
}

/// Bytes that depend on their place on the device.
fn pattern(offset: u64, bytes: usize) -> Vec<u8> {
    let words = (offset / 8..).map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1);
    words.flat_map(u64::to_le_bytes).take(bytes).collect()
}

/// What every back end must do, on a device of [`DEVICE_BYTES`].
pub(super) fn conforms(device: &dyn Device) {
    assert_eq!(device.reserve(DEVICE_BYTES).unwrap(), DEVICE_BYTES);
    let sector = device.info().sector_bytes as usize;
    let mut rig = Rig::new(device);

    // The largest transfer, and the last page.
    let last = (DEVICE_BYTES - PAGE_BYTES as u64, PAGE_BYTES);
    rig.succeed(vec![rig.write(0, BUFFER_BYTES_MAX), rig.write(last.0, last.1)]);
    rig.succeed(vec![Operation::Flush]);
    rig.expect_pattern(&[(0, BUFFER_BYTES_MAX), last, (sector as u64, 3 * sector)]);

    // Far more requests than the queue holds.
    let pages: Vec<_> = (0..512).map(|page| ((1 << 20) + page * 8192, PAGE_BYTES)).collect();
    rig.succeed(pages.iter().map(|&(offset, bytes)| rig.write(offset, bytes)).collect());
    rig.expect_pattern(&pages);
    assert!(rig.refusals > 0, "the queue never said that it was full");

    // A second queue, made here and used on another thread, sees the first one's writes.
    let mut other = Rig::new(device);
    std::thread::scope(|scope| {
        scope.spawn(|| other.expect_pattern(&pages));
    });

    // A discard leaves its neighbours alone, and the range can be written again.
    rig.succeed(vec![Operation::Discard { offset: 64 << 10, bytes: 64 << 10 }]);
    rig.expect_pattern(&[(0, 64 << 10), (128 << 10, 128 << 10)]);
    rig.succeed(vec![rig.write(64 << 10, 64 << 10)]);

    // One request's error is its own.
    let done =
        rig.run(vec![rig.read(0, sector), rig.write(1 << 63, PAGE_BYTES), rig.read(0, sector)]);
    let outcomes: Vec<_> = done.iter().map(|completion| completion.result.is_ok()).collect();
    assert_eq!(outcomes, [true, false, true]);
    rig.expect_pattern(&[(0, BUFFER_BYTES_MAX)]);

    // A queue that is dropped with requests in flight gives every buffer back.
    drop(done);
    let operation = rig.read(0, BUFFER_BYTES_MAX);
    assert!(rig.queue.submit(Request { tag: 0, operation }).is_ok());
    rig.queue.poll(&mut Vec::new());
    drop(rig.queue);
    let whole: Vec<_> = std::iter::from_fn(|| rig.pool.take(BUFFER_BYTES_MAX)).collect();
    assert_eq!(whole.len() * BUFFER_BYTES_MAX, rig.pool.span().1);
}

const KERNEL_BACKENDS: [(KernelBackend, &str); 2] =
    [(KernelBackend::Uring, "uring"), (KernelBackend::Aio, "aio")];

#[test]
fn kernel_back_ends_conform_on_a_file() {
    for (backend, name) in KERNEL_BACKENDS {
        let folder = tempfile::tempdir().unwrap();
        let spec = DeviceSpec::path(folder.path().join("store"), None);
        let device = open(&spec, OpenOptions { backend, ..OPTIONS }).unwrap();
        assert_eq!(device.info().backend, name);
        conforms(&*device);
    }
}

#[test]
fn kernel_back_ends_conform_on_block_devices() {
    for (backend, _) in KERNEL_BACKENDS {
        for sector_bytes in [512, 4096] {
            let Some(disk) = LoopDevice::attach(DEVICE_BYTES, sector_bytes) else { return };
            let spec = DeviceSpec::path(disk.path(), None);
            let device = open(&spec, OpenOptions { backend, ..OPTIONS }).unwrap();
            assert_eq!(device.info().sector_bytes, sector_bytes);
            conforms(&*device);
        }
    }
}

#[test]
fn a_device_has_one_owner_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let spec = DeviceSpec::path(folder.path().join("store"), None);
    let first = open(&spec, OPTIONS).unwrap();
    let rig = Rig::new(&*first);
    assert!(matches!(open(&spec, OPTIONS), Err(Error::InUse(_))));
    drop((rig, first));
    assert!(open(&spec, OPTIONS).is_ok());
}

#[test]
fn a_read_that_a_truncated_file_cuts_short_is_an_error_and_not_zeros() {
    for (backend, _) in KERNEL_BACKENDS {
        let file = tempfile::NamedTempFile::new().unwrap();
        let spec = DeviceSpec::path(file.path(), None);
        let device = open(&spec, OpenOptions { backend, ..OPTIONS }).unwrap();
        device.reserve(DEVICE_BYTES).unwrap();
        let mut rig = Rig::new(&*device);
        rig.succeed(vec![rig.write(0, 16 << 10)]);
        device.check().unwrap();

        file.as_file().set_len(8 << 10).unwrap();
        let done = rig.run(vec![rig.read(0, 16 << 10)]);
        assert_eq!(done[0].result.as_ref().unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
        rig.expect_pattern(&[(0, 8 << 10)]);
        assert!(device.check().unwrap_err().to_string().contains("truncated"));
    }
}
