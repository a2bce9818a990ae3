//! `windrow check` and `windrow inspect`.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::Duration;

use serde_json::{Value, json};
use windrow_bench::{Dataset, Generator, Until, Workload};

use crate::support::{SUPERBLOCKS, Server, Setup, noise};

/// Of a store of 16 MiB, which has one partition.
const SEGMENT: usize = 256 << 10;
const BLOCK: usize = 4096;
const FILLER_BYTES: usize = 33_000;
const BLOCK_HEADER: usize = 56;
const RECORD_HEADER: usize = 30;
const SECOND_SUPERBLOCK: usize = SUPERBLOCKS[1] as usize;
/// The journal's halves share the rest of the second superblock's segment.
const JOURNAL: [usize; 2] = [SECOND_SUPERBLOCK + BLOCK, SECOND_SUPERBLOCK + SEGMENT / 2];

/// The exit status and the report of a tool.
fn report(setup: &Setup, arguments: &str) -> (i32, Value) {
    let output = setup.command(&format!("{arguments} --json")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).expect(&said))
}

/// Each finding's drive, offset, damage and cost.
fn findings(setup: &Setup, devices: &str) -> Value {
    let (status, verdict) = report(setup, &format!("check {devices}"));
    let all = verdict["findings"].as_array().unwrap();
    assert_eq!(
        (status, &verdict["sound"]),
        (if all.is_empty() { 0 } else { 3 }, &json!(all.is_empty()))
    );
    all.iter().map(|one| json!([one["drive"], one["offset"], one["damage"], one["cost"]])).collect()
}

/// A store of three segments, to damage.
struct Sample {
    setup: Setup,
    bytes: Vec<u8>,
}

impl Sample {
    const ITEMS: u64 = 405;

    fn new(end: fn(Server)) -> Self {
        let setup = Setup::new();
        let server = setup.start("--device store:16M");
        let mut client = server.client();
        client.set("dead", b"<replaced>");
        client.set("live", b"<served>");
        client.set("dead", b"newer");
        (0..400).for_each(|number| client.set(&format!("n{number}"), b"x"));
        for seed in [1, 2] {
            client.set("large", &noise(seed, 300_000));
        }
        client.set("last", b"<in the last segment>");
        // This closes the batch, which only the journal would have otherwise.
        client.set("filler", &[1; FILLER_BYTES]);
        client.make_durable();
        end(server);
        Self { bytes: std::fs::read(setup.path("store")).unwrap(), setup }
    }

    fn find(&self, bytes: &[u8]) -> usize {
        self.bytes.windows(bytes.len()).position(|window| window == bytes).unwrap()
    }

    /// Where the record starts.
    fn record(&self, key: &str, value: &str) -> usize {
        self.find(format!("{key}{value}").as_bytes()) - RECORD_HEADER
    }

    /// Makes the store the sample, changed by `change`.
    fn damage(&self, change: impl FnOnce(&mut [u8])) {
        let mut bytes = self.bytes[..SECOND_SUPERBLOCK + SEGMENT].to_vec();
        change(&mut bytes);
        let file = File::options().write(true).open(self.setup.path("store")).unwrap();
        file.write_all_at(&bytes, 0).unwrap();
    }

    fn flip(&self, offsets: &[usize]) {
        self.damage(|bytes| offsets.iter().for_each(|&offset| bytes[offset] ^= 4));
    }

    #[track_caller]
    fn expect(&self, expected: &[(usize, &str, &str)]) {
        let row =
            |&(offset, damage, cost): &(usize, &str, &str)| json!(["store", offset, damage, cost]);
        assert_eq!(
            findings(&self.setup, "--device store"),
            expected.iter().map(row).collect::<Value>()
        );
    }

    /// How many items a server finds.
    fn items_served(&self) -> u64 {
        self.setup.start("--device store").client().stat("curr_items")
    }
}

