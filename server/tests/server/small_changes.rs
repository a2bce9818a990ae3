//! Touches of, and appends to, values that are too large to write again for that.

use crate::support::{Client, Setup, noise};

const CHANGES: u64 = 50;

/// Runs `change` under each way to end a server, and then `check` before and after a restart.
fn survives(
    start: &[u8],
    bytes_each: u64,
    change: fn(&mut Client, u64),
    check: impl Fn(&mut Client),
) {
    for (flags, crashes) in [("", false), ("", true), ("-M", true)] {
        let setup = Setup::new();
        let server = setup.start(&format!("--device store:64M {flags}"));
        let mut client = server.client();
        client.set("k", start);
        client.make_durable();
        let before_bytes = client.stat("extstore_bytes_written");
        (0..CHANGES).for_each(|number| change(&mut client, number));
        let written_bytes = client.stat("extstore_bytes_written") - before_bytes;
        assert!(written_bytes < CHANGES * bytes_each, "{written_bytes} bytes with {flags:?}");
        check(&mut client);
        if crashes && flags.is_empty() {
            client.make_durable();
        }
        if crashes {
            server.kill()
        } else {
            server.stop()
        }

        // The second start has only what the first has written to the journal again.
        for _ in 0..2 {
            check(&mut setup.start("--device store").client());
        }
    }
}

#[test]
fn a_touch_does_not_write_the_value() {
    let value = noise(1, 50_000);
    let touch = |client: &mut Client, number| {
        assert_eq!(client.ask(&format!("touch k {}", (number + 1) * 10_000)), "TOUCHED");
    };
    survives(&value, 12 << 10, touch, |client| {
        let left: u64 = client.ask("mg k t").strip_prefix("HD t").unwrap().parse().unwrap();
        assert_eq!(left.div_ceil(10_000), CHANGES, "{left} seconds are left");
        assert!(client.get("k").unwrap() == value);
    });
}

#[test]
fn an_append_writes_only_the_last_chunk() {
    let start = noise(1, 300_000);
    let append = |client: &mut Client, number| {
        assert_eq!(client.store("append k 0 0", &[number as u8]), "STORED");
    };
    let whole: Vec<_> = start.iter().copied().chain(0..CHANGES as u8).collect();
    survives(&start, 64 << 10, append, |client| assert!(client.get("k").unwrap() == whole));
}
