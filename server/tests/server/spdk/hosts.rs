//! Two hosts on one namespace.

use rustix::process::Signal;
use windrow_testkit::{NvmfTarget, TargetSetup};

use crate::support::{Setup, eventually, noise};

#[test]
fn a_second_host_is_refused_while_the_first_lives_and_takes_over_once_it_is_paused() {
    for has_reservations in [true, false] {
        let target = TargetSetup { has_reservations, queues: 1, ..TargetSetup::new(64 << 20, 512) };
        let Some(target) = NvmfTarget::start_with(target) else { return };
        let (setup, device) = (Setup::new(), format!("--device {}", target.device()));
        let flags = format!("{device} -t 1 --durability periodic");
        let mut first = setup.start(&flags);
        let mut client = first.client();
        client.set("k", b"first");
        // The lock within a host goes by the namespace's UUID, so from here on it stops nobody.
        target.replace_namespace();
        first.await_log("is back");
        for command in ["-p -1 -t 1", "format --force", "check"] {
            let message = setup.refusal(&format!("{command} {device}"));
            assert!(
                message.contains("watching for 3 s") && message.contains("is in use"),
                "{message}"
            );
        }
        eventually("it serves again", || client.get("k").is_some());

        // A delayed clearing is answered once all before it is durable.
        client.send("flush_all 100000\r\n");
        assert_eq!(client.line(), "OK");
        first.signal(Signal::STOP);
        let second = setup.start(&flags);
        let mut successor = second.client();
        assert_eq!(successor.get("k").unwrap(), b"first");
        (0..50).for_each(|number| successor.set(&format!("n{number}"), &noise(number, 5000)));
        successor.set("k", b"second");
        // These wait in its socket. The get would be answered from RAM, and the sets would go to
        // the segments that the second has taken.
        client.send("get k\r\n");
        (0..20).for_each(|number| {
            client.send(format!("set late{number} 0 0 1000\r\n{:1000}\r\n", ""))
        });
        first.signal(Signal::CONT);
        let replies = String::from_utf8_lossy(&client.rest()).into_owned();
        assert!(!replies.contains("STORED") && !replies.contains("VALUE"), "{replies}");
        let (status, log) = first.await_exit();
        assert!(status.code() == Some(1) && log.contains("has failed: another"), "{log}");

        assert!(
            (0..50).all(|number| successor.get(&format!("n{number}")) == Some(noise(number, 5000)))
        );
        second.stop();
        assert!(setup.run(&format!("check {device}")).contains("sound: no findings"));
    }
}
