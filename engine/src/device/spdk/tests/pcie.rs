//! Over PCIe, in a guest where the test program runs itself.

#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::process::Command;

use tempfile::NamedTempFile;
use windrow_testkit::{Drive, Guest};

use super::*;

const HUGE_PAGES: &str = "/proc/sys/vm/nr_hugepages";
const COMMAND_OFFSET: usize = 4;
const BUS_MASTER: u8 = 1 << 2;

fn blank_files<const COUNT: usize>() -> [NamedTempFile; COUNT] {
    std::array::from_fn(|_| {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(DEVICE_BYTES).unwrap();
        file
    })
}

fn sysfs(drive: usize, file: &str) -> String {
    format!("/sys/bus/pci/devices/{}/{file}", Guest::pci_address(drive))
}

/// One test, because a boot takes seconds. Each part gets a process, and so an SPDK, of its own.
#[test]
fn works_in_a_guest() {
    let parts: [(&str, fn()); 9] = [
        ("refusals", refusals_name_their_cause),
        ("overhead-1", || expect_honest_overhead(&Guest::device(0), 1)),
        ("overhead-16", || expect_honest_overhead(&Guest::device(0), 16)),
        ("owner", a_controller_has_one_owner),
        ("memory", memory_is_zeroed_and_comes_back),
        ("silent", a_silent_controller_is_cut_off),
        ("fatal", a_fatal_status_ends_every_request),
        ("conformance", two_controllers_conform),
        ("removal", a_drive_that_is_removed_is_let_go),
    ];
    match std::env::var(INNER).as_deref() {
        Ok("second-owner") => {
            return assert!(matches!(open_named(&Guest::device(0)), Err(Error::InUse(_))));
        }
        Ok(part) => return parts.iter().find(|(name, _)| *name == part).unwrap().1(),
        Err(_) => {}
    }

    let Some(guest) = Guest::new() else { return };
    let files = blank_files::<3>();
    let drives = [
        // Transfers of 8 KiB, so that a large one takes more commands than the ring holds.
        Drive { mdts: 1, ..Drive::new(files[0].path()) },
        Drive { sector_bytes: 4096, ..Drive::new(files[1].path()) },
        Drive { metadata_bytes: 8, ..Drive::new(files[2].path()) },
    ];
    let program = std::env::current_exe().unwrap();
    let command =
        format!("{} {}", program.file_name().unwrap().display(), only_this_test().join(" "));
    let lines = parts.map(|(part, _)| format!("{INNER}={part} {command}\n"));
    let run = guest.program(&program).run(&drives, &format!("set -ex\n{}", lines.concat()));
    println!("{}", run.output);
    assert_eq!((run.status, run.output.matches("1 passed").count()), (0, parts.len()));
    expect_conformed(files[0].path());
    expect_conformed(files[1].path());
}

#[test]
fn an_absent_controller_is_refused() {
    assert_unavailable("spdk:ffff:ff:1f.7", "not on this host's PCI bus");
}

fn refusals_name_their_cause() {
    assert_refused("spdk:0000:00:00.0", "not an NVMe controller");

    let name = Guest::device(2);
    std::fs::write(sysfs(2, "driver/unbind"), Guest::pci_address(2)).unwrap();
    assert_refused(&name, "not to vfio-pci");
    std::fs::write("/sys/bus/pci/drivers_probe", Guest::pci_address(2)).unwrap();

    let reserved = std::fs::read_to_string(HUGE_PAGES).unwrap();
    std::fs::write(HUGE_PAGES, "0").unwrap();
    assert_refused(&name, "huge pages of 2 MiB, but 0 are free");
    std::fs::write(HUGE_PAGES, reserved).unwrap();

    // As an NVMe/TCP device would start it.
    env::Env::start(env::Heap::Ordinary { size_mib: 32 }).unwrap();
    assert_refused(&name, "name the PCIe devices first");
}

