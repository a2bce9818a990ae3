//! The store of a server that is given no device, or no size.

use std::fs;

use crate::support::{CODE_MIB, Server, Setup, Tmpfs, in_private_mounts, noise};

#[test]
fn with_no_device_it_keeps_a_file_for_its_port_and_names_it() {
    let setup = Setup::new();
    let mut server = setup.start("");
    let port = server.address().port();
    let path = setup.path(&format!("{port}.windrow"));
    server.await_log(path.to_str().unwrap());
    server.client().set("k", b"value");
    assert_eq!(fs::metadata(&path).unwrap().len(), 1 << 30);
    server.stop();
    // The file keeps its size, though a new one would now be larger.
    assert_eq!(setup.start(&format!("-p {port} -m 512")).client().get("k").unwrap(), b"value");
}

#[test]
fn the_default_store_is_in_the_state_folder_that_the_environment_names() {
    let setup = Setup::new();
    let temporary = format!("windrow-{}", rustix::process::geteuid().as_raw());
    let (home, state) = (setup.path("home"), setup.path("state"));
    for (variables, folder) in [
        (&[("HOME", home.as_path()), ("XDG_STATE_HOME", &state)][..], "state/windrow"),
        (&[("HOME", &home), ("XDG_STATE_HOME", "relative".as_ref())], "relative/windrow"),
        (&[("HOME", &home), ("XDG_STATE_HOME", "".as_ref())], "home/.local/state/windrow"),
        (&[], &temporary),
    ] {
        let mut command = setup.command("-p -1");
        command.env_clear().env("TMPDIR", setup.path("")).envs(variables.iter().copied());
        let server = Server::spawn(command);
        let store = setup.path(&format!("{folder}/{}.windrow", server.address().port()));
        server.stop();
        assert!(fs::remove_file(&store).is_ok(), "there is no {}", store.display());
    }
}

#[test]
fn the_defaults_fit_a_small_memory_limit() {
    let (setup, mib) = (Setup::new(), CODE_MIB + 10);
    let server = setup.start(&format!("-m {mib} -t 4 -e file"));
    server.client().set("k", b"value");
    assert_eq!(
        ["threads", "extstore_limit_maxbytes"].map(|name| server.client().stat(name)),
        [1, (4 * mib) << 20]
    );
}

#[test]
fn a_file_without_a_size_fits_its_file_system() {
    in_private_mounts(|| {
        for (options, memcacheds_mib, store_mib) in
            [("size=160m", 0, 127), ("size=160m", 128, 25), ("size=2g", 0, 128)]
        {
            let setup = Setup::new();
            let _mounted = Tmpfs::mount(setup.path("ram"), options);
            fs::write(setup.path("ram/file"), vec![1; memcacheds_mib << 20]).unwrap();
            let server = setup.start("-m 128 -e ram/file");
            server.client().set("k", &noise(1, 1_000_000));
            assert_eq!(server.client().stat("extstore_limit_maxbytes"), store_mib << 20);
            server.stop();
            assert!(
                setup.start("-m 128 -e ram/file").client().get("k").unwrap() == noise(1, 1_000_000)
            );
        }
    });
}

#[test]
fn on_a_read_only_root_the_store_is_in_shared_memory() {
    in_private_mounts(|| {
        let setup = Setup::new();
        let _root = Tmpfs::mount(setup.path("root"), "ro");
        let _shared = Tmpfs::mount("/dev/shm".into(), "size=64m");
        let mut command = setup.command("-p -1");
        command.env("STATE_DIRECTORY", setup.path("root")).env("TMPDIR", setup.path("root"));
        let mut server = Server::spawn(command);
        server.await_log("the store is /dev/shm/windrow-0/");
        server.client().set("k", b"value");
    });
}
