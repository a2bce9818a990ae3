//! `windrow erase`.

use std::fs;

use crate::support::Setup;

fn is_zeros(setup: &Setup, name: &str) -> bool {
    let bytes = fs::read(setup.path(name)).unwrap();
    !bytes.is_empty() && bytes == vec![0; bytes.len()]
}

#[test]
fn every_byte_of_a_stopped_store_is_overwritten_without_its_key() {
    for (flags, backend) in [("", "uring"), ("--key-file key", "aio")] {
        let setup = Setup::new();
        setup.write_key("key", 'a');
        let server = setup.start(&format!("--device a:16M --device b:17M {flags}"));
        (0..20).for_each(|key| server.client().set(&key.to_string(), &[7; 100_000]));
        let erase = format!("erase --device a --device b --backend {backend}");
        assert!(setup.refusal(&erase).contains("in use"));
        assert!(server.client().get("0").is_some());
        server.kill();
        // A resize that was cut short leaves such a file.
        fs::copy(setup.path("a"), setup.path("a.windrow-resize")).unwrap();

        setup.run(&erase);
        assert!(["a", "b", "a.windrow-resize"].iter().all(|name| is_zeros(&setup, name)));
        assert_eq!(setup.start("--device a --device b").client().stat("curr_items"), 0);
    }
}

#[test]
fn other_data_is_erased_only_by_force_and_a_wrong_name_erases_nothing() {
    let setup = Setup::new();
    setup.start("--device store:16M").stop();
    fs::write(setup.path("letter"), "Dear Ann".repeat(1001)).unwrap();
    for (other, cause) in [("letter", "--force"), ("absent --force", "does not exist")] {
        let log = setup.refusal(&format!("erase --device store --device {other}"));
        assert!(log.contains(cause), "{log}");
    }
    setup.run("check --device store");
    assert!(setup.holds("letter", "Dear Ann") && !setup.path("absent").exists());
    setup.run("erase --device letter --force");
    assert!(is_zeros(&setup, "letter"));
}
