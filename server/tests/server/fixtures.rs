//! Stores that were written once, and that every later release must open.
//!
//! Each folder of `tests/fixtures` is one format. It holds compressed drives, and for each store a
//! file of what every key that it was ever given must now answer.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

use crate::support::{Client, Login, Server, Setup};

/// The folder of the format that this release writes.
const CURRENT: &str = "format-1";
/// The last Unix time that the protocol can name.
const FAR_FUTURE: i64 = i32::MAX as i64;

struct Fixture {
    name: &'static str,
    drives: &'static [&'static str],
    flags: &'static str,
    end: fn(Server),
}

const FIXTURES: [Fixture; 3] = [
    Fixture { name: "crashed", drives: &["crashed"], flags: "", end: Server::kill },
    Fixture { name: "stopped", drives: &["stopped-a", "stopped-b"], flags: "", end: Server::stop },
    Fixture { name: "lz4", drives: &["lz4"], flags: "--compress", end: Server::stop },
];

impl Fixture {
    fn devices(&self) -> String {
        self.drives.iter().map(|drive| format!("--device {drive}:16M ")).collect()
    }
}

fn folders() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

#[test]
fn every_fixture_passes_a_check_and_holds_what_it_should() {
    assert!(folders().join(CURRENT).is_dir());
    let entries = folders().read_dir().unwrap().map(|entry| entry.unwrap().path());
    for folder in entries.filter(|path| path.is_dir()) {
        FIXTURES.iter().for_each(|fixture| verify(&folder, fixture));
        verify_tenants(&folder);
    }
}

fn verify(folder: &Path, fixture: &Fixture) {
    let setup = Setup::new();
    fixture.drives.iter().for_each(|drive| unpack(folder, drive, &setup));
    let verdict = setup.run(&format!("check --json {}", fixture.devices()));
    let verdict: Value = serde_json::from_str(&verdict).unwrap();
    assert_eq!(verdict["crashed"], fixture.name == "crashed");

    let expected = std::fs::read(folder.join(format!("{}.json", fixture.name))).unwrap();
    let expected: Map<String, Value> = serde_json::from_slice(&expected).unwrap();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let server = setup.start(&format!("{} -M", fixture.devices()));
    let (mut client, mut items) = (server.client(), 0);
    for (key, item) in &expected {
        let lives = !item.is_null() && item["expires"].as_u64().is_none_or(|at| now < at);
        let wanted = lives.then(|| {
            let (text, times) = (item["text"].as_str().unwrap(), item["times"].as_u64().unwrap());
            (item["flags"].to_string(), item["cas"].to_string(), text.repeat(times as usize).into())
        });
        client.send(format!("gets {key}\r\n"));
        let found = client.value().inspect(|_| assert_eq!(client.line(), "END"));
        let found = found.map(|(words, value)| (words[2].clone(), words[4].clone(), value));
        assert!(found == wanted, "{key} of {} in {}", fixture.name, folder.display());
        items += u64::from(lives);
    }
    assert_eq!(client.stat("curr_items"), items);
}

fn verify_tenants(folder: &Path) {
    let setup = Setup::new();
    unpack(folder, "tenants", &setup);
    setup.run("check --device tenants");
    let passwords: [String; 3] =
        serde_json::from_reader(File::open(folder.join("tenants.json")).unwrap()).unwrap();
    let login = |name: &str, number: usize| Login(name.to_owned(), passwords[number].clone());
    let (server, admin) = setup.start_with_tenants("--device tenants");
    let held = |login: Login| login.connect(&server).converse("get before after|");
    assert_eq!(held(login("kept", 0)), "VALUE before 0 4|kept|VALUE after 0 4|kept|END|");
    assert_eq!(held(login("flushed", 1)), "VALUE after 0 7|flushed|END|");
    assert_ne!(login("deleted", 2).attempt(&server).1, "STORED");
    assert_eq!(held(admin.create("deleted", "1M")), "END|");
    let kept = admin.call("GET /v1/tenants/kept", Value::Null);
    assert_eq!([&kept["quota"], &kept["max_connections"]], [1 << 20, 7]);
}

fn unpack(folder: &Path, drive: &str, setup: &Setup) {
    let mut packed = GzDecoder::new(File::open(folder.join(format!("{drive}.gz"))).unwrap());
    std::io::copy(&mut packed, &mut File::create(setup.path(drive)).unwrap()).unwrap();
}

