//! Stores that were written once, and that every later release must open.
//!
//! Each folder of `tests/fixtures` is one format. It holds compressed drives, and for each store a
//! file of what every key that it was ever given must now answer.

mod history;
mod making;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use flate2::read::GzDecoder;
use serde_json::{Map, Value};

use crate::support::{Client, Login, Server, Setup};
use history::History;

/// The format that this release writes.
const CURRENT: u64 = 2;
/// The name of the tenant of a [`Fixture`] that has one.
const TENANT: &str = "shop";
/// The stores that have a kept, a flushed and a deleted tenant, and the flags that open them.
const TENANTS: (&str, &str) = ("tenants", "");
const ENCRYPTED: (&str, &str) = ("encrypted", "--key-file key");
const KEY_DIGIT: char = '7';
/// The encrypted store also has a value of this length, in compressed chunks.
const LARGE_BYTES: usize = 100_000;

struct Fixture {
    name: &'static str,
    drives: &'static [&'static str],
    /// What it was written with.
    flags: &'static str,
    history: fn(&mut History),
    crashed: bool,
    has_tenant: bool,
}

const STOPPED: Fixture = Fixture {
    name: "stopped",
    drives: &["stopped-a", "stopped-b"],
    flags: "",
    history: History::every_kind_of_record,
    crashed: false,
    has_tenant: false,
};
const FULL: Fixture = Fixture {
    name: "full",
    drives: &["full"],
    flags: "-M --durability always",
    history: History::laps_of_a_full_store,
    crashed: true,
    has_tenant: false,
};
const FIXTURES: [Fixture; 5] = [
    STOPPED,
    FULL,
    Fixture {
        name: "crashed",
        drives: &["crashed"],
        history: History::every_kind_of_record_and_a_changing_key,
        crashed: true,
        ..STOPPED
    },
    Fixture { name: "lz4", drives: &["lz4"], flags: "--compress", ..STOPPED },
    Fixture {
        name: "quota",
        drives: &["quota"],
        flags: "",
        history: History::evictions_and_a_delayed_flush,
        crashed: true,
        has_tenant: true,
    },
];

impl Fixture {
    fn devices(&self) -> String {
        self.drives.iter().map(|drive| format!("--device {drive}:16M ")).collect()
    }

    fn file(&self, format: u64, extension: &str) -> PathBuf {
        folder(format).join(self.name).with_extension(extension)
    }

    fn expected(&self, format: u64) -> Map<String, Value> {
        serde_json::from_slice(&fs::read(self.file(format, "json")).unwrap()).unwrap()
    }

    fn serve(&self, format: u64, setup: &Setup) -> (Server, Client) {
        self.serve_with(format, setup, "")
    }

    fn serve_with(&self, format: u64, setup: &Setup, flags: &str) -> (Server, Client) {
        let arguments = self.devices() + flags;
        if !self.has_tenant {
            let server = setup.start(&format!("{arguments} -M"));
            let client = server.client();
            return (server, client);
        }
        let password = fs::read_to_string(self.file(format, "password")).unwrap();
        let (server, _) = setup.start_with_tenants(&arguments);
        let client = Login(TENANT.to_owned(), password.trim().to_owned()).connect(&server);
        (server, client)
    }

    /// What a tool says of it, which must leave it as it is.
    fn report(&self, setup: &Setup, tool: &str) -> Value {
        let contents = || self.drives.iter().map(|drive| fs::read(setup.path(drive)).unwrap());
        let before: Vec<_> = contents().collect();
        let report = setup.run(&format!("{tool} --json {}", self.devices()));
        assert!(contents().eq(before), "{tool} has changed {}", self.name);
        serde_json::from_str(&report).unwrap()
    }
}

fn folder(format: u64) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}"))
}

#[test]
fn every_fixture_passes_a_check_and_holds_what_it_should() {
    for format in 1..=CURRENT {
        FIXTURES.iter().for_each(|fixture| verify(format, fixture));
        verify_tenants(format, TENANTS);
    }
    verify_tenants(2, ENCRYPTED);
}

#[test]
fn stores_of_format_1_are_encrypted_with_nothing_lost() {
    for fixture in FIXTURES.iter().filter(|fixture| fixture.name != FULL.name) {
        let setup = unpack(1, fixture.drives);
        setup.run(&format!("encrypt {} --key-file key", fixture.devices()));
        let (_server, mut client) = fixture.serve_with(1, &setup, "--key-file key");
        check_items(&mut client, &fixture.expected(1), fixture.name);
    }
}

