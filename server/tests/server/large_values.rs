//! Values that are stored in chunks.

use rustix::process::Signal;

use crate::support::{PATHS, Server, Setup, noise};

const CHUNK: usize = 65_408;

#[test]
fn values_of_every_length_come_back_across_a_restart() {
    let sizes = [65_536, 65_537, 2 * CHUNK - 1, 2 * CHUNK, 2 * CHUNK + 1, 1 << 20, 30 << 20];
    for paths in PATHS {
        let (setup, flags) =
            (Setup::new(), format!("--device store:128M -m 64 -t 1 -I 32m {paths}"));
        let server = setup.start(&flags);
        let mut client = server.client();
        for size in sizes {
            client.set(&format!("k{size}"), &noise(size as u64, size));
            assert!(client.get(&format!("k{size}")) == Some(noise(size as u64, size)));
        }
        server.check_peak_memory(64);
        client.make_durable();
        server.kill();

        let server = setup.start(&flags);
        let mut client = server.client();
        client.send(format!("get {}\r\n", sizes.map(|size| format!("k{size}")).join(" ")));
        for size in sizes {
            assert!(client.value().unwrap().1 == noise(size as u64, size));
        }
        assert_eq!(client.value(), None);
        assert_eq!(client.stat("curr_items"), sizes.len() as u64);
    }
}

#[test]
fn append_and_prepend_join_values_of_any_size() {
    let server = Server::fresh("-I 2m");
    let mut client = server.client();
    let sizes = [0, 10, 40_000, 65_536, 2 * CHUNK, 300_000];
    for (old, new) in sizes.iter().flat_map(|&old| sizes.map(|new| (noise(1, old), noise(2, new))))
    {
        assert_eq!(client.store("set k 7 0", &old), "STORED");
        assert_eq!(client.store("append k 0 0", &new), "STORED");
        assert_eq!(client.store("prepend k 0 0", &new), "STORED");
        client.send("gat 100 k\r\n");
        let (words, value) = client.value().unwrap();
        assert!(words[2] == "7" && value == [&new[..], &old, &new].concat());
        assert_eq!(client.value(), None);
    }
}

#[test]
fn a_large_value_that_is_refused_or_cut_short_changes_nothing() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.set("k", b"old");
    assert_eq!(client.store("add k 0 0", &noise(1, 200_000)), "NOT_STORED");
    client.send([&b"set k 0 0 200000\r\n"[..], &noise(1, 200_002)].concat());
    assert_eq!(client.line(), "CLIENT_ERROR bad data chunk");

    let mut quitter = server.client();
    quitter.send([&b"set k 0 0 200000\r\n"[..], &noise(1, 150_000)].concat());
    quitter.stream().shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(quitter.rest(), b"");
    assert_eq!(client.get("k").unwrap(), b"old");
}

#[test]
fn live_large_values_outlast_many_laps_of_the_log() {
    let server = Server::fresh("");
    let mut client = server.client();
    // Every segment gets some of each kind, so reclaim can free none without copying.
    let kept = |number| noise(number, if number % 40 == 0 { 1_000_000 } else { 70_000 });
    for number in 0..400 {
        client.set(&format!("kept{number}"), &kept(number));
        (0..4)
            .for_each(|key| client.set(&format!("churned{}", number % 8 * 4 + key), &[1; 90_000]));
    }
    assert!((0..400).all(|number| client.get(&format!("kept{number}")) == Some(kept(number))));
    assert_eq!(client.stat("evictions"), 0);
    assert!(client.stat("extstore_compact_rescues") > 400);
}

#[test]
fn a_value_that_is_overwritten_or_deleted_while_it_is_sent_is_sent_whole() {
    // Far more than the sockets' buffers hold.
    let value = noise(1, 15_000_000);
    for (change, reply) in [("set k 0 0 1|x|", "STORED|"), ("delete k|", "DELETED|")] {
        let server = Server::fresh("-I 15m");
        let (mut reader, mut writer) = (server.client(), server.client());
        writer.set("k", &value);
        assert_eq!(reader.ask("get k"), "VALUE k 0 15000000");
        assert_eq!(writer.converse(change), reply);
        // Twice the device, so that whatever counts as dead is overwritten.
        (0..140).for_each(|_| writer.set("churned", &value[..1_000_000]));
        assert_eq!(writer.stat("get_hits"), 0, "the value has been sent already");
        assert!(reader.bytes(value.len()) == value);
        assert_eq!(reader.converse(""), "|END|");
        assert_eq!(reader.get("k"), (reply == "STORED|").then(|| b"x".to_vec()));
    }
}

