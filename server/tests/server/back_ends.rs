//! The kernel's paths, and the falling back from one to another.

use windrow_bench::{Dataset, Generator, Until, Workload};
use windrow_testkit::{LoopDevice, skip};

use crate::support::{
    PATHS, Server, Setup, WINDROW, installed, memaslap_verifies, without_io_uring,
};

#[test]
fn memaslap_verifies_on_each_kernel_back_end() {
    for (backend, net) in
        [("uring", "uring"), ("uring", "epoll"), ("aio", "uring"), ("aio", "epoll")]
    {
        let server = Server::fresh(&format!("--backend {backend} --net {net} --hot-cache 0"));
        let stats = server.client().stats();
        assert_eq!((&*stats["io_backend"], &*stats["net_backend"]), (backend, net));
        memaslap_verifies(&server, "");
    }
}

#[test]
fn memaslap_verifies_in_binary_with_multigets_and_with_expiry() {
    for flags in ["", "-B", "-d 10", "-B -d 10", "-e 0.2"] {
        memaslap_verifies(&Server::fresh(""), flags);
    }
}

#[test]
fn block_devices_of_both_sector_sizes_hold_a_store() {
    for sector_bytes in [512, 4096] {
        let Some(disk) = LoopDevice::attach(32 << 20, sector_bytes) else { return };
        let (setup, device) = (Setup::new(), disk.path().display());
        let mut load = Generator::new(Dataset::new(10_000, 16, 777).unwrap(), 1);
        let server = setup.start(&format!("--device {device} {}", PATHS[0]));
        load.run(server.address(), &Workload::fill(0..10_000)).unwrap();
        load.run(server.address(), &Workload::uniform(0..10_000, 1.0, Until::Sets(50_000)))
            .unwrap();
        server.client().make_durable();
        server.kill();
        let server = setup.start(&format!("--device {device} {}", PATHS[1]));
        load.run(server.address(), &Workload::read_back(0..10_000))
            .unwrap()
            .check_all_hit()
            .unwrap();
    }
}

#[test]
fn aio_is_chosen_when_io_uring_is_denied() {
    without_io_uring(|| {
        let mut server = Server::fresh("");
        assert!(server.await_log("using AIO").contains("Operation not permitted"));
        let mut client = server.client();
        client.set("k", b"value");
        client.settle();
        assert_eq!(client.get("k").unwrap(), b"value");
        assert_eq!(client.stats()["io_backend"], "aio");
        assert!(Setup::new().refusal("-p -1 --backend uring").contains("--backend aio"));
        assert!(Setup::new().refusal("-p -1 --net uring").contains("--net epoll"));
    });
}

#[test]
fn a_file_system_without_direct_io_is_used_with_a_warning() {
    let setup = Setup::new();
    // ramfs refuses direct I/O. It is mounted where only the server sees it.
    let in_ramfs = |script: &str| {
        let mut unshare = installed("unshare")?;
        let script = format!("mount -t ramfs none \"$1\" && {script}");
        unshare.args(["-rm", "sh", "-c", &script, WINDROW]).arg(setup.path(""));
        Some(unshare)
    };
    let Some(mut trial) = in_ramfs("true") else { return };
    if !trial.output().unwrap().status.success() {
        return skip("this user may not mount in a namespace of its own");
    }
    for paths in PATHS {
        let script = format!("exec \"$0\" -p -1 --device \"$1/store:16M\" {paths}");
        let mut server = Server::spawn(in_ramfs(&script).unwrap());
        server.await_log("refuses direct I/O");
        let mut client = server.client();
        client.set("k", b"value");
        client.settle();
        assert_eq!(client.get("k").unwrap(), b"value");
    }
}

#[cfg(not(feature = "spdk"))]
#[test]
fn a_build_without_spdk_says_how_to_get_it() {
    let message = Setup::new().refusal("-p -1 --device spdk:0000:5e:00.0");
    assert!(message.contains("--features spdk") && message.contains("spdk.io"), "{message}");
}
