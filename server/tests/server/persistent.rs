//! `-M`: a store that evicts nothing.

use windrow_bench::{Dataset, Generator, Workload};

use crate::support::{Client, Setup, noise};

const OUT_OF_MEMORY: &str = "SERVER_ERROR out of memory storing object";

fn try_set(client: &mut Client, number: u64, value_bytes: usize) -> bool {
    let reply = client.store(&format!("set k{number} 0 0"), &noise(number, value_bytes));
    assert!(reply == "STORED" || reply == OUT_OF_MEMORY, "{reply}");
    reply == "STORED"
}

/// Stores keys from `first` on until one is refused, and returns that one's number.
fn fill(client: &mut Client, first: u64, value_bytes: usize) -> u64 {
    (first..).find(|&number| !try_set(client, number, value_bytes)).unwrap()
}

fn check(client: &mut Client, numbers: impl Iterator<Item = u64>, value_bytes: usize) {
    for number in numbers {
        assert!(client.get(&format!("k{number}")) == Some(noise(number, value_bytes)), "k{number}");
    }
}

#[test]
fn a_full_store_serves_and_takes_sets_again_after_deletes() {
    let setup = Setup::new();
    let server = setup.start("-M --device store:512M");
    let mut client = server.client();
    let count = fill(&mut client, 0, 20_000);
    assert!(count * 20_000 * 100 >= 85 * (512 << 20), "only {count} values fit");

    // Overwrites need no more room, but make reclaim copy what is live.
    assert!((0..count).step_by(8).all(|number| try_set(&mut client, number, 20_000)));
    assert!(client.stat("extstore_compact_rescues") > 0);
    assert!(!try_set(&mut client, count, 20_000));
    assert!(!try_set(&mut client, count - 1, 60_000), "the old value is checked below");
    (0..50).for_each(|number| assert_eq!(client.ask(&format!("delete k{number}")), "DELETED"));
    let more = fill(&mut client, count, 20_000);
    assert!((49..=51).contains(&(more - count)));
    assert_eq!(client.stat("evictions"), 0);
    client.settle();
    server.kill();
    check(&mut setup.start("-M --device store").client(), 50..more, 20_000);
}

#[test]
fn values_that_fit_segments_badly_are_refused_in_the_end_too() {
    for value_bytes in [65_536, 900_000] {
        let setup = Setup::new();
        let server = setup.start("-M --device store:32M");
        let mut client = server.client();
        let count = fill(&mut client, 0, value_bytes);
        check(&mut client, 0..count, value_bytes);
        (0..count / 4)
            .for_each(|number| assert_eq!(client.ask(&format!("delete k{number}")), "DELETED"));
        let more = fill(&mut client, count, value_bytes);
        assert!(more - count >= count / 6, "{} fit in place of {}", more - count, count / 4);
        check(&mut client, count / 4..more, value_bytes);
    }
}

#[test]
fn expired_items_make_room() {
    let setup = Setup::new();
    let server = setup.start("-M --device store:16M");
    let mut client = server.client();
    let count = fill(&mut client, 0, 10_000);
    (0..count).for_each(|number| assert_eq!(client.ask(&format!("touch k{number} 1")), "TOUCHED"));
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert!(fill(&mut client, count, 10_000) - count >= count - 2);
}

#[test]
fn a_full_index_refuses_new_keys_and_a_smaller_one_is_refused() {
    let setup = Setup::new();
    let server = setup.start("-M --device store:256M -m 26 -t 1");
    let mut client = server.client();
    let capacity = client.stat("index_capacity") as u32;
    let mut load = Generator::new(Dataset::new(capacity, 16, 16).unwrap(), 1);
    load.run(server.address(), &Workload::fill(0..capacity)).unwrap();
    let refused = fill(&mut client, 0, 1);
    assert_eq!(client.stat("curr_items"), u64::from(capacity) + refused);
    server.stop();

    assert!(setup.refusal("-p -1 -M --device store -m 22 -t 1").contains("raise the memory limit"));
    let server = setup.start("-M --device store -m 26 -t 1");
    assert_eq!(server.client().stat("curr_items"), u64::from(capacity) + refused);
}
