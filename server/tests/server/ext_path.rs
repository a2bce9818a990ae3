//! `-o ext_path`, which may erase extstore's file and nothing else.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::fs::{FlockOperation, fcntl_lock};

use crate::support::{SUPERBLOCKS, Setup, noise};

#[test]
fn extstores_files_are_taken_over_once_and_then_kept() {
    let setup = Setup::new();
    fs::write(setup.path("a"), noise(1, 1 << 20)).unwrap();
    fs::write(setup.path("b"), noise(2, 20 << 20)).unwrap();
    let flags = "-m 6000 -I 2m -o ext_path=a:64M,ext_wbuf_size=32,ext_threads=10,ext_recache_rate=0 \
        -o ext_path=b:16m:default";
    let mut server = setup.start(flags);
    server.await_log("taking over a");
    server.await_log("taking over b");
    server.client().set("k", b"value");
    assert_eq!(server.client().stat("devices"), 2);
    server.stop();
    for flags in [flags, "-o ext_path=a,ext_path=b", "--device a --device b"] {
        assert_eq!(setup.start(flags).client().get("k").unwrap(), b"value");
    }
}

#[test]
fn a_file_that_device_names_or_that_memcached_holds_is_left_alone() {
    let (setup, contents) = (Setup::new(), noise(1, 1 << 20));
    fs::write(setup.path("file"), &contents).unwrap();
    let message = setup.refusal("-p -1 --device file:64M -o ext_path=other:64M");
    assert!(message.contains("not a windrow store"), "{message}");

    // The lock that memcached takes.
    let held = File::options().write(true).open(setup.path("file")).unwrap();
    fcntl_lock(&held, FlockOperation::NonBlockingLockExclusive).unwrap();
    assert!(setup.refusal("-p -1 -o ext_path=file:64M").contains("in use"));
    assert!(fs::read(setup.path("file")).unwrap() == contents);
}

#[test]
fn a_store_with_damaged_roots_is_left_alone() {
    let setup = Setup::new();
    let server = setup.start("--device store:16M");
    server.client().set("k", b"value");
    server.stop();
    let store = File::options().write(true).open(setup.path("store")).unwrap();
    for superblock in SUPERBLOCKS {
        store.write_all_at(b"damage", superblock + 100).unwrap();
    }
    let before = fs::read(setup.path("store")).unwrap();
    assert!(setup.refusal("-p -1 -o ext_path=store:16M").contains("damaged"));
    assert!(fs::read(setup.path("store")).unwrap() == before);
}
