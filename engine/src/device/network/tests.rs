//! The kernel's path, over a target that is modelled in RAM.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::*;
use crate::device::{BUFFER_BYTES_MAX, Completion, Operation, PAGE_BYTES, Pool, Region, Request};

const TARGET_BYTES: usize = 4 << 20;
const DEPTH: usize = 16;
/// As the least time for a restart, these make every flush a slow one, or none.
const ALL_SLOW: Duration = Duration::ZERO;
const NONE_SLOW: Duration = Duration::MAX;

/// Something that happens to the target just before it runs a flush.
type Event = fn(&mut Target);

struct Target {
    cached: Vec<u8>,
    durable: Vec<u8>,
    /// One for each of the next flushes, the last first.
    events: Vec<Event>,
    read_error: Option<i32>,
    flushes: usize,
    /// Not counting the label.
    read_bytes: usize,
}

impl Target {
    fn crash(&mut self) {
        self.cached.clone_from(&self.durable);
    }

    fn run(&mut self, operation: &mut Operation) -> io::Result<()> {
        match operation {
            Operation::Read { offset, buffer } => {
                self.read_error.map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(code)))?;
                let (start, bytes) = (*offset as usize, buffer.len());
                buffer.copy_from_slice(&self.cached[start..][..bytes]);
                self.read_bytes += if start < 2 * PAGE_BYTES { 0 } else { bytes };
            }
            Operation::Write { offset, buffer } => {
                self.cached[*offset as usize..][..buffer.len()].copy_from_slice(buffer);
            }
            Operation::Flush => {
                self.events.pop().inspect(|event| event(self));
                self.durable.clone_from(&self.cached);
                self.flushes += 1;
            }
            Operation::Discard { .. } => {}
        }
        Ok(())
    }
}

/// Like the kernel, it reports no crash. It runs the newest request first, and one at each poll.
struct Driver {
    target: Arc<Mutex<Target>>,
    waiting: Vec<Request>,
}

impl Queue for Driver {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        if self.waiting.len() == DEPTH {
            return Err(request);
        }
        self.waiting.push(request);
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        let Some(mut request) = self.waiting.pop() else { return };
        let result = self.target.lock().run(&mut request.operation);
        done.push(Completion { request, result });
    }

    fn arm(&mut self) -> bool {
        self.waiting.is_empty()
    }
}

struct Host {
    queue: WriteThrough<ReadBack>,
    target: Arc<Mutex<Target>>,
    pool: Arc<Pool>,
}

impl Host {
    /// It has read the label, as a server has before it writes.
    fn new(volatile_cache: bool, restart_time_min: Duration) -> Self {
        let mut cached = vec![0; TARGET_BYTES];
        cached[..2 * PAGE_BYTES].fill(0xaa);
        let (durable, events) = (cached.clone(), Vec::new());
        let target =
            Target { cached, durable, events, read_error: None, flushes: 0, read_bytes: 0 };
        let target = Arc::new(Mutex::new(target));
        let driver = Box::new(Driver { target: Arc::clone(&target), waiting: Vec::new() });
        let queue = ReadBack::new(driver, DEPTH, Arc::default(), volatile_cache, restart_time_min);
        let queue = WriteThrough::new(queue.unwrap(), 512).unwrap();
        let pool = Pool::new(Region::anonymous(TARGET_BYTES).unwrap());
        let buffer = pool.take(2 * PAGE_BYTES).unwrap();
        let mut host = Self { queue, target, pool };
        host.run(vec![Operation::Read { offset: 0, buffer }]).unwrap();
        host
    }

