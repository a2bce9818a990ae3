//! Devices that must be left alone.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use windrow_testkit::LoopDevice;

use crate::support::{SUPERBLOCKS, Setup, noise};

/// Checks that serving is refused in words that hold all of `phrases`, and changes nothing.
fn check_refused(setup: &Setup, device: &str, phrases: &[&str]) {
    let before = fs::read(setup.path("store")).unwrap();
    let message = setup.refusal(&format!("-p -1 --device {device}"));
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
    assert!(fs::read(setup.path("store")).unwrap() == before, "the device was changed");
}

fn stopped_store() -> (Setup, File) {
    let setup = Setup::new();
    let server = setup.start("--device store:16M");
    server.client().set("k", b"value");
    server.stop();
    let file = File::options().write(true).open(setup.path("store")).unwrap();
    (setup, file)
}

#[test]
fn foreign_data_is_refused_wherever_it_is_until_a_forced_format() {
    for (size, offset) in
        [(5, 0), (20 << 20, 9000), (20 << 20, (20 << 20) - 5), ((20 << 20) + 7, 20 << 20)]
    {
        let setup = Setup::new();
        let file = File::create(setup.path("store")).unwrap();
        file.set_len(size).and_then(|()| file.write_all_at(b"hello", offset)).unwrap();
        check_refused(
            &setup,
            "store:16M",
            &[&format!("at byte {offset}"), "windrow format --force"],
        );
        assert!(setup.refusal("format --device store:16M").contains("--force"));
        setup.run("format --force --device store:16M");
        setup.start("--device store").client().set("k", b"value");
    }
}

#[test]
fn zeros_and_ones_are_taken_for_a_blank_device_of_their_size() {
    for byte in [0, 0xff] {
        let setup = Setup::new();
        fs::write(setup.path("store"), vec![byte; 20 << 20]).unwrap();
        assert_eq!(
            setup.start("--device store").client().stat("extstore_limit_maxbytes"),
            20 << 20
        );
    }
}

#[test]
fn auto_format_takes_a_drive_of_noise_and_never_erases_a_store() {
    let setup = Setup::new();
    fs::write(setup.path("store"), noise(1, 16 << 20)).unwrap();
    let flags = "--device store --auto-format --durability always";
    let server = setup.start(flags);
    server.client().set("k", b"value");
    server.kill();
    assert_eq!(setup.start(flags).client().get("k").unwrap(), b"value");

    fs::write(setup.path("other"), noise(2, 16 << 20)).unwrap();
    check_refused(&setup, "store --device other --auto-format", &["windrow format --force"]);
    let file = File::options().write(true).open(setup.path("store")).unwrap();
    SUPERBLOCKS.iter().for_each(|copy| file.write_all_at(b"damage", copy + 200).unwrap());
    check_refused(&setup, "store --auto-format", &["damaged"]);
}

#[test]
fn a_store_in_use_is_refused_and_goes_on_serving() {
    let setup = Setup::new();
    let server = setup.start("--device store:16M");
    server.client().set("k", b"value");
    for command in ["-p -1 --device store", "format --force --device store"] {
        assert!(setup.refusal(command).contains("store is in use"));
    }
    assert_eq!(server.client().get("k").unwrap(), b"value");
}

#[test]
fn a_newer_format_is_refused() {
    let (setup, file) = stopped_store();
    SUPERBLOCKS.iter().for_each(|copy| file.write_all_at(&[99], copy + 12).unwrap());
    check_refused(&setup, "store", &["format 99", "upgrade windrow"]);
}

#[test]
fn a_size_that_could_lose_data_is_refused() {
    let (setup, file) = stopped_store();
    check_refused(&setup, "store:1M", &["from 16 MiB"]);
    check_refused(&setup, "store:1G -M -m 12", &["memory limit is too low"]);
    setup.start("--device store:32M").stop();
    check_refused(&setup, "store:16M -M", &["33554432 bytes", "16777216", "leave the size out"]);
    file.set_len(12 << 20).unwrap();
    check_refused(&setup, "store", &["only 12582912 bytes long"]);
}

#[test]
fn one_damaged_root_is_survived_and_two_are_refused() {
    let (setup, file) = stopped_store();
    // Each start must repair what was harmed before it, as the next harm is to the other copy.
    let ([first, second], block) = (SUPERBLOCKS, noise(1, 4096));
    let harms: [(u64, &[u8]); 5] = [
        (first + 12, &[99]),
        (second, &block),
        (first, &block),
        (second + 12, &[99]),
        (4096, &block),
    ];
    for (offset, bytes) in harms {
        file.write_all_at(bytes, offset).unwrap();
        let server = setup.start("-M --device store");
        assert_eq!(server.client().get("k").unwrap(), b"value");
        server.stop();
    }
    SUPERBLOCKS.iter().for_each(|copy| file.write_all_at(b"damage", copy + 200).unwrap());
    check_refused(&setup, "store", &["damaged", "windrow format --force"]);
}

#[test]
fn a_store_whose_first_mebibyte_is_overwritten_opens_only_with_accept_damage() {
    // The smaller drive has segments there too, and loses the oldest items with them.
    for (size, kept, harm) in
        [("16M", 150..200, noise(1, 1 << 20)), ("512M", 0..200, vec![0; 1 << 20])]
    {
        let setup = Setup::new();
        let server = setup.start(&format!("--device store:{size}"));
        let mut client = server.client();
        (0..200).for_each(|number| client.set(&format!("k{number}"), &noise(number, 20_000)));
        server.stop();
        let file = File::options().write(true).open(setup.path("store")).unwrap();
        file.write_all_at(&harm, 0).unwrap();
        let message = setup.refusal("-p -1 --device store");
        assert!(
            message.contains("overwritten") && message.contains("--accept-damage"),
            "{message}"
        );

        for flag in ["--accept-damage", ""] {
            let server = setup.start(&format!("-M --device store {flag}"));
            let mut client = server.client();
            for number in 0..200 {
                match client.get(&format!("k{number}")) {
                    Some(value) => assert!(value == noise(number, 20_000)),
                    None => assert!(!kept.contains(&number), "k{number} is lost on {size}"),
                }
            }
            server.stop();
        }
        setup.run("check --device store");
    }
}

#[test]
fn a_forced_format_leaves_nothing_of_a_store() {
    let (setup, _) = stopped_store();
    assert!(setup.refusal("format --device store").contains("already holds a windrow store"));
    setup.run("format --force --device store");
    assert_eq!(setup.start("--device store").client().get("k"), None);
}

#[test]
fn a_block_device_cannot_be_given_more_than_its_size() {
    let Some(disk) = LoopDevice::attach(32 << 20, 512) else { return };
    let message = Setup::new().refusal(&format!("-p -1 --device {}:64M", disk.path().display()));
    assert!(message.contains("only 33554432 bytes long"), "{message}");
}

#[test]
fn a_block_device_in_use_is_refused_through_another_node_too() {
    let Some(disk) = LoopDevice::attach(32 << 20, 512) else { return };
    let (setup, id) = (Setup::new(), disk.path().metadata().unwrap().rdev());
    mknodat(CWD, setup.path("node"), FileType::BlockDevice, Mode::RUSR | Mode::WUSR, id).unwrap();
    let server = setup.start(&format!("--device {}", disk.path().display()));
    server.client().set("k", b"v");
    assert!(setup.refusal("-p -1 --device node").contains("in use"));
    server.stop();
    assert_eq!(setup.start("--device node").client().get("k").unwrap(), b"v");
}