#[test]
fn sound_stores_pass_and_are_left_unchanged() {
    let (setup, devices) = (Setup::new(), "--device a:16M --device b:128M");
    let examine = |state: &str| {
        let contents = || ["a", "b"].map(|name| std::fs::read(setup.path(name)).unwrap());
        let before = contents();
        assert_eq!(findings(&setup, devices), json!([]), "{state}");
        let (status, store) = report(&setup, &format!("inspect --backend aio {devices}"));
        assert_eq!((status, store["drives"][1]["state"].as_str()), (0, Some(state)));
        assert!(contents() == before, "a {state} store was changed");
        store["items"].as_u64().unwrap()
    };
    setup.run(&format!("format {devices}"));
    let mut items = examine("new");
    let mut load = Generator::new(Dataset::new(20_000, 16, 2000).unwrap(), 1);
    let sets = |count| Workload::uniform(0..20_000, 1.0, Until::Sets(count));
    for (durability, state) in [
        ("consistent", "crashed"),
        ("always", "crashed"),
        ("periodic", "stopped"),
        ("shutdown", "crashed_empty"),
    ] {
        let server = setup.start(&format!("{devices} --durability {durability}"));
        assert_eq!(server.client().stat("curr_items"), items);
        let address = server.address();
        load.run(address, &sets(25_000)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| load.run(address, &sets(2_000_000)).unwrap_err());
            std::thread::sleep(Duration::from_millis(150));
            if state == "stopped" { server.stop() } else { server.kill() }
        });
        items = examine(state);
        assert_eq!(items == 0, durability == "shutdown");
    }
}

#[test]
fn a_flipped_bit_is_found_where_it_is_with_what_it_costs() {
    let sample = Sample::new(Server::stop);
    sample.expect(&[]);
    let (live, dead) = (sample.record("live", "<served>"), sample.record("dead", "<replaced>"));
    // A chunk's key is a hash of 12 bytes.
    let [dead_chunk, live_chunk] =
        [1, 2].map(|seed| sample.find(&noise(seed, 32)) - 12 - RECORD_HEADER);
    let (seal, summary) = (2 * SEGMENT - BLOCK, 2 * SEGMENT - 3 * BLOCK);
    for (start, within, damage, cost) in [
        (live, 36, "value", "one_item"),
        (dead, 36, "value", "nothing"),
        (live, 9, "record_header", "one_item"),
        (dead, 31, "record_header", "nothing"),
        (live_chunk, 5000, "value", "one_item"),
        (dead_chunk, 5000, "value", "nothing"),
        (SEGMENT, 20, "batch_header", "nothing"),
        (summary, 1000, "summary_block", "nothing"),
        (seal, 10, "seal", "nothing"),
        (seal, 100, "seal", "nothing"),
        (0, 50, "root_copy", "nothing"),
        (SECOND_SUPERBLOCK, 3, "root_copy", "nothing"),
    ] {
        sample.flip(&[start + within]);
        sample.expect(&[(start, damage, cost)]);
    }

    // One flaw hides no other, in its batch or after it.
    sample.flip(&[dead + 9, live + 36, dead_chunk + 5000]);
    sample.expect(&[
        (live, "value", "one_item"),
        (dead, "record_header", "nothing"),
        (dead_chunk, "value", "nothing"),
    ]);
    let text = sample.setup.command("check --device store").output().unwrap().stdout;
    let line =
        format!("store, byte {live}, partition 0: a record's value is damaged; it costs one item");
    assert_eq!(String::from_utf8(text).unwrap().lines().next(), Some(&*line));

    // Adding CRC-32C's own polynomial changes the bytes, and not their checksum.
    sample.damage(|bytes| {
        let entry = bytes[summary + BLOCK_HEADER..].iter_mut();
        entry.zip([0xf1, 0x76, 0xec, 0x05, 0x01]).for_each(|(byte, bits)| *byte ^= bits);
    });
    sample.expect(&[(summary, "summary_mismatch", "one_item")]);

    sample.flip(&[live + 9, seal + 100]);
    sample.expect(&[(live, "record_header", "older_items"), (seal, "seal", "nothing")]);
    assert_eq!(sample.items_served(), 3);

    sample.damage(|bytes| bytes[2 * SEGMENT..3 * SEGMENT].fill(0));
    assert_eq!(
        findings(&sample.setup, "--device store"),
        json!([["store", null, "chain", "older_items"]])
    );
}

