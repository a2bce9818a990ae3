//! Block devices and file systems that hang or give errors, as only a guest's may be made to.

use windrow_testkit::Drive;

use super::machine::{Machine, blank};
use crate::support::Setup;

/// `start FLAG...` serves in the background. Its log goes to `log`, and its exit status to `status`.
const START: &str = r#"start() {
    rm -f log status
    (windrow -u root -t 1 --hot-cache 0 "$@" 2>log || echo $? >status) >/dev/null 2>&1 &
    await grep -qs 'ready after' log
}
"#;

#[test]
fn a_drive_that_hangs_is_given_up_and_the_server_exits() {
    let setup = Setup::new();
    let Some(mut machine) = Machine::new(&setup) else { return };
    let files = ["a", "b"].map(|name| blank(&setup, name));
    let mut host = machine.install(&[
        Drive { serial: Some("a"), ..Drive::new(&files[0]) },
        Drive { serial: Some("b"), ..Drive::new(&files[1]) },
    ]);
    host.ok(r#"systemctl stop windrow; dmsetup create slow --table "0 131072 linear $(disk a) 0""#);
    for backend in ["uring", "aio"] {
        // The kernel keeps a process that has requests in flight, so the drive comes back first.
        host.says(
            &format!(
                "{START} start --device /dev/mapper/slow --backend {backend} --durability always
                store_items {backend}; dmsetup suspend --nolockfs slow
                [[ $(ask <<<'get k1') == END ]]
                await grep -q 'not stopped cleanly' log
                dmsetup resume slow; await test -s status; cat log status"
            ),
            &["has not answered a request in 45 s", "\n1"],
        );
    }

    // AIO's own call blocks on a frozen file system. This one has no direct I/O either.
    host.says(
        &format!(
            "{START} mkfs.ext4 -q -E nodiscard $(disk b); mount -o data=journal $(disk b) /mnt
            start --device /mnt/store:32M --backend aio; store_items journal; check_items journal
            windrow doctor --device /mnt/store; fsfreeze --freeze /mnt
            await grep -q stuck log; fsfreeze --unfreeze /mnt; await test -s status; cat log status"
        ),
        &["WARN direct_io", "refuses direct I/O", "a core has been stuck for 60 s", "\n1"],
    );
}
