//! What decides how long a tenant's items live: reads, expiry and a delayed `flush_all`.

use std::time::{Duration, Instant};

use super::{count, fill, value};
use crate::support::{Setup, eventually};

#[test]
fn items_that_are_read_outlive_those_that_are_not() {
    let (setup, flags) = (Setup::new(), "--device store:32M");
    let (server, admin) = setup.start_with_tenants(flags);
    let login = admin.create("shop", "4M");
    let mut client = login.connect(&server);
    // The quota holds about 1,000 items. 30% of it is read between floods of a quarter.
    fill(&mut client, 0..600, 4096);
    for first in (600..3600).step_by(250) {
        assert_eq!(count(&mut client, 0..300, 4096), 300, "before key {first}");
        fill(&mut client, first..first + 250, 4096);
    }
    server.stop();
    let (server, _) = setup.start_with_tenants(flags);
    let held = [0..300, 300..2600].map(|keys| count(&mut login.connect(&server), keys, 4096));
    assert_eq!(held, [300, 0]);
}

#[test]
fn a_neighbour_does_not_change_which_items_a_tenant_loses() {
    let held_beside = |neighbour_items: usize| {
        let setup = Setup::new();
        let (server, admin) = setup.start_with_tenants("--device store:16M");
        let [mut own, mut other] =
            ["shop", "noisy"].map(|name| admin.create(name, "4M").connect(&server));
        for first in (0..2000).step_by(100) {
            fill(&mut own, first..first + 100, 4096);
            fill(&mut other, first..first + neighbour_items, 32_000);
        }
        (0..2000)
            .step_by(10)
            .map(|first| count(&mut own, first..first + 10, 4096))
            .collect::<Vec<_>>()
    };
    assert_eq!(held_beside(100), held_beside(0));
}

#[test]
fn expired_items_stop_counting_although_nobody_asks_for_them() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:32M");
    let mut client = admin.create("shop", "4M").connect(&server);
    fill(&mut client, 0..400, 4096);
    let charged_bytes = client.stat("charged_bytes");
    for key in 400..800 {
        assert_eq!(client.store(&format!("set k{key} 0 1"), value(key, 4096).as_bytes()), "STORED");
    }
    eventually("the charge is gone", || client.stat("charged_bytes") == charged_bytes);
    fill(&mut client, 800..1200, 4096);
    assert_eq!((count(&mut client, 0..1200, 4096), client.stat("evictions")), (800, 0));
}

#[test]
fn a_delayed_flush_outlives_a_lap_of_the_log_a_kill_and_a_stop() {
    assert!([6, 20, 50].into_iter().any(flushes_after), "the restarts outlasted every delay");
}

/// Returns false, and checks nothing, if the machine is so slow that the flush comes too early.
fn flushes_after(delay_seconds: u64) -> bool {
    let (setup, flags) = (Setup::new(), "--device store:16M");
    let (server, admin) = setup.start_with_tenants(flags);
    let [delayed, put_off, noisy] =
        ["delayed", "put-off", "noisy"].map(|name| admin.create(name, "2M"));
    let asked = Instant::now();
    for login in [&delayed, &put_off] {
        let mut client = login.connect(&server);
        fill(&mut client, 0..10, 64);
        assert_eq!(client.ask(&format!("flush_all {delay_seconds}")), "OK");
    }
    fill(&mut put_off.connect(&server), 10..20, 64);
    assert_eq!(put_off.connect(&server).ask("flush_all 100000"), "OK");
    fill(&mut noisy.connect(&server), 0..1000, 32_000);
    server.kill();

    let (server, _) = setup.start_with_tenants(flags);
    fill(&mut delayed.connect(&server), 10..20, 64);
    server.stop();
    let (server, _) = setup.start_with_tenants(flags);
    let mut client = delayed.connect(&server);
    fill(&mut client, 20..30, 64);
    let held = count(&mut client, 0..30, 64);
    // The clock counts whole seconds, and a crash moves it on by up to two.
    if asked.elapsed() > Duration::from_secs(delay_seconds - 3) {
        return false;
    }
    assert_eq!(held, 30);
    eventually("the flush has come", || count(&mut client, 0..30, 64) == 0);
    fill(&mut client, 30..40, 64);
    server.stop();

    let (server, _) = setup.start_with_tenants(flags);
    let held = [delayed, put_off].map(|login| count(&mut login.connect(&server), 0..40, 64));
    assert_eq!(held, [10, 20]);
    true
}