fn a_controller_has_one_owner() {
    let name = Guest::device(0);
    let group = std::fs::read_link(sysfs(0, "iommu_group")).unwrap();
    let group = std::fs::File::open(Path::new("/dev/vfio").join(group.file_name().unwrap()));
    let expect_in_use = || {
        let mut second = Command::new(std::env::current_exe().unwrap());
        let output = second.args(only_this_test()).env(INNER, "second-owner").output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    // A program that knows nothing of windrow's lock.
    expect_in_use();
    drop(group.unwrap());

    let mut rig = Rig::new(&*open_named(&name).unwrap());
    expect_in_use();
    rig.succeed(vec![rig.write(8 << 20, 4096)]);
    drop(rig);
    Rig::new(&*open_named(&name).unwrap()).expect_pattern(&[(8 << 20, 4096)]);
}

fn memory_is_zeroed_and_comes_back() {
    let device = open_named(&Guest::device(0)).unwrap();
    let half = || device.allocate(OPTIONS.dma_bytes / 2).map(Pool::new);
    let (first, second) = (half().unwrap(), half().unwrap());
    assert!(half().is_err());
    first.take(PAGE_BYTES).unwrap().fill(1);
    second.take(PAGE_BYTES).unwrap().fill(2);
    drop(first);
    assert!(*half().unwrap().take(PAGE_BYTES).unwrap() == [0; PAGE_BYTES]);
    assert!(*second.take(PAGE_BYTES).unwrap() == [2; PAGE_BYTES]);

    // Memory that the controller cannot reach fails its request, and no other.
    let mut rig = Rig::new(&*device);
    let buffer = Pool::new(Region::anonymous(BUFFER_BYTES_MAX).unwrap()).take(PAGE_BYTES).unwrap();
    let done = rig.run(vec![Operation::Read { offset: 0, buffer }, rig.read(0, PAGE_BYTES)]);
    assert!(done[0].result.is_err() && done[1].result.is_ok());
}

fn a_silent_controller_is_cut_off() {
    let masters_the_bus =
        || std::fs::read(sysfs(1, "config")).unwrap()[COMMAND_OFFSET] & BUS_MASTER != 0;
    let device = open_with_timeout(&target(&Guest::device(1)), OPTIONS, SHORT_TIMEOUT).unwrap();
    let mut rig = Rig::new(&*device);
    // A reset behind the driver's back makes the controller forget its queues.
    std::fs::write(sysfs(1, "reset"), "1").unwrap();
    assert!(masters_the_bus());
    expect_all_to_fail(&mut rig, ErrorKind::TimedOut);
    assert!(!masters_the_bus());
}

fn a_fatal_status_ends_every_request() {
    let mut rig = Rig::new(&*open_named(&Guest::device(1)).unwrap());
    // The driver's own mapping of the controller's registers.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mapping = maps.lines().find(|line| line.contains("vfio")).unwrap();
    let registers = usize::from_str_radix(mapping.split_once('-').unwrap().0, 16).unwrap();
    // A controller that is enabled with an admin queue of no size reports a fatal status.
    let (configuration, admin_queue_sizes) = (0x14, 0x24);
    for (offset, value) in [(configuration, 0), (admin_queue_sizes, 0), (configuration, 1)] {
        // SAFETY: both registers lie in the mapping's first page, which `rig` keeps mapped.
        unsafe { ((registers + offset) as *mut u32).write_volatile(value) };
    }
    expect_all_to_fail(&mut rig, ErrorKind::ConnectionAborted);
}

fn a_drive_that_is_removed_is_let_go() {
    let [kept, removed] = [0, 1].map(|drive| open_named(&Guest::device(drive)).unwrap());
    let mut rig = Rig::new(&*removed);
    // The kernel returns only once nobody has the controller.
    std::fs::write(sysfs(1, "remove"), "1").unwrap();
    assert!(removed.check().unwrap_err().to_string().contains("has been removed"));
    expect_all_to_fail(&mut rig, ErrorKind::NotFound);
    Rig::new(&*kept).expect_pattern(&[(0, BUFFER_BYTES_MAX)]);
}

fn two_controllers_conform() {
    assert_refused(&Guest::device(2), "8 bytes of metadata");
    let devices = [0, 1].map(|drive| open_named(&Guest::device(drive)).unwrap());
    assert_eq!(devices.each_ref().map(|device| device.info().sector_bytes), [512, 4096]);
    for device in &devices {
        conforms(&**device);
        // QEMU reports 323 kelvins, and counts what was written.
        let health = device.health().unwrap();
        assert!(health.temperature_celsius == 50 && health.written_bytes > 0, "{health:?}");
        // The driver's requests run out before the queue's slots do.
        let mut rig = Rig::new(&**device);
        let large: Vec<_> = (32..44).map(|index| (index << 18, BUFFER_BYTES_MAX)).collect();
        rig.succeed(large.iter().map(|&(offset, bytes)| rig.write(offset, bytes)).collect());
        rig.expect_pattern(&large);
    }
}
