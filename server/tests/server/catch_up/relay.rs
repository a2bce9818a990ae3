//! Forwards connections between nodes, and can stop passing their bytes on.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::await_stat;
use crate::support::Fleet;

const STEP: Duration = Duration::from_millis(2);

/// Its threads end once it is dropped and the nodes have gone.
#[derive(Default)]
pub struct Relay {
    is_cut: Arc<AtomicBool>,
}

impl Relay {
    pub fn forward(&self, from: SocketAddr, to: SocketAddr) {
        let (listener, is_cut) = (TcpListener::bind(from).unwrap(), Arc::downgrade(&self.is_cut));
        listener.set_nonblocking(true).unwrap();
        std::thread::spawn(move || {
            while is_cut.strong_count() > 0 {
                let Ok((near, _)) = listener.accept() else {
                    std::thread::sleep(STEP);
                    continue;
                };
                let Ok(far) = TcpStream::connect(to) else { continue };
                pump(near.try_clone().unwrap(), far.try_clone().unwrap(), is_cut.clone());
                pump(far, near, is_cut.clone());
            }
        });
    }

    /// While it is cut, connections are neither refused nor closed, and nothing arrives.
    pub fn cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, SeqCst);
    }
}

/// Starts the nodes with a list each, `N.list`. `is_between` says whether the first of two nodes reaches
/// the second through the relay.
pub fn with_a_relay(nodes: &[usize], is_between: fn([usize; 2]) -> bool) -> (Fleet, Relay) {
    let (mut fleet, relay) = (Fleet::new(), Relay::default());
    nodes
        .iter()
        .for_each(|&number| relay.forward(fleet.address(20 + number), fleet.address(number)));
    for &number in nodes {
        let is_relayed = |other: usize| other != number && is_between([number, other]);
        let line = |&other: &usize| {
            format!("{}\n", fleet.address(if is_relayed(other) { 20 + other } else { other }))
        };
        let list: String = nodes.iter().map(line).collect();
        std::fs::write(fleet.setup().path(&format!("{number}.list")), list).unwrap();
        fleet.start(number, &own_list(number));
    }
    for &number in nodes {
        await_stat(&mut fleet, number, "peers_in_contact", nodes.len() as u64 - 1);
    }
    (fleet, relay)
}

/// The flag that starts such a node again.
pub fn own_list(number: usize) -> String {
    format!("--cluster {number}.list")
}

fn pump(mut from: TcpStream, mut to: TcpStream, is_cut: Weak<AtomicBool>) {
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut bytes = [0; 4096];
        loop {
            let count = from.read(&mut bytes).unwrap_or(0);
            while is_cut.upgrade().is_some_and(|is_cut| is_cut.load(SeqCst)) {
                std::thread::sleep(STEP);
            }
            if count == 0 || to.write_all(&bytes[..count]).is_err() {
                return to.shutdown(Shutdown::Both);
            }
        }
    });
}
