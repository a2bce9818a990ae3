//! The cache of values in RAM, and how it shares `-m` with the index.

use windrow_bench::{Dataset, Generator, Workload};

use crate::support::{Server, Setup, noise};

#[test]
fn a_value_of_any_size_is_read_from_the_device_once() {
    let (setup, flags) = (Setup::new(), "--device store:64M -t 1 --hot-cache 2M");
    let sizes = [0, 1, 500, 4096, 65_536, 100_000];
    let server = setup.start(flags);
    sizes.iter().for_each(|&size| server.client().set(&format!("k{size}"), &noise(1, size)));
    server.stop();

    let server = setup.start(flags);
    let mut client = server.client();
    let reads = [0; 3].map(|_| {
        let before = client.stat("device_reads");
        sizes
            .iter()
            .for_each(|&size| assert_eq!(client.get(&format!("k{size}")), Some(noise(1, size))));
        client.stat("device_reads") - before
    });
    // The last value is two chunks and a head.
    assert_eq!(reads, [8, 0, 0]);
    assert_eq!(client.stat("hot_cache_hits"), 12);
    assert!((170_000..400_000).contains(&client.stat("hot_cache_bytes")));
}

#[test]
fn no_change_leaves_a_cached_value_visible() {
    let server = Server::fresh("");
    let mut client = server.client();
    for (change, expected) in [
        ("set k 0 0 1|2|", Some("2")),
        ("append k 0 0 1|2|", Some("12")),
        ("incr k 2|", Some("3")),
        ("touch k -1|", None),
        ("delete k|", None),
        ("flush_all|", None),
    ] {
        client.set("k", b"1");
        let hits = client.stat("hot_cache_hits");
        (0..2).for_each(|_| assert_eq!(client.get("k").unwrap(), b"1"));
        assert!(client.stat("hot_cache_hits") > hits);
        server.client().converse(change);
        assert_eq!(client.get("k"), expected.map(Into::into), "{change}");
    }
}

#[test]
fn gets_of_one_key_that_overlap_share_a_read() {
    let server = Server::fresh("--hot-cache 0");
    let mut client = server.client();
    client.set("k", b"v");
    client.settle();
    let reads = client.stat("device_reads");
    let replies = client.converse(&format!("get{}|", " k".repeat(30)));
    assert_eq!(replies, "VALUE k 0 1|v|".repeat(30) + "END|");
    assert_eq!((client.stat("device_reads") - reads, client.stat("joined_reads")), (1, 29));
}

#[test]
fn the_index_takes_memory_from_the_cache_as_keys_arrive() {
    let setup = Setup::new();
    let server = setup.start("--device store:512M -m 40 -t 1");
    let mut client = server.client();
    let keys = client.stat("index_capacity") as u32 * 9 / 10;
    let mut load = Generator::new(Dataset::new(keys, 16, 32).unwrap(), 1);
    let mut fill = |keys| {
        load.run(server.address(), &Workload::fill(keys)).unwrap().check().unwrap();
        (client.stat("index_bytes"), client.stat("hot_cache_bytes"))
    };
    let (index_bytes, cache_bytes) = fill(0..300_000);
    assert!(index_bytes < 300_000 * 12 && cache_bytes >= 16 << 20, "{index_bytes}, {cache_bytes}");
    let (index_bytes, cache_bytes) = fill(300_000..keys);
    assert!(index_bytes < u64::from(keys) * 10 && cache_bytes <= 2 << 20);
    assert_eq!((client.stat("curr_items"), client.stat("evictions")), (keys.into(), 0));
    load.run(server.address(), &Workload::read_back(0..100_000)).unwrap().check_all_hit().unwrap();
    server.check_peak_memory(40);

    assert_eq!(client.ask("flush_all"), "OK");
    load.run(server.address(), &Workload::fill(0..300_000)).unwrap();
    assert!(client.stat("hot_cache_bytes") >= 16 << 20);
    server.check_peak_memory(40);
}