fn pack(setup: &Setup, drive: &str, folder: &Path) {
    let file = File::create(folder.join(format!("{drive}.gz"))).unwrap();
    let mut packed = GzEncoder::new(file, Compression::best());
    std::io::copy(&mut File::open(setup.path(drive)).unwrap(), &mut packed).unwrap();
    packed.finish().unwrap();
}

/// What a store is given, and what must come of it.
struct History {
    client: Client,
    expected: Map<String, Value>,
}

impl History {
    fn set(&mut self, key: &str, flags: u32, exptime: i64, text: &str, times: usize) {
        let start = format!("set {key} {flags} {exptime}");
        assert_eq!(self.client.store(&start, text.repeat(times).as_bytes()), "STORED");
        let (_, cas) = self.client.gets(key).unwrap();
        let expires = (exptime == FAR_FUTURE).then_some(exptime);
        let item =
            json!({ "flags": flags, "cas": cas, "expires": expires, "text": text, "times": times });
        self.expected.insert(key.to_owned(), item);
    }

    fn forget(&mut self, key: &str) {
        self.expected.insert(key.to_owned(), Value::Null);
    }

    /// Each `round` ends in another segment, so a crashed store has these cases both in a sealed
    /// segment and in an open one.
    fn changes(&mut self, round: &str) {
        let key = |name: &str| format!("{name}-{round}");
        self.set(&key("flags"), 0xdead_beef, 0, "flagged", 1);
        self.set(&key("empty"), 0, 0, "", 0);
        self.set(&key("lasting"), 1, FAR_FUTURE, "until 2038", 20);
        self.set(&key("overwritten"), 2, 0, "the newer value", 1);
        self.set(&key("expired"), 0, 2, "brief", 1);
        self.forget(&key("expired"));
        assert_eq!(self.client.ask(&format!("delete {}", key("deleted"))), "DELETED");
        self.forget(&key("deleted"));
    }

    fn write(&mut self) {
        self.set("cleared", 0, 0, "before flush_all", 1);
        assert_eq!(self.client.ask("flush_all"), "OK");
        self.forget("cleared");
        for name in ["overwritten", "expired", "deleted"] {
            for round in ["early", "late"] {
                self.set(&format!("{name}-{round}"), 0, 0, "the older value", 1);
            }
        }
        self.changes("early");
        // Enough for a full summary block, on one of two drives too.
        (0..340).for_each(|number| self.set(&format!("n{number}"), number, 0, "x", 1));
        // Its period does not divide a chunk, so chunks out of order would show.
        self.set("large", 3, 0, "0123456789abc", 30_000);
        self.changes("late");
        // The brief items expire, and a superblock says so, whatever the clock of a later reader says.
        std::thread::sleep(Duration::from_millis(3200));
    }
}

/// Run this only for a format that no release has had.
#[test]
#[ignore = "it rewrites the fixtures of the current format"]
fn make_the_fixtures() {
    let folder = folders().join(CURRENT);
    std::fs::create_dir_all(&folder).unwrap();
    for fixture in &FIXTURES {
        let setup = Setup::new();
        let server = setup.start(&(fixture.devices() + fixture.flags));
        let mut history = History { client: server.client(), expected: Map::new() };
        history.write();
        (fixture.end)(server);
        fixture.drives.iter().for_each(|drive| pack(&setup, drive, &folder));
        let lines = history.expected.iter().map(|(key, item)| format!("{}: {item}", json!(key)));
        let text = format!("{{\n{}\n}}\n", lines.collect::<Vec<_>>().join(",\n"));
        std::fs::write(folder.join(format!("{}.json", fixture.name)), text).unwrap();
        verify(&folder, fixture);
    }
    make_tenants(&folder);
}

fn make_tenants(folder: &Path) {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device tenants:16M");
    let logins = ["kept", "flushed", "deleted"].map(|name| admin.create(name, "1M"));
    logins.iter().for_each(|login| login.connect(&server).set("before", login.0.as_bytes()));
    assert_eq!(logins[1].connect(&server).ask("flush_all"), "OK");
    logins.iter().for_each(|login| login.connect(&server).set("after", login.0.as_bytes()));
    admin.call("DELETE /v1/tenants/deleted", Value::Null);
    admin.call("PATCH /v1/tenants/kept", json!({ "max_connections": 7 }));
    server.stop();
    pack(&setup, "tenants", folder);
    let passwords = json!(logins.map(|login| login.1));
    std::fs::write(folder.join("tenants.json"), format!("{passwords:#}\n")).unwrap();
    verify_tenants(folder);
}
