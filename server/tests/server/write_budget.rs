//! `--write-budget`.

use crate::support::{Setup, noise};

#[test]
fn past_the_budget_values_are_dropped_and_take_the_older_ones_with_them() {
    let setup = Setup::new();
    // An hour's worth is 64 MiB.
    let server = setup.start("--device store:256M --write-budget 1536M");
    let mut client = server.client();
    ["unread", "read", "large"].into_iter().for_each(|key| client.set(key, b"old"));
    assert_eq!(client.get("read").unwrap(), b"old");
    (0..4000).for_each(|number| client.set(&format!("k{number}"), &noise(number, 50_000)));
    let written_bytes = client.stat("extstore_bytes_written");
    assert!((44 << 20..56 << 20).contains(&written_bytes), "{written_bytes} bytes were written");
    assert!(client.stat("write_budget_drops") > 2800);

    // Time lets a value in now and then, and this one uses that up.
    client.set("filler", &noise(0, 1_000_000));
    client.set("unread", b"new");
    client.set("large", &noise(0, 200_000));
    client.set("read", b"new");
    let keys = ["unread", "large", "read", "k0"];
    let expected = [None, None, Some(b"new".to_vec()), Some(noise(0, 50_000))];
    assert!(keys.map(|key| client.get(key)) == expected);
    server.stop();
    let server = setup.start("--device store");
    assert!(keys.map(|key| server.client().get(key)) == expected);
}

#[test]
fn a_budget_that_cannot_be_kept_is_refused() {
    let setup = Setup::new();
    assert!(
        setup.refusal("-p -1 --device store:64M --write-budget 100M").contains("1 GiB or more")
    );
    assert!(
        setup.refusal("-p -1 --device store:64M --write-budget 9G -M").contains("--write-budget")
    );
    assert!(!setup.path("store").exists());
}
