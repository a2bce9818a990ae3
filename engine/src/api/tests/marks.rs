//! Hiding the items that are older than a mark.

use super::{Machine, Running, TODAY};
use crate::base::clock::Expiry;
use crate::base::ids::KeySpace;
use crate::ops::key_scan::{KeyScan, ScanStep};

fn listing(store: &mut Running<'_>) -> Vec<String> {
    let (mut scan, mut keys) = (KeyScan::new(KeySpace::DEFAULT, 0), Vec::new());
    store.until(|worker| {
        worker.core().stay_awake();
        let step = worker.scan(&mut scan, |item| keys.push(item.key.escape_ascii().to_string()));
        matches!(step, ScanStep::Ended { .. })
    });
    keys.sort();
    keys
}

#[test]
fn older_items_are_hidden_until_they_are_replaced_or_shown_again() {
    let machine = Machine::new();
    let mut store = machine.boot(TODAY);
    store.set("recovered", |_| Expiry::NEVER);
    store.stop();
    let mut store = machine.boot(TODAY);
    ["kept", "replaced"].into_iter().for_each(|key| store.set(key, |_| Expiry::NEVER));

    let mark = store.worker.store().mark();
    store.worker.store().hide_before(Some(&mark));
    ["replaced", "new"].into_iter().for_each(|key| store.set(key, |_| Expiry::NEVER));
    for (key, is_older) in
        [("recovered", true), ("kept", true), ("replaced", false), ("new", false)]
    {
        let lookup = store.find(key);
        assert_eq!((lookup.item().is_none(), lookup.is_withheld()), (is_older, is_older), "{key}");
        assert_eq!(store.worker.expiry_if_older(&lookup, &mark).is_some(), is_older, "{key}");
    }
    assert_eq!(listing(&mut store), ["new", "replaced"]);

    store.worker.store().hide_before(None);
    assert_eq!(listing(&mut store), ["kept", "new", "recovered", "replaced"]);
    assert!(store.find("kept").item().is_some());
    store.stop();
}