#[test]
fn many_clients_that_append_to_one_value_lose_no_byte() {
    const CLIENTS: u8 = 16;
    const APPENDS: u8 = 30;
    const PIECE_BYTES: usize = 1000;
    let piece = |client: u8, number: u8| [client, number].repeat(PIECE_BYTES / 2);
    let (setup, start) = (Setup::new(), noise(1, 300_000));
    let server = setup.start("--device store:32M -t 2");
    server.client().set("k", &start);
    std::thread::scope(|scope| {
        for (own, mut client) in (0..CLIENTS).map(|own| (own, server.client())) {
            scope.spawn(move || {
                for number in 0..APPENDS {
                    assert_eq!(client.store("append k 0 0", &piece(own, number)), "STORED");
                }
            });
        }
    });
    let value = server.client().get("k").unwrap();
    let mut counts = [0; CLIENTS as usize];
    for found in value.strip_prefix(&start[..]).unwrap().chunks(PIECE_BYTES) {
        let count = &mut counts[usize::from(found[0])];
        assert!(found == piece(found[0], *count));
        *count += 1;
    }
    assert_eq!(counts, [APPENDS; CLIENTS as usize]);
    // No append has been written in vain.
    let appends = u64::from(CLIENTS) * u64::from(APPENDS);
    assert!(server.client().stat("extstore_bytes_written") < appends * 80_000);
    server.stop();
    assert!(setup.start("--device store").client().get("k") == Some(value));
}

#[test]
fn an_evicted_large_value_is_a_clean_miss() {
    let server = Server::fresh("");
    let mut client = server.client();
    (0..150).for_each(|number| client.set(&format!("k{number}"), &noise(number, 1_000_000)));
    let found = (0..150).filter_map(|number| Some((number, client.get(&format!("k{number}"))?)));
    let hits =
        found.inspect(|(number, value)| assert!(*value == noise(*number, 1_000_000))).count();
    assert!((32..64).contains(&hits), "{hits} values of 1 MB on 64 MiB");
}

#[test]
fn many_joins_at_once_do_not_starve_each_other_of_read_buffers() {
    let server = Server::fresh("-t 1");
    let mut clients: Vec<_> = (0..150).map(|_| server.client()).collect();
    (0..150).for_each(|number| clients[0].set(&format!("k{number}"), &noise(number, 65_000)));
    clients[0].settle();
    // The bodies come whole, and all the line ends together after them.
    let body = noise(0, 70_000);
    for (number, client) in clients.iter_mut().enumerate() {
        client.send([format!("append k{number} 0 0 70000\r\n").as_bytes(), &body].concat());
    }
    clients.iter_mut().for_each(|client| client.send("\r\n"));
    assert!(clients.iter_mut().all(|client| client.line() == "STORED"));
    assert!(clients[0].get("k7") == Some([noise(7, 65_000), body].concat()));
}

#[test]
fn a_join_starts_over_for_a_value_with_the_same_cas_and_checksum() {
    // Any bytes that are followed by their own CRC32C have the same one.
    let signed = |len| {
        let bytes = noise(len as u64, len);
        let step = |crc: u32, _| crc >> 1 ^ (0x82f6_3b78 * (crc & 1));
        let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step));
        [bytes, crc.to_le_bytes().into()].concat()
    };
    let server = Server::fresh("-t 1");
    let (mut joining, mut replacing) = (server.client(), server.client());
    let (addition, values) = (noise(0, 900_000), [signed(1000), signed(10)]);
    let [long, short] = values
        .each_ref()
        .map(|value| [format!("ms k {} E5\r\n", value.len()).as_bytes(), value, b"\r\n"].concat());
    for _ in 0..20 {
        replacing.send(&long);
        assert_eq!(replacing.line(), "HD");
        joining.send([&b"prepend k 0 0 900000\r\n"[..], &addition].concat());
        replacing.settle();
        // The line end starts the join, and the other connection's turn comes within it.
        server.signal(Signal::STOP);
        joining.send("\r\n");
        replacing.send(&short);
        server.signal(Signal::CONT);
        assert_eq!((joining.line(), replacing.line()), ("STORED".into(), "HD".into()));
        let found = joining.get("k").unwrap();
        assert!(found == values[1] || found == [&addition[..], &values[1]].concat());
    }
}