#[test]
fn a_torn_tail_is_no_damage_but_a_flaw_in_what_was_flushed_is() {
    let sample = Sample::new(Server::kill);
    let last = sample.record("last", "<in the last segment>");
    let end = sample.find(&[1; FILLER_BYTES]) + FILLER_BYTES;
    let (tail, seal) = (end.next_multiple_of(BLOCK), last.next_multiple_of(SEGMENT) - BLOCK);
    sample.damage(|bytes| {
        for torn in [tail, seal] {
            bytes[torn..][..BLOCK].copy_from_slice(&noise(3, BLOCK));
        }
    });
    sample.expect(&[]);
    assert_eq!(sample.items_served(), Sample::ITEMS);

    sample.flip(&[last + 40]);
    sample.expect(&[(last, "value", "one_item")]);
    sample.flip(&[last + 9]);
    sample.expect(&[(last, "record_header", "older_items")]);
    assert_eq!(sample.items_served(), 0);
}

#[test]
fn a_damaged_journal_costs_its_drive_unless_a_stop_has_written_both_halves() {
    let lost = json!([["store", null, "journal", "drive"]]);
    let sample = Sample::new(Server::stop);
    for half in JOURNAL {
        sample.flip(&[half + 33]);
        assert_eq!(sample.items_served(), Sample::ITEMS);
    }
    for sample in [sample, Sample::new(Server::kill)] {
        sample.flip(&JOURNAL.map(|half| half + 33));
        assert_eq!(findings(&sample.setup, "--device store"), lost);
        assert!(sample.setup.refusal("-p -1 -M --device store").contains("--accept-damage"));
        assert_eq!(sample.items_served(), 0);
    }
}

#[test]
fn the_list_of_findings_is_limited_and_keeps_the_costliest() {
    let setup = Setup::new();
    let server = setup.start("--device store:16M");
    server.client().converse(&"set k 0 0 7 noreply|<value>|".repeat(2500));
    server.stop();
    let mut bytes = std::fs::read(setup.path("store")).unwrap();
    let values: Vec<_> =
        memchr::memmem::find_iter(&bytes[..SECOND_SUPERBLOCK], "<value>").collect();
    values.into_iter().for_each(|at| bytes[at] = b'!');
    std::fs::write(setup.path("store"), bytes).unwrap();
    let (status, verdict) = report(&setup, "check --device store");
    assert_eq!(
        (status, &verdict["found"], &verdict["findings_limit"]),
        (3, &json!(2500), &json!(1000))
    );
    let listed = verdict["findings"].as_array().unwrap();
    assert_eq!(
        (listed.len(), &listed[0]["cost"], &listed[1]["cost"]),
        (1000, &json!("one_item"), &json!("nothing"))
    );
}

#[test]
fn missing_stale_and_forked_drives_are_found() {
    let (setup, all) = (Setup::new(), "--device a:16M --device b:16M --device c:16M");
    let serve = |arguments: &str| {
        let server = setup.start(arguments);
        let mut client = server.client();
        (0..100).for_each(|number| client.set(&format!("k{number}"), b"a"));
        server.stop();
    };
    serve(all);
    let drives = report(&setup, &format!("inspect {all}")).1["drives"].take();
    let id = format!("drive {}", drives[2]["id"].as_str().unwrap());
    assert_eq!(
        findings(&setup, "--device a --device b"),
        json!([[id, null, "missing_drive", "drive"]])
    );
    let alone = report(&setup, "inspect --device c").1;
    assert_eq!((&alone["missing_drives"], &alone["items"]), (&json!(2), &drives[2]["items"]));

    serve("--device a --device b");
    assert_eq!(findings(&setup, all), json!([["c", null, "stale_drive", "drive"]]));
    serve("--device c --start-empty");
    let forked = ["a", "b", "c"].map(|drive| json!([drive, null, "forked_drive", "drive"]));
    assert_eq!(findings(&setup, all), json!(forked));
}

