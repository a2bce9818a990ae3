//! Every binary opcode, with every mix of the parts that a request can have.

use std::net::SocketAddr;

use crate::support::{Client, Memcached, Server, packet};

const VERSION: u8 = 0x0b;
const STAT: u8 = 0x10;
const TOUCHES: [u8; 5] = [0x1c, 0x1d, 0x1e, 0x23, 0x24];
const UNKNOWN: [u8; 3] = [0x1b, 0x1f, 0x25];

/// The replies to a request and to a `quit` after it, with each CAS made 0 or 1.
fn replies(address: SocketAddr, request: &[u8]) -> Vec<u8> {
    let mut client = Client::connect(address);
    client.send([request, &packet(0x07, 2, 0, [b""; 3].map(|part| &part[..]))].concat());
    let mut replies = client.rest();
    if let Some(cas) = replies.get_mut(16..24) {
        let has_cas = cas != [0; 8];
        cas.fill(has_cas.into());
    }
    replies
}

#[test]
fn the_same_packets_are_refused_and_end_the_connection() {
    let (Some(memcached), server) = (Memcached::start(), Server::fresh("")) else { return };
    for opcode in 0..=0x25 {
        for extras_bytes in [0, 4, 8, 20] {
            for (key_bytes, value_bytes) in [(0, 0), (0, 1), (250, 0), (250, 1), (251, 0)] {
                let differs = match opcode {
                    VERSION => extras_bytes + key_bytes + value_bytes == 0,
                    STAT => extras_bytes == 0 && (key_bytes == 0 || value_bytes > 0),
                    _ if TOUCHES.contains(&opcode) => extras_bytes == 4 && value_bytes > 0,
                    _ => UNKNOWN.contains(&opcode) && extras_bytes + key_bytes > 0,
                };
                if differs {
                    continue;
                }
                let body = [vec![0; extras_bytes], vec![b'k'; key_bytes], vec![b'1'; value_bytes]];
                let request = packet(opcode, 1, 0, body.each_ref().map(|part| &part[..]));
                assert_eq!(
                    replies(server.address(), &request),
                    replies(memcached.address(), &request),
                    "opcode {opcode:#x} with {extras_bytes}, {key_bytes} and {value_bytes} bytes"
                );
            }
        }
    }
}
