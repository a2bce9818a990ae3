//! `windrow dump` and `windrow load`.

use std::os::unix::fs::PermissionsExt;

use super::items::{self, COUNT};
use super::{check, fails, scripted, succeeds, windrow};
use crate::support::{Memcached, Server, Setup, installed, memcached_tool};

/// The format's first version: `plain`, `a b`, `expired` and `empty`.
const FIXTURE: &[u8] = include_bytes!("../../fixtures/dump-1");

#[track_caller]
fn load(server: &Server, dump: &[u8], status: i32, text: &str) {
    check(&mut windrow(&format!("load --to {}", server.address())), dump, status, text);
}

/// Where the fixture's items end.
fn item_ends() -> Vec<usize> {
    let notes = memchr::memmem::find_iter(FIXTURE, b"mg ~dump q O").skip(1).take(4);
    notes.map(|start| start + b"mg ~dump q O0123456789abcdef\r\n".len()).collect()
}

#[test]
fn a_dump_restores_every_kind_of_item_to_windrow_and_to_plain_memcached() {
    let (setup, source, target) = (Setup::new(), Server::fresh(""), Server::fresh(""));
    let (stored_at, path) = (items::store(&mut source.client()), setup.path("backup"));
    let all = format!(" {COUNT} copied");
    std::fs::write(&path, "an older dump").unwrap();
    check(&mut setup.command(&format!("dump {} -o backup", source.address())), b"", 0, &all);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    check(&mut setup.command(&format!("load backup --to {}", target.address())), b"", 0, &all);
    items::verify(&mut target.client(), stored_at);

    let Some(memcached) = Memcached::with("") else { return };
    let mut client = memcached.client();
    client.send(std::fs::read(&path).unwrap());
    assert_eq!(client.rest(), b"");
    items::verify(&mut memcached.client(), stored_at);
    let dump = succeeds(&format!("dump {}", memcached.address()), &all);
    load(&target, &dump, 0, &format!(" 0 copied, {COUNT} already there"));
}

#[test]
fn the_first_format_is_read_and_written() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.set("empty", b"newer");
    load(&server, FIXTURE, 0, " 2 copied, 1 already there, 1 expired or gone");
    let found = client.converse("mg plain f t v|mg expired|mg empty v|mg YSBi b f t|");
    assert_eq!(found, "VA 5 f7 t-1|hello|EN|VA 5|newer|HD f4294967295 t-1|");
    assert_eq!(client.ask("mg YSBi b v"), "VA 6");
    assert_eq!(client.bytes(8), b"\0\xff\r\n\n.\r\n");

    assert_eq!(client.converse("md YSBi b|md empty|"), "HD|HD|");
    let dump = succeeds(&format!("dump {}", server.address()), " 1 copied");
    assert_eq!(dump, [&FIXTURE[..item_ends()[0]], b"mg ~dump q Oend-1\r\nquit\r\n"].concat());
    assert_eq!(client.ask("flush_all"), "OK");
    load(&server, &succeeds(&format!("dump {}", server.address()), " 0 copied"), 0, " 0 copied");
}

#[test]
fn a_cut_or_a_flipped_bit_anywhere_is_found_and_nothing_from_there_on_is_stored() {
    let (server, ends) = (Server::fresh("--durability shutdown"), item_ends());
    let mut client = server.client();
    // Each try is a process, so most bytes within lines are passed over.
    let is_edge = |at: usize| at == 0 || FIXTURE[at - 1..=at].contains(&b'\n');
    for at in (0..FIXTURE.len()).filter(|&at| at % 5 == 0 || is_edge(at)) {
        let mut flipped = FIXTURE.to_vec();
        flipped[at] ^= 1 << (at % 8);
        let whole = ends.iter().filter(|&&end| end <= at).count();
        let place = match whole {
            0 => "byte ".to_owned(),
            _ => format!("item {} at byte {}: ", whole + 1, ends[whole - 1]),
        };
        let cut = if at == 0 { "empty".to_owned() } else { format!("cut off at byte {at},") };
        for (dump, text) in [(&FIXTURE[..at], cut), (&flipped, place)] {
            load(&server, dump, 1, &text);
            assert_eq!(client.stat("curr_items"), [0, 1, 2, 2, 3][whole], "at {at}");
            assert_eq!(client.ask("flush_all"), "OK");
        }
    }
}

