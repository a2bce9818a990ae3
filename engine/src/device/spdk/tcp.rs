//! Reaching a namespace over NVMe/TCP.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use super::controller::{Address, Controller};
use super::env::{Env, Heap};
use super::lock::Lock;
use crate::device::OpenOptions;
use crate::error::{Doing, Result};

/// The admin queue and the transport's code.
const CONTROLLER_BYTES: usize = 768 << 10;
/// At the greatest depth.
const QUEUE_BYTES: usize = 416 << 10;
/// The heap cannot grow, so the first device makes room for this many like itself.
const DEVICES_PLANNED: usize = 16;
const HEAP_BYTES_MIN: usize = 32 << 20;
const REACH_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn overhead_bytes(options: OpenOptions) -> usize {
    CONTROLLER_BYTES + options.queues * QUEUE_BYTES
}

pub(super) fn connect(
    name: &str,
    host_and_port: (&str, u16),
    nqn: &str,
    options: OpenOptions,
    timeout: Duration,
) -> Result<Controller> {
    let candidates = host_and_port
        .to_socket_addrs()
        .doing(|| format!("find the host of {name} (check its name)"))?;
    let socket = first_listening(candidates).doing(|| {
        format!("reach {name} (start its NVMe/TCP target, or check the host and port)")
    })?;

    let heap_bytes = (DEVICES_PLANNED * overhead_bytes(options)).max(HEAP_BYTES_MIN);
    let size_mib = (heap_bytes >> 20).next_multiple_of(2) as u32;
    let env = Env::start(Heap::Ordinary { size_mib }).doing(|| format!("start SPDK for {name}"))?;
    let mut controller = Controller::connect(env, name, Address::Tcp { socket, nqn }, timeout)
        .doing(|| {
            format!(
                "connect to {name} (check that the port is an NVMe/TCP target's, that it has this \
                 NQN and a namespace in it, and that it allows any host)"
            )
        })?;

    // A target may have several addresses, and two targets may use one NQN.
    let identity = match u128::from_be_bytes(controller.namespace().unique_id) {
        0 => format!("{nqn} {socket}"),
        unique_id => format!("{nqn} {unique_id:x}"),
    };
    controller.hold(Lock::take(name, &identity)?);
    Ok(controller)
}

/// SPDK takes one numeric address, and does not say why it cannot reach it.
fn first_listening(candidates: impl Iterator<Item = SocketAddr>) -> io::Result<SocketAddr> {
    let mut refusal = io::ErrorKind::AddrNotAvailable.into();
    for socket in candidates {
        match TcpStream::connect_timeout(&socket, REACH_TIMEOUT) {
            Ok(_) => return Ok(socket),
            Err(cause) => refusal = cause,
        }
    }
    Err(refusal)
}
