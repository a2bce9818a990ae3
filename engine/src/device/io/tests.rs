use std::sync::Arc;

use parking_lot::Mutex;

use super::*;
use crate::device::io::scheduler::PoolSizes;
use crate::device::{Completion, Device, DeviceInfo, Pool, Queue, QueueSetup, Region, Request};

/// A device that finishes a request only when the test says so.
#[derive(Clone, Default)]
struct Manual(Arc<Mutex<(Vec<Request>, Vec<Completion>)>>);

impl Queue for Manual {
    fn submit(&mut self, request: Request) -> Result<(), Request> {
        self.0.lock().0.push(request);
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        done.append(&mut self.0.lock().1);
    }

    fn arm(&mut self) -> bool {
        true
    }
}

struct Drive(Manual, DeviceInfo);

impl Device for Drive {
    fn info(&self) -> &DeviceInfo {
        &self.1
    }

    fn allocate(&self, bytes: usize) -> crate::base::error::Result<Region> {
        Ok(Region::anonymous(bytes).unwrap())
    }

    fn queue(&self, _: QueueSetup<'_>) -> crate::base::error::Result<Box<dyn Queue>> {
        Ok(Box::new(self.0.clone()))
    }
}

struct Rig {
    io: Io,
    device: Manual,
    tokens: Vec<u64>,
    now_us: u64,
}

impl Rig {
    fn new(tolerance: Tolerance) -> Self {
        let info = DeviceInfo {
            name: String::new(),
            backend: "manual",
            size_bytes: 1 << 30,
            sector_bytes: 512,
            volatile_cache: false,
            shared: false,
            times_out: false,
            discards: false,
            overhead_bytes: 0,
        };
        let (drive, bell) = (Drive(Manual::default(), info), Arc::new(Doorbell::new().unwrap()));
        let sizes = PoolSizes { reads_bytes: 4 << 20, background_bytes: 1 << 20 };
        let io = Io::new(Scheduler::new(&drive, sizes, None, &bell, tolerance).unwrap());
        Self { io, device: drive.0, tokens: Vec::new(), now_us: 0 }
    }

    fn reads(&self, sectors: std::ops::Range<u64>, class: Class) -> Vec<Ticket> {
        sectors.map(|sector| self.io.read(Address(sector * 512), 512, class)).collect()
    }

    /// Finishes all that the device is given in one turn, and returns the sectors that it read.
    fn turn(&mut self, error: Option<i32>) -> Vec<u64> {
        self.poll();
        let mut sectors = Vec::new();
        let mut queues = self.device.0.lock();
        for mut request in std::mem::take(&mut queues.0) {
            let Operation::Read { offset, buffer } = &mut request.operation else { panic!() };
            buffer.fill((*offset / 512) as u8);
            sectors.push(*offset / 512);
            let result = error.map(io::Error::from_raw_os_error).map_or(Ok(()), Err);
            queues.1.push(Completion { request, result });
        }
        drop(queues);
        self.poll();
        sectors
    }

    fn poll(&mut self) {
        self.io.poll(self.now_us, &Counters::default(), &mut self.tokens);
    }

    /// Fails a read each time that it is sent. Returns for how many milliseconds.
    fn fail_until_reported(&mut self, ticket: &Ticket, error: i32) -> u64 {
        let start_us = self.now_us;
        loop {
            self.turn(Some(error));
            if let Some(result) = ticket.fetched() {
                assert!(result.is_err());
                return (self.now_us - start_us) / 1000;
            }
            self.now_us = self.io.wake_at_us();
        }
    }
}

#[test]
fn writes_give_way_only_as_far_as_clients_read() {
    let writes_beside = |reads| {
        let (mut rig, pool) =
            (Rig::new(Tolerance::Lenient), Pool::new(Region::anonymous(8 << 20).unwrap()));
        let write =
            |buffer| rig.io.submit(Operation::Write { offset: 0, buffer: Arc::new(buffer) });
        let _writes: Vec<_> = std::iter::from_fn(|| pool.take(256 << 10)).map(write).collect();
        let _reads = rig.reads(0..reads, Class::Client { token: 1 });
        rig.poll();
        let sent = &rig.device.0.lock().0;
        sent.iter().filter(|request| matches!(request.operation, Operation::Write { .. })).count()
    };
    assert_eq!([0, 1, 56, 400].map(writes_beside), [16, 16, 9, 2]);
}

