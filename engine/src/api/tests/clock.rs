//! Times to live on a host whose wall clock reads 1970 now and then.

use super::{HOUR, Machine, Running, TODAY};

const IN_1970: u64 = 5;

#[test]
fn a_store_that_is_made_in_1970_keeps_its_items_when_the_clock_is_set() {
    for is_set_while_running in [true, false] {
        let machine = Machine::new();
        let mut store = machine.boot(IN_1970);
        store.set_for("k", 2 * HOUR);
        store.tick_to(if is_set_while_running { TODAY } else { IN_1970 + 1 });
        assert_eq!(store.seconds_left("k"), Some(2 * HOUR - 1));
        store.stop();

        let mut store = machine.boot(TODAY);
        assert_eq!(store.seconds_left("k"), Some(2 * HOUR - 1));
        store.set("dated", |worker| worker.expiry_at((TODAY + 3 * HOUR) as i64));
        store.stop();
        let mut store = machine.boot(TODAY + 2 * HOUR);
        assert_eq!(["k", "dated"].map(|key| store.seconds_left(key)), [None, Some(HOUR)]);
        store.stop();
    }
}

#[test]
fn an_outage_that_ends_in_1970_counts_once_the_clock_is_set() {
    for is_set_while_running in [true, false] {
        let machine = Machine::new();
        let mut store = machine.boot(TODAY);
        store.set_for("brief", HOUR);
        store.set_for("long", 3 * HOUR);
        store.stop();

        let mut store = machine.boot(IN_1970);
        store.tick_to(IN_1970 + 1);
        assert_eq!(store.seconds_left("brief"), Some(HOUR - 1));
        if is_set_while_running {
            store.tick_to(TODAY + 2 * HOUR);
        } else {
            store.stop();
            store = machine.boot(TODAY + 2 * HOUR);
        }
        assert_eq!(["brief", "long"].map(|key| store.seconds_left(key)), [None, Some(HOUR)]);
        store.stop();
    }
}

#[test]
fn a_clock_that_falls_back_to_1970_changes_no_time_to_live() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    store.set_for("brief", 2);
    store.set_for("long", 2 * HOUR);
    (0..3).for_each(|second| store.tick_to(IN_1970 + second));
    store.set("dated", |worker| worker.expiry_at((TODAY + 2 * HOUR) as i64));
    let left = |store: &mut Running| ["brief", "long", "dated"].map(|key| store.seconds_left(key));
    assert_eq!(left(&mut store), [None, Some(2 * HOUR - 3), Some(2 * HOUR - 3)]);
    store.stop();

    let mut store = machine.boot(TODAY + HOUR);
    assert_eq!(left(&mut store), [None, Some(HOUR), Some(HOUR)]);
    store.stop();
}
