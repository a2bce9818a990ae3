//! A delete that reaches one copy long before the others, while a reader repairs that copy.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, RwLock};
use std::thread::spawn;

use super::process::{PATIENT, Proxy, THREADS, copies, copy};
use crate::support::eventually;

/// Passes a proxy's connections on to a node. Deletes wait while `gate` is locked for writing.
fn relay(from: SocketAddr, to: SocketAddr, gate: Arc<RwLock<()>>) {
    let listener = TcpListener::bind(from).unwrap();
    spawn(move || {
        // Each thread has a shared connection and a private one.
        for proxy in listener.incoming().take(2 * THREADS) {
            let (mut proxy, mut node) = (proxy.unwrap(), TcpStream::connect(to).unwrap());
            let mut replies = (node.try_clone().unwrap(), proxy.try_clone().unwrap());
            spawn(move || std::io::copy(&mut replies.0, &mut replies.1));
            let (gate, mut buffer) = (gate.clone(), [0; 4096]);
            spawn(move || -> std::io::Result<()> {
                while let len @ 1.. = proxy.read(&mut buffer)? {
                    if buffer.starts_with(b"md ") {
                        drop(gate.read());
                    }
                    node.write_all(&buffer[..len])?;
                }
                Ok(())
            });
        }
    });
}

#[test]
fn the_repair_is_undone() {
    let Some(mut fleet) = copies() else { return };
    let gate = Arc::new(RwLock::new(()));
    relay(fleet.address(22), fleet.address(2), gate.clone());
    relay(fleet.address(23), fleet.address(3), gate.clone());
    let relayed = [PATIENT, ("192.0.2.2:", "192.0.2.22:"), ("192.0.2.3:", "192.0.2.23:")];
    let (slow, direct) = (Proxy::with(&fleet, &relayed), Proxy::start(&fleet));
    let (mut deleter, mut reader, mut node) = (slow.client(), direct.client(), copy(&mut fleet, 1));
    reader.set("lock", b"held");

    let closed = gate.write().unwrap();
    deleter.send("delete lock\r\n");
    eventually("the first copy has deleted the key", || node.get("lock").is_none());
    assert_eq!(reader.get("lock").unwrap(), b"held");
    assert_eq!(node.get("lock").unwrap(), b"held");
    drop(closed);

    assert_eq!(deleter.line(), "DELETED");
    assert_eq!(node.get("lock"), None);
    assert_eq!(reader.store("add lock 0 0", b"next"), "STORED");
}