    /// Returns the first error. Each write that succeeds must be durable by then, if it can be lost.
    fn run(&mut self, operations: Vec<Operation>) -> io::Result<()> {
        let mut waiting: Vec<_> =
            (0..).zip(operations).map(|(tag, operation)| Request { tag, operation }).collect();
        let (mut left, mut done, mut outcome) = (waiting.len(), Vec::new(), Ok(()));
        while left > 0 {
            while let Some(request) = waiting.pop() {
                if let Err(request) = self.queue.submit(request) {
                    waiting.push(request);
                    break;
                }
            }
            assert!(!self.queue.arm(), "the core would sleep with nothing to wake it");
            self.queue.poll(&mut done);
            for Completion { request, result } in done.drain(..) {
                if let Operation::Write { offset, buffer } = request.operation {
                    assert_eq!(Arc::strong_count(&buffer), 1, "the buffer is still shared");
                    let target = self.target.lock();
                    let kept = if target.flushes > 0 { &target.durable } else { &target.cached };
                    assert!(result.is_err() || kept[offset as usize..].starts_with(&buffer));
                }
                (left, outcome) = (left - 1, outcome.and(result));
            }
        }
        outcome
    }

    fn write(&mut self, ranges: &[(usize, usize)], byte: u8) -> io::Result<()> {
        let write = |&(offset, bytes): &(usize, usize)| {
            let mut buffer = self.pool.take(bytes).unwrap();
            buffer.fill(byte);
            Operation::Write { offset: offset as u64, buffer: Arc::new(buffer) }
        };
        self.run(ranges.iter().map(write).collect())
    }
}

const ONE_PAGE: &[(usize, usize)] = &[(1 << 20, PAGE_BYTES)];

#[test]
fn no_write_ends_before_it_is_durable_however_the_target_crashes() {
    let mut host = Host::new(true, ALL_SLOW);
    let mut random = fastrand::Rng::with_seed(1);
    for byte in 1..=40 {
        let ranges: Vec<_> = (1..random.usize(2..16))
            .map(|place| (place * BUFFER_BYTES_MAX, random.usize(1..=64) * PAGE_BYTES))
            .collect();
        let events: [Event; 2] = [Target::crash, |_| {}];
        host.target.lock().events = (0..4).map(|_| events[random.usize(..2)]).collect();
        host.write(&ranges, byte).unwrap();
    }
}

#[test]
fn only_a_slow_flush_costs_a_read_and_only_a_volatile_cache_a_flush() {
    for (volatile_cache, restart_time_min, expected) in
        [(true, NONE_SLOW, (1, 0)), (true, ALL_SLOW, (1, PAGE_BYTES)), (false, ALL_SLOW, (0, 0))]
    {
        let mut host = Host::new(volatile_cache, restart_time_min);
        host.write(ONE_PAGE, 1).unwrap();
        let target = host.target.lock();
        assert_eq!((target.flushes, target.read_bytes), expected);
    }
}

#[test]
fn a_target_that_keeps_nothing_is_given_up() {
    let mut host = Host::new(true, ALL_SLOW);
    host.target.lock().events = vec![Target::crash; 100];
    assert!(host.write(ONE_PAGE, 1).unwrap_err().to_string().contains("keeps losing"));
}

#[test]
fn a_lost_write_is_not_repeated_on_a_volume_that_another_host_has_taken() {
    let mut host = Host::new(true, ALL_SLOW);
    host.target.lock().events = vec![|target| target.cached.fill(2)];
    assert!(host.write(ONE_PAGE, 1).unwrap_err().to_string().contains("another host"));
    assert!(host.target.lock().cached.iter().all(|&byte| byte == 2));
}

#[test]
fn no_write_to_another_volume_succeeds_not_even_the_labels_own() {
    for volatile_cache in [true, false] {
        for ranges in [ONE_PAGE, &[(0, PAGE_BYTES)]] {
            let mut host = Host::new(volatile_cache, NONE_SLOW);
            host.write(&[(0, PAGE_BYTES)], 1).unwrap();
            host.target.lock().cached.fill(0);
            assert!(host.write(ranges, 2).unwrap_err().to_string().contains("replaced"));
            assert!(host.write(&[(0, 2 * PAGE_BYTES)], 3).is_err());
        }
    }
}

#[test]
fn a_bad_sector_in_the_label_stops_no_write_but_a_volume_that_is_gone_does() {
    for (code, succeeds) in [(libc::ENODATA, true), (libc::EIO, false)] {
        let mut host = Host::new(true, NONE_SLOW);
        host.target.lock().read_error = Some(code);
        assert_eq!(host.write(ONE_PAGE, 1).is_ok(), succeeds);
    }
}
