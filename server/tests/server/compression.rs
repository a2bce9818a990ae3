//! `--compress`.

use crate::support::{Setup, noise};

fn text(seed: usize, len: usize) -> Vec<u8> {
    let words = (seed..).flat_map(|number| format!("<item id={:04}/>", number / 8).into_bytes());
    words.take(len).collect()
}

#[test]
fn more_than_the_device_holds_is_stored_and_read_back_without_the_flag() {
    let setup = Setup::new();
    let server = setup.start("--device store:32M --compress -M");
    let size = |number: usize| [0, 47, 1000, 65_536, 300_000][number % 5];
    let mut client = server.client();
    (0..600).for_each(|number| client.set(&format!("k{number}"), &text(number, size(number))));
    client.set("noise", &noise(1, 100_000));
    assert!(client.stat("stored_bytes") > 40 << 20 && client.stat("bytes") < 10 << 20);
    server.stop();
    setup.run("check --device store");

    let server = setup.start("--device store -M");
    let mut client = server.client();
    for number in 0..600 {
        assert!(client.get(&format!("k{number}")) == Some(text(number, size(number))), "k{number}");
    }
    assert_eq!(client.get("noise"), Some(noise(1, 100_000)));
}

#[test]
fn every_command_sees_the_value_as_it_was_given() {
    let setup = Setup::new();
    let server = setup.start("--device store:32M --compress --hot-cache 0 --durability always");
    let mut client = server.client();
    for len in [5000, 200_000] {
        client.set("k", &text(0, len));
        assert!(client.stat("bytes") < len as u64 / 4);
        assert_eq!(client.converse("touch k 100|mg k s|"), format!("TOUCHED|HD s{len}|"));
        let listed = client.converse("stats cachedump 1 0|");
        assert!(listed.starts_with(&format!("ITEM k [{len} b;")), "{listed}");
        assert_eq!(client.store("append k 0 0", b"end"), "STORED");
        assert!(client.get("k").unwrap() == [&text(0, len)[..], b"end"].concat());
    }
    assert_eq!(client.ask("delete k"), "DELETED");
    assert_eq!(client.stat("bytes"), 0);
}
