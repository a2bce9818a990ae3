use std::sync::Arc;

use parking_lot::Mutex;

use super::*;
use crate::budget::CorePools;
use crate::device::{Completion, Device, DeviceInfo, Queue, QueueSetup, Region, Request};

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

    fn allocate(&self, bytes: usize) -> crate::Result<Region> {
        Ok(Region::anonymous(bytes).unwrap())
    }

    fn queue(&self, _: QueueSetup<'_>) -> crate::Result<Box<dyn Queue>> {
        Ok(Box::new(self.0.clone()))
    }
}

struct Rig {
    io: Io,
    device: Manual,
    tokens: Vec<u64>,
}

impl Rig {
    fn new() -> Self {
        let info = DeviceInfo {
            name: String::new(),
            backend: "manual",
            size_bytes: 1 << 30,
            sector_bytes: 512,
            volatile_cache: false,
            discards: false,
            overhead_bytes: 0,
        };
        let (drive, bell) = (Drive(Manual::default(), info), Arc::new(Doorbell::new().unwrap()));
        let sizes = CorePools { reads_bytes: 4 << 20, chores_bytes: 1 << 20 };
        let io = Io::new(Scheduler::new(&drive, sizes, None, &bell).unwrap());
        Self { io, device: drive.0, tokens: Vec::new() }
    }

    fn reads(&self, sectors: std::ops::Range<u64>, class: Class) -> Vec<Ticket> {
        sectors.map(|sector| self.io.read(Address(sector * 512), 512, class)).collect()
    }

    /// Finishes all that the device is given in one turn, and returns the sectors that it read.
    fn turn(&mut self, succeed: bool) -> Vec<u64> {
        self.io.poll(0, &Counters::default(), &mut self.tokens);
        let mut sectors = Vec::new();
        let mut queues = self.device.0.lock();
        for mut request in std::mem::take(&mut queues.0) {
            let Operation::Read { offset, buffer } = &mut request.operation else { panic!() };
            buffer.fill((*offset / 512) as u8);
            sectors.push(*offset / 512);
            let result = if succeed { Ok(()) } else { Err(io::ErrorKind::Other.into()) };
            queues.1.push(Completion { request, result });
        }
        drop(queues);
        self.io.poll(0, &Counters::default(), &mut self.tokens);
        sectors
    }
}

#[test]
fn gets_go_first_and_nothing_starves() {
    let mut rig = Rig::new();
    let _tickets = [
        rig.reads(2000..2020, Class::Chore),
        rig.reads(1000..1400, Class::Bulk { token: 1 }),
        rig.reads(0..400, Class::Client { token: 2 }),
    ];
    let sectors = rig.turn(true);
    let [gets, bulk, chores] =
        [0, 1, 2].map(|line| sectors.iter().filter(|&sector| sector / 1000 == line).count());
    assert!(bulk > 0 && gets == 3 * bulk && chores == 2, "{gets}, {bulk}, {chores}");
    let rest: usize = (0..20).map(|_| rig.turn(true).len()).sum();
    assert_eq!(sectors.len() + rest, 820);
}

#[test]
fn reads_of_one_record_are_joined_even_if_the_first_is_given_up() {
    let mut rig = Rig::new();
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
    assert_eq!(rig.turn(true), [7]);
    rig.tokens.sort_unstable();
    assert_eq!(rig.tokens, [1, 2, 4]);
    for ticket in tickets {
        assert_eq!(ticket.fetched().unwrap().unwrap()[..], [7; 504]);
    }
    assert!(rig.io.is_idle());

    // The same address in another use of its segment is another record.
    let _tickets = [read(&rig.io, 1, 0), read(&rig.io, 2, 0)];
    assert_eq!(rig.turn(true), [7, 7]);

    // After an error, each follower has a try of its own.
    let [first, second] = [read(&rig.io, 3, 0), read(&rig.io, 3, 1)];
    assert_eq!(rig.turn(false), [7]);
    assert!(first.fetched().unwrap().is_err() && second.fetched().is_none());
    assert_eq!(rig.turn(true), [7]);
    assert!(second.fetched().unwrap().is_ok());
}
