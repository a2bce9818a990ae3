//! Crowds of clients on virtual time.

use super::*;

const OWN_BYTES: usize = 2 << 20;
const WINDOW_BYTES: usize = 80 << 10;
const WAITING: Holding = Holding { bytes: SMALL_BYTES, is_parked: true, stays_admitted: false };

fn budget(connections: usize) -> Budget {
    let mut budget = Budget::new(OWN_BYTES);
    (0..connections).for_each(|id| budget.open(id));
    budget
}

fn admitted(budget: &mut Budget) -> Vec<usize> {
    let mut ids = Vec::new();
    budget.admit(|id| ids.push(id));
    ids
}

/// Each client asks for a window, holds it for a few ticks, and asks again at once. Returns how many
/// ticks each request took, and the most memory that was used.
fn run_crowd(budget: &mut Budget, clients: usize) -> (Vec<u64>, usize) {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut asked_at, mut done_at) = (vec![0; clients], vec![Some(0); clients]);
    let mut wanted_bytes = vec![0; clients];
    let (mut waits, mut peak_bytes, mut order) = (Vec::new(), 0, VecDeque::new());
    for now in 0..4000 {
        let mut granted = admitted(budget);
        assert!(order.drain(..granted.len()).eq(granted.iter().copied()), "out of order");
        for id in (0..clients).filter(|&id| done_at[id] == Some(now)).collect::<Vec<_>>() {
            waits.extend((now > 0).then(|| now - asked_at[id]));
            (asked_at[id], done_at[id]) = (now, None);
            wanted_bytes[id] = random.usize(SMALL_BYTES + 1..=WINDOW_BYTES);
            budget.report(id, WAITING);
            match budget.grants(id, Need::Window, wanted_bytes[id]) {
                true => granted.push(id),
                false => order.push_back(id),
            }
        }
        for id in granted {
            assert!(budget.grants(id, Need::Window, wanted_bytes[id]));
            let bytes = wanted_bytes[id];
            budget.report(id, Holding { bytes, is_parked: false, stays_admitted: true });
            done_at[id] = Some(now + random.u64(1..=4));
        }
        peak_bytes = peak_bytes.max(budget.used_bytes());
    }
    waits.extend(asked_at.iter().map(|at| 4000 - at));
    (waits, peak_bytes)
}

fn mean(waits: &[u64]) -> u64 {
    waits.iter().sum::<u64>() / waits.len() as u64
}

#[test]
fn a_crowd_is_served_in_order_and_within_the_memory() {
    let (waits, peak_bytes) = run_crowd(&mut budget(900), 900);
    assert!(peak_bytes <= OWN_BYTES + 900 * SMALL_BYTES, "{peak_bytes}");
    assert!(*waits.iter().max().unwrap() <= 2 * mean(&waits));
}

#[test]
fn stalled_clients_stop_nobody_and_with_a_loan_slow_nobody() {
    let beside_stalled = |loan_bytes| {
        let mut budget = budget(300);
        (100..300).for_each(|id| budget.report(id, Holding { bytes: WINDOW_BYTES, ..WAITING }));
        budget.set_loan(loan_bytes);
        run_crowd(&mut budget, 100).0
    };
    let (alone, _) = run_crowd(&mut budget(100), 100);
    assert_eq!(beside_stalled(200 * WINDOW_BYTES), alone);
    let waits = beside_stalled(0);
    assert!(*waits.iter().max().unwrap() <= 2 * mean(&waits) && mean(&waits) < 100);
}

#[test]
fn clients_that_stall_once_admitted_cannot_overdraw_without_end() {
    let mut budget = budget(1000);
    let stalled = Holding { bytes: WINDOW_BYTES, ..WAITING };
    for id in 0..1000 {
        if budget.grants(id, Need::Window, WINDOW_BYTES) {
            budget.report(id, stalled);
        }
        admitted(&mut budget).into_iter().for_each(|id| budget.report(id, stalled));
    }
    assert!(budget.used_bytes() <= OWN_BYTES && budget.is_short());
    (0..1000).for_each(|id| budget.close(id));
    assert_eq!((budget.used_bytes(), budget.parked_bytes(), budget.overdrafts), (0, 0, [0; NEEDS]));
    assert!(!budget.is_short());
}

#[test]
fn windows_that_wait_for_the_log_cannot_overdraw_without_end() {
    let mut budget = budget(1000);
    let full = Holding { bytes: WINDOW_BYTES, is_parked: false, stays_admitted: false };
    let mut holders =
        Vec::from_iter((0..1000).filter(|&id| budget.grants(id, Need::Window, WINDOW_BYTES)));
    for _ in 0..1000 {
        holders.iter().for_each(|&id| budget.report(id, full));
        holders.extend(admitted(&mut budget));
    }
    assert!(budget.used_bytes() <= OWN_BYTES);

    // The holder of an overdraft may go on to its next window, since the queue waits for it.
    let last = *holders.last().unwrap();
    assert!(budget.grants(last, Need::Window, WINDOW_BYTES));
    budget.report(last, WAITING);
    assert_eq!(admitted(&mut budget), [last + 1]);
    assert!(!budget.grants(last, Need::Window, WINDOW_BYTES));
}

#[test]
fn clients_that_stall_in_a_line_leave_room_for_windows() {
    let mut budget = budget(1000);
    let stalled = Holding { bytes: RECEIVE_BYTES, ..WAITING };
    for id in 100..1000 {
        if budget.grants(id, Need::Line, RECEIVE_BYTES) {
            budget.report(id, stalled);
        }
        admitted(&mut budget).into_iter().for_each(|id| budget.report(id, stalled));
    }
    let (waits, peak_bytes) = run_crowd(&mut budget, 100);
    assert!(mean(&waits) < 100 && peak_bytes <= OWN_BYTES && budget.is_short());
}

#[test]
fn long_lines_finish_one_by_one_and_let_windows_pass() {
    const LINE_BYTES: usize = 2 << 20;
    let mut budget = budget(61);
    let (mut held, mut runnable, mut finished) = ([0; 60], Vec::from_iter(0..60), 0);
    while !runnable.is_empty() {
        for id in std::mem::take(&mut runnable) {
            if budget.grants(id, Need::LongLine, held[id] + (64 << 10)) {
                held[id] = (held[id] + (64 << 10)) % LINE_BYTES;
                budget.report(id, Holding { bytes: held[id], ..WAITING });
                if held[id] == 0 { finished += 1 } else { runnable.push(id) }
            }
        }
        let is_granted = budget.grants(60, Need::Window, WINDOW_BYTES);
        runnable.extend(admitted(&mut budget));
        assert!(is_granted || runnable.contains(&60));
        assert!(budget.used_bytes() <= OWN_BYTES + LINE_BYTES);
        runnable.retain(|&id| id != 60);
        budget.report(60, Holding::default());
        runnable.extend(admitted(&mut budget));
    }
    assert_eq!(finished, 60);
}
