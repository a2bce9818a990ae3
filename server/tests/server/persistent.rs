//! `-M`: a store that evicts nothing.

use std::ops::Range;

use windrow_bench::{Dataset, Generator, Workload};

use crate::support::{Client, Setup, noise};

const OUT_OF_MEMORY: &str = "SERVER_ERROR out of memory storing object";
/// Each reply waits for a flush, which the requests of a pipeline share.
const PIPELINE: usize = 100;

fn set(number: u64, value: &[u8]) -> Vec<u8> {
    [format!("set k{number} 0 0 {}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()
}

/// Sends a request for each key, in pipelines, and has `read` take each reply.
fn each(
    client: &mut Client,
    numbers: impl Iterator<Item = u64>,
    request: impl Fn(u64) -> Vec<u8>,
    mut read: impl FnMut(&mut Client, u64),
) {
    for numbers in numbers.collect::<Vec<_>>().chunks(PIPELINE) {
        numbers.iter().for_each(|&number| client.send(request(number)));
        numbers.iter().for_each(|&number| read(client, number));
    }
}

fn expect(reply: &str) -> impl FnMut(&mut Client, u64) {
    move |client, number| assert_eq!(client.line(), reply, "for k{number}")
}

/// Stores keys from `first` on until one is refused, and returns that one's number.
fn fill(client: &mut Client, first: u64, value_bytes: usize) -> u64 {
    let (mut next, mut is_full) = (first, false);
    while !is_full {
        let request = |number| set(number, &noise(number, value_bytes));
        each(client, next..next + PIPELINE as u64, request, |client, number| {
            let reply = client.line();
            is_full |= reply != "STORED";
            assert_eq!(reply, if is_full { OUT_OF_MEMORY } else { "STORED" }, "for k{number}");
            next += u64::from(!is_full);
        });
    }
    next
}

fn delete(client: &mut Client, numbers: Range<u64>) {
    each(client, numbers, |number| format!("delete k{number}\r\n").into(), expect("DELETED"));
}

/// `command` retrieves each key, which must have its `value`.
fn check_with(
    client: &mut Client,
    command: &str,
    numbers: Range<u64>,
    value: impl Fn(u64) -> Vec<u8>,
) {
    each(
        client,
        numbers,
        |number| format!("{command} k{number}\r\n").into(),
        |client, number| {
            let found = client.value().unwrap_or_else(|| panic!("{command} misses k{number}")).1;
            assert!(found == value(number) && client.value().is_none(), "k{number}");
        },
    );
}

fn check(client: &mut Client, numbers: Range<u64>, value_bytes: usize) {
    check_with(client, "get", numbers, |number| noise(number, value_bytes));
}

#[test]
fn a_full_store_serves_and_takes_sets_again_after_deletes() {
    let setup = Setup::new();
    let server = setup.start("-M --device store:512M");
    let mut client = server.client();
    let count = fill(&mut client, 0, 20_000);
    assert!(count * 20_000 * 100 >= 83 * (512 << 20), "only {count} values fit");

    // Overwrites need no more room, but make reclaim copy what is live.
    let request = |number| set(number, &noise(number, 20_000));
    each(&mut client, (0..count).step_by(6), request, expect("STORED"));
    assert!(client.stat("extstore_compact_rescues") > 0);
    assert_eq!(fill(&mut client, count, 20_000), count);
    let larger = client.store(&format!("set k{} 0 0", count - 1), &noise(0, 60_000));
    assert_eq!(larger, OUT_OF_MEMORY, "the old value is checked below");
    delete(&mut client, 0..50);
    let more = fill(&mut client, count, 20_000);
    assert!((49..=51).contains(&(more - count)));
    assert_eq!(client.stat("evictions"), 0);
    server.kill();
    check(&mut setup.start("-M --device store").client(), 50..more, 20_000);
}

#[test]
fn a_full_store_does_all_that_needs_no_room_and_refuses_the_rest_unwritten() {
    for value_bytes in [500, 65_000, 200_000] {
        let setup = Setup::new();
        let server = setup.start("-M --device store:16M");
        let mut client = server.client();
        let count = fill(&mut client, 0, value_bytes);

        let (written_bytes, value) = (client.stat("extstore_bytes_written"), noise(0, value_bytes));
        each(&mut client, count..2 * count, |number| set(number, &value), expect(OUT_OF_MEMORY));
        let larger = noise(0, 2 * value_bytes + 1000);
        each(&mut client, 0..count / 2, |number| set(number, &larger), expect(OUT_OF_MEMORY));
        // Of some 20 MB that were offered. The superblock is written meanwhile.
        assert!(client.stat("extstore_bytes_written") - written_bytes < 1 << 20);

        check(&mut client, 0..count, value_bytes);
        check_with(&mut client, "gat 100000", 0..count, |number| noise(number, value_bytes));
        let touch = |number| format!("touch k{number} 200000\r\n").into();
        each(&mut client, 0..count, touch, expect("TOUCHED"));
        // Out of order, so that reclaim finds no segment that is wholly dead.
        let scattered = (0..3).flat_map(|first| (first..count).step_by(3));
        let newer = |number: u64| noise(!number, value_bytes);
        each(&mut client, scattered, |number| set(number, &newer(number)), expect("STORED"));
        delete(&mut client, 0..count / 2);
        assert_eq!(client.stat("evictions"), 0);
        server.kill();

        let server = setup.start("-M --device store");
        check_with(&mut server.client(), "get", count / 2..count, newer);
        assert_eq!(server.client().stat("curr_items"), count - count / 2);
    }
}

#[test]
fn values_that_fit_segments_badly_are_refused_in_the_end_too() {
    for value_bytes in [65_536, 900_000] {
        let setup = Setup::new();
        let server = setup.start("-M --device store:32M");
        let mut client = server.client();
        let count = fill(&mut client, 0, value_bytes);
        check(&mut client, 0..count, value_bytes);
        delete(&mut client, 0..count / 4);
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
    each(
        &mut client,
        0..count,
        |number| format!("touch k{number} 1\r\n").into(),
        expect("TOUCHED"),
    );
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert!(fill(&mut client, count, 10_000) - count >= count - 2);
}

#[test]
fn a_full_index_refuses_new_keys_and_a_smaller_one_is_refused() {
    let setup = Setup::new();
    let server = setup.start("-M --device store:256M -m 26 -t 1 --durability periodic");
    let mut client = server.client();
    let capacity = client.stat("index_capacity") as u32;
    let mut load = Generator::new(Dataset::new(capacity, 16, 16).unwrap(), 1);
    load.run(server.address(), &Workload::fill(0..capacity)).unwrap();
    // Each partition has its own index, so one key may be taken after another has been refused.
    let is_refused =
        |number: &u64| client.store(&format!("set k{number} 0 0"), b"x") == OUT_OF_MEMORY;
    let refused = (0..).find(is_refused).unwrap();
    assert_eq!(client.stat("curr_items"), u64::from(capacity) + refused);
    server.stop();

    assert!(setup.refusal("-p -1 -M --device store -m 22 -t 1").contains("raise the memory limit"));
    let server = setup.start("-M --device store -m 26 -t 1");
    assert_eq!(server.client().stat("curr_items"), u64::from(capacity) + refused);
}