#[test]
fn gets_go_first_and_nothing_starves() {
    let mut rig = Rig::new(Tolerance::Lenient);
    let _tickets = [
        rig.reads(2000..2020, Class::Background),
        rig.reads(1000..1400, Class::Bulk { token: 1 }),
        rig.reads(0..400, Class::Client { token: 2 }),
    ];
    let sectors = rig.turn(None);
    let [gets, bulk, background] =
        [0, 1, 2].map(|line| sectors.iter().filter(|&sector| sector / 1000 == line).count());
    assert!(bulk > 0 && gets == 3 * bulk && background == 2, "{gets}, {bulk}, {background}");
    let rest: usize = (0..20).map(|_| rig.turn(None).len()).sum();
    assert_eq!(sectors.len() + rest, 820);
}

#[test]
fn reads_of_one_record_are_joined_even_if_the_first_is_below_floor() {
    let mut rig = Rig::new(Tolerance::Lenient);
    let read = |io: &Io, generation, token| {
        io.read_record(
            Address(7 * 512 + 8),
            Some(Generation(generation)),
            100,
            Class::Client { token },
        )
    };
    let mut tickets: Vec<_> = (0..5).map(|token| read(&rig.io, 1, token)).collect();
    drop((tickets.remove(3), tickets.remove(0)));
    assert_eq!(rig.turn(None), [7]);
    rig.tokens.sort_unstable();
    assert_eq!(rig.tokens, [1, 2, 4]);
    for ticket in tickets {
        assert_eq!(ticket.fetched().unwrap().unwrap()[..], [7; 504]);
    }
    assert!(rig.io.is_idle());

    // The same address in another use of its segment is another record.
    let _tickets = [read(&rig.io, 1, 0), read(&rig.io, 2, 0)];
    assert_eq!(rig.turn(None), [7, 7]);

    // After an error, each follower has a try of its own.
    let [first, second] = [read(&rig.io, 3, 0), read(&rig.io, 3, 1)];
    rig.fail_until_reported(&first, libc::EIO);
    assert!(second.fetched().is_none());
    assert_eq!(rig.turn(None), [7]);
    assert!(second.fetched().unwrap().is_ok());
}

#[test]
fn a_read_error_is_reported_later_the_more_it_would_cost() {
    let client = Class::Client { token: 0 };
    for (tolerance, class, error, patience_ms, fails_the_drive) in [
        (Tolerance::Strict, Class::Probe, libc::EIO, 0, false),
        (Tolerance::Strict, client, libc::EIO, 222, false),
        (Tolerance::Strict, client, libc::ENOTCONN, 0, false),
        (Tolerance::Lenient, Class::Background, libc::EIO, 5222, false),
        (Tolerance::Strict, Class::Background, libc::ENODATA, 30_222, false),
        (Tolerance::Strict, Class::Background, libc::EIO, 30_222, true),
    ] {
        let mut rig = Rig::new(tolerance);
        let ticket = rig.io.read(Address(0), 512, class);
        assert_eq!(rig.fail_until_reported(&ticket, error), patience_ms, "{class:?}, {error}");
        assert_eq!(rig.io.failure().is_some(), fails_the_drive);
    }
}

#[test]
fn a_bad_sector_is_waited_for_once_and_other_errors_still_are() {
    let mut rig = Rig::new(Tolerance::Strict);
    for (error, patience_ms) in [(libc::ENODATA, 30_222), (libc::ENODATA, 222), (libc::EIO, 30_222)]
    {
        let ticket = rig.io.read(Address(0), 512, Class::Background);
        assert_eq!(rig.fail_until_reported(&ticket, error), patience_ms);
    }
}

#[test]
fn a_drive_that_does_not_answer_is_given_up_but_not_for_the_machines_pause() {
    let mut rig = Rig::new(Tolerance::Lenient);
    let sent = rig.reads(0..1, Class::Client { token: 7 }).remove(0);
    rig.poll();
    rig.now_us += 3_600_000_000;
    for _ in 0..45 {
        rig.poll();
        assert!(sent.fetched().is_none() && rig.io.awaits_device());
        rig.now_us += 1_000_000;
    }
    rig.poll();
    let later = rig.io.submit(Operation::Flush);
    rig.poll();
    assert_eq!(sent.fetched().unwrap().err().unwrap().kind(), io::ErrorKind::TimedOut);
    assert!(later.outcome().unwrap().is_err() && !rig.io.awaits_device());
    assert_eq!(rig.tokens, [7]);
    // The late answer is for a key that has been given out again.
    drop(sent);
    let _reused = rig.reads(1..2, Class::Background);
    assert_eq!(rig.turn(None), [0]);
}

#[test]
fn nothing_is_changed_under_a_lease_that_has_lapsed() {
    let mut rig = Rig::new(Tolerance::Lenient);
    rig.io.allow_writes(10);
    rig.now_us = 10;
    let _tickets = (rig.io.submit(Operation::Flush), rig.reads(3..4, Class::Probe));
    assert_eq!(rig.turn(None), [3]);
    rig.io.allow_writes(20);
    rig.poll();
    assert_eq!(rig.device.0.lock().0.len(), 1);
}