#[test]
fn a_full_store_of_each_format_takes_a_new_value_for_every_key() {
    for format in 1..=CURRENT {
        let setup = unpack(format, FULL.drives);
        let (server, client) = FULL.serve(format, &setup);
        let mut history = History::new(client, FULL.expected(format));
        if format == 1 {
            // The journal has taken 3 of the drive's 64 segments, which it could not spare.
            history.delete_every(10);
        }
        history.overwrite_everything();
        server.kill();
        FULL.report(&setup, "check");
        let (_server, mut client) = FULL.serve(format, &setup);
        check_items(&mut client, &history.expected, &format!("format {format}"));
    }
}

fn verify(format: u64, fixture: &Fixture) {
    let (setup, expected) = (unpack(format, fixture.drives), fixture.expected(format));
    assert_eq!(fixture.report(&setup, "check")["crashed"], fixture.crashed);
    let inspection = fixture.report(&setup, "inspect");
    assert_eq!(inspection["format"], format);

    // The first start changes the format, so the later ones read what it has made of the store.
    for (start, end) in (1..).zip([Server::kill, Server::stop, Server::stop]) {
        let (server, mut client) = fixture.serve(format, &setup);
        let context = format!("{} of format {format}, at start {start}", fixture.name);
        assert_eq!(inspection["items"], check_items(&mut client, &expected, &context), "{context}");
        end(server);
    }
    assert_eq!(fixture.report(&setup, "inspect")["format"], CURRENT);
}

/// Returns how many items there are.
fn check_items(client: &mut Client, expected: &Map<String, Value>, context: &str) -> u64 {
    let (now, mut items) = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs(), 0);
    for (key, item) in expected {
        let lives = !item.is_null() && item["expires"].as_u64().is_none_or(|at| now < at);
        let wanted = lives.then(|| {
            let (text, times) = (item["text"].as_str().unwrap(), item["times"].as_u64().unwrap());
            (item["flags"].to_string(), item["cas"].to_string(), text.repeat(times as usize).into())
        });
        client.send(format!("gets {key}\r\n"));
        let found = client.value().inspect(|_| assert_eq!(client.line(), "END"));
        let found = found.map(|(words, value)| (words[2].clone(), words[4].clone(), value));
        assert!(found == wanted, "{key} in {context}");
        items += u64::from(lives);
    }
    assert_eq!(client.stat("curr_items"), items, "{context}");
    items
}

fn verify_tenants(format: u64, (drive, flags): (&str, &str)) {
    let (setup, arguments) = (unpack(format, &[drive]), format!("--device {drive} {flags}"));
    setup.run(&format!("check {arguments}"));
    let file = File::open(folder(format).join(format!("{drive}.json"))).unwrap();
    let passwords: [String; 3] = serde_json::from_reader(file).unwrap();
    let login = |name: &str, number: usize| Login(name.to_owned(), passwords[number].clone());
    let (server, admin) = setup.start_with_tenants(&arguments);
    let held = |login: Login| login.connect(&server).converse("get before after|");
    assert_eq!(held(login("kept", 0)), "VALUE before 0 4|kept|VALUE after 0 4|kept|END|");
    assert_eq!(held(login("flushed", 1)), "VALUE after 0 7|flushed|END|");
    assert_ne!(login("deleted", 2).attempt(&server).1, "STORED");
    assert_eq!(held(admin.create("deleted", "1M")), "END|");
    if (drive, flags) == ENCRYPTED {
        assert!(login("kept", 0).connect(&server).get("large") == Some(vec![7; LARGE_BYTES]));
    }
    let kept = admin.call("GET /v1/tenants/kept", Value::Null);
    assert_eq!([&kept["quota"], &kept["max_connections"]], [1 << 20, 7]);
}

fn unpack(format: u64, drives: &[&str]) -> Setup {
    let setup = Setup::new();
    setup.write_key("key", KEY_DIGIT);
    for drive in drives {
        let packed = File::open(folder(format).join(format!("{drive}.gz"))).unwrap();
        let mut file = File::create(setup.path(drive)).unwrap();
        std::io::copy(&mut GzDecoder::new(packed), &mut file).unwrap();
    }
    setup
}