#[test]
fn what_cannot_be_examined_is_refused_and_left_alone() {
    let setup = Setup::new();
    let server = setup.start("--device store:16M");
    std::fs::write(setup.path("foreign"), noise(1, 1 << 20)).unwrap();
    let refuse = |devices: &str, reason: &str| {
        for tool in ["check", "inspect"] {
            let output = setup.command(&format!("{tool} --json {devices}")).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{said}");
            assert!(said.contains(reason), "{said}");
        }
    };
    server.client().set("k", b"a");
    refuse("--device store", "store is in use");
    server.stop();
    refuse("--device foreign", "foreign is not a drive of a windrow store");
    refuse("--device store --device foreign", "foreign is not a drive of this store");
    refuse("--device absent:16M", "absent does not exist");
    assert!(!setup.path("absent").exists());
    assert!(std::fs::read(setup.path("foreign")).unwrap() == noise(1, 1 << 20));

    let file = File::options().write(true).open(setup.path("store")).unwrap();
    SUPERBLOCKS.iter().for_each(|copy| file.write_all_at(b"damage", copy + 100).unwrap());
    refuse("--device store", "both copies of the store's superblock on store are damaged");
}

#[test]
fn inspect_tells_the_fill_and_the_sizes_and_ages_of_live_items() {
    let (setup, name) = (Setup::new(), "st\"ör\\e");
    let server = setup.start(&format!("--device {name}:16M"));
    let mut client = server.client();
    for (key, bytes) in [("a", 5000), ("a", 1), ("b", 9), ("c", 1000), ("d", 100_000), ("e", 300)] {
        client.set(key, &vec![0; bytes]);
    }
    client.converse("delete e|set f 0 -1 1|x|");
    let live_bytes = client.stat("bytes");
    server.stop();
    std::fs::set_permissions(setup.path(name), Permissions::from_mode(0o400)).unwrap();

    let (_, store) = report(&setup, &format!("inspect --device {name}"));
    let drive = &store["drives"][0];
    let expected = json!({
        "name": name, "state": "stopped", "size_bytes": 16 << 20, "segments": 62, "partitions": 1,
        "key_share": 1.0, "items": 4, "live_bytes": live_bytes,
        "dead_bytes": SEGMENT as u64 - live_bytes, "free_bytes": 61 * SEGMENT,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&drive[field], value, "{field}");
    }
    let stopped_at = humantime::parse_rfc3339(drive["state_at"].as_str().unwrap()).unwrap();
    assert!(stopped_at.elapsed().unwrap() < Duration::from_secs(60));
    let rows = |histogram: &str| -> Value {
        let buckets = store[histogram].as_array().unwrap().iter();
        buckets.map(|one| json!([one["from"], one["below"], one["items"]])).collect()
    };
    assert_eq!(rows("sizes_bytes"), json!([[0, 64, 2], [1024, 2048, 1], [65_536, 131_072, 1]]));
    assert_eq!((rows("ages_seconds"), &store["format"]), (json!([[0, 60, 4]]), &json!(2)));
    assert!(setup.run(&format!("inspect --device {name}")).contains("items   4\n"));
}

#[test]
fn a_block_device_is_checked_and_inspected() {
    let Some(disk) = windrow_testkit::LoopDevice::attach(32 << 20, 4096) else { return };
    let (setup, device) = (Setup::new(), format!("--device {}", disk.path().display()));
    let server = setup.start(&format!("{device} --durability always"));
    server.client().set("k", b"<the value>");
    assert!(setup.refusal(&format!("check {device}")).contains("in use"));
    server.kill();
    assert_eq!(findings(&setup, &device), json!([]));
    let (_, inspection) = report(&setup, &format!("inspect {device}"));
    assert_eq!(inspection["drives"][0]["items"], 1);
    assert_eq!(inspection["drives"][0]["state"], "crashed");
}