#[test]
fn a_file_that_is_no_sound_dump_is_refused_with_the_cause() {
    let (server, ends) = (Server::fresh(""), item_ends());
    let mut client = server.client();
    client.set("mine", b"x");
    let header = &FIXTURE[..28];
    for (dump, cause) in [
        (&[b"\xef\xbb\xbf", FIXTURE].concat()[..], "byte-order mark"),
        (b"\x1f\x8b\x08", "gzip -dc"),
        (b"mg ~dump q Owindrow-dump-1\n", "LF, not CR LF"),
        (b"mg ~dump q Owindrow-dump-1\r\r\n", "do not end in one CR LF"),
        (b"mg ~dump q Owindrow-dump-2\r\n", "version 2,"),
        (b"mg ~dump q Owindrow-dump-1 \r\n", "has no version"),
        (b"add k 0 0 1\rx\r", "do not end in one CR LF"),
        (b"flush_all\r\n", "starts with \"flush_all"),
        (&[header, b"flush_all\r\n"].concat(), "item 1 at byte 28: \"flush_all\" is not"),
        (&[header, &FIXTURE[ends[0]..]].concat(), "an item before it is missing"),
        (&[header, &FIXTURE[ends[3]..]].concat(), "not the trailer of 0 items"),
        (&[header, b"mg ~dump q Oend-0\r\nquit\r\n", FIXTURE].concat(), "one dump at a time"),
        (&FIXTURE[28..], "is not `add KEY"),
        (b"add k 0 0 1\r\nx\r\nflush_all\r\n", "followed by \"flush_all"),
        (b"add k 0 0 3\r\na\r\n\r\n\r\n", "followed by \"\\r\\n\""),
        (b"add k 0 0 1\r\nxy\r\n", "does not end after its 1 bytes"),
        (b"add k 0 0 5\r\nxy", "cut off at byte 15"),
        (b"add k 0 60 1\r\nx\r\n", "neither 0 nor a Unix time"),
        (b"add k -1 0 1\r\nx\r\n", "the flags"),
        (b"add k 0 0 99999999999\r\n", "512 MiB"),
        (b"add mine other 0 0 1\r\nx\r\n", "a key with a space"),
        (b"add mine\0other 0 0 1\r\nx\r\n", "or a NUL"),
        (format!("add {} 0 0 1\r\nx\r\n", "k".repeat(251)).as_bytes(), "250 bytes"),
        (format!("add {}", "k".repeat(600)).as_bytes(), "too long"),
    ] {
        load(&server, dump, 1, cause);
        assert_eq!((client.stat("curr_items"), client.get("mine")), (1, Some(b"x".to_vec())));
    }
    fails(&format!("load /absent --to {}", server.address()), "cannot read /absent");
}

#[test]
fn a_dump_of_memcached_tool_is_loaded() {
    let (Some(memcached), Some(mut perl)) = (Memcached::with(""), installed("perl")) else {
        return;
    };
    let Some(script) = memcached_tool() else { return };
    let (mut client, target) = (memcached.client(), Server::fresh(""));
    let requests = "ms a%20/\x10é 4 F9|x|y|ms brief 0 T100||";
    assert_eq!(client.converse(requests), "HD|HD|");
    let tool = perl.arg(script);
    let dump = check(tool.args([&memcached.address().to_string(), "dump"]), b"", 0, "Dumping");
    let dump = [b"Dumping memcache contents\n", &dump[..], b"add old 0 1700000000 0\r\n\r\n"];
    load(&target, &dump.concat(), 0, " 2 copied, 0 already there, 1 expired");
    let mut client = target.client();
    assert_eq!(client.converse("mg a%20/\x10é f t v|mg old|"), "VA 4 f9 t-1|x|y|EN|");
    let left: u32 = client.ask("mg brief t").strip_prefix("HD t").unwrap().parse().unwrap();
    assert!((80..=101).contains(&left), "{left}");
}

#[test]
fn a_dump_that_fails_leaves_the_old_file_and_no_other() {
    let setup = Setup::new();
    let source = scripted::source("a", |_, _| "VA 9 s9 f0 c5 t-1 @|x!".to_owned());
    std::fs::write(setup.path("backup"), "old").unwrap();
    for (path, cause) in
        [("backup", "127.0.0.1"), (".", "not a regular file"), ("no/folder", "cannot create no/")]
    {
        check(&mut setup.command(&format!("dump {source} -o {path}")), b"", 1, cause);
    }
    assert_eq!(std::fs::read(setup.path("backup")).unwrap(), b"old");
    assert_eq!(std::fs::read_dir(setup.path("")).unwrap().count(), 1);
    let partial = check(&mut windrow(&format!("dump {source}")), b"", 1, "127.0.0.1");
    load(&Server::fresh(""), &partial, 1, "cut off at byte 28");
}
