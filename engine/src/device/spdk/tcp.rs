//! Reaching a namespace over NVMe/TCP.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use super::Attached;
use super::controller::{Address, Controller, Refusal};
use super::env::{Env, Heap};
use super::lock::Lock;
use crate::base::error::{Doing, Error, Result};
use crate::device::OpenOptions;

/// The admin queue and the transport's code.
const CONTROLLER_BYTES: usize = 768 << 10;
/// At the greatest depth.
const QUEUE_BYTES: usize = 416 << 10;
/// The heap cannot grow, so the first device makes room for this many like itself.
const DEVICES_PLANNED: usize = 16;
const HEAP_BYTES_MIN: usize = 32 << 20;
const REACH_TIMEOUT: Duration = Duration::from_secs(5);
/// The size of the first message in each direction, from the NVMe/TCP transport specification.
const GREETING_BYTES: u8 = 128;
/// The type of the target's.
const GREETING_RESPONSE: u8 = 1;

fn overhead_bytes(options: OpenOptions) -> usize {
    CONTROLLER_BYTES + options.queues * QUEUE_BYTES
}

pub(super) fn connect(
    name: &str,
    (host, port): (&str, u16),
    nqn: &str,
    options: OpenOptions,
    timeout: Duration,
) -> Result<Attached> {
    let heap_bytes = (DEVICES_PLANNED * overhead_bytes(options)).max(HEAP_BYTES_MIN);
    let target = Target {
        name: name.to_owned(),
        host: host.to_owned(),
        port,
        nqn: nqn.to_owned(),
        heap: Heap::Ordinary { size_mib: (heap_bytes >> 20).next_multiple_of(2) as u32 },
        timeout,
    };
    let (controller, socket) = target.dial(None)?;
    let namespace_id = Some(controller.namespace().id);
    // A target may have several addresses, and two targets may use one NQN.
    let identity = match u128::from_be_bytes(controller.namespace().unique_id) {
        0 => format!("{nqn} {socket}"),
        unique_id => format!("{nqn} {unique_id:x}"),
    };
    Ok(Attached {
        controller,
        dial: Some(Box::new(move || target.dial(namespace_id).map(|(controller, _)| controller))),
        lock: Lock::take(name, &identity)?,
        memory: None,
        overhead_bytes: overhead_bytes(options),
    })
}

struct Target {
    name: String,
    host: String,
    port: u16,
    nqn: String,
    heap: Heap,
    timeout: Duration,
}

impl Target {
    fn dial(&self, namespace_id: Option<u32>) -> Result<(Controller, SocketAddr)> {
        let (name, socket) = (&self.name, self.find()?);
        let env = Env::start(self.heap).doing(|| format!("start SPDK for {name}"))?;
        match Controller::connect(
            env,
            Address::Tcp { socket, nqn: &self.nqn, namespace_id },
            self.timeout,
        ) {
            Ok(controller) => Ok((controller, socket)),
            Err(Refusal::NoNamespace) => Err(super::no_namespace(name)),
            // The target has answered, so it has not died.
            Err(Refusal::Unreached(cause) | Refusal::NotReady(cause)) => Err(cause).doing(|| {
                format!(
                    "connect to {name} (check that its target has this NQN, and allows any host)"
                )
            }),
        }
    }

    /// SPDK takes one numeric address, and does not say why it cannot reach it.
    fn find(&self) -> Result<SocketAddr> {
        let name = &self.name;
        let candidates = (&*self.host, self.port)
            .to_socket_addrs()
            .doing(|| format!("find the host of {name} (check its name)"))?;
        let (mut cause, mut is_down) = (ErrorKind::AddrNotAvailable.into(), false);
        for socket in candidates {
            match greet(socket) {
                Ok(()) => return Ok(socket),
                Err(other) if !is_down => (is_down, cause) = (is_the_targets_fault(&other), other),
                Err(_) => {}
            }
        }
        let action =
            format!("reach {name} (start its NVMe/TCP target, or check the host and port)");
        let error = Error::Io { action, cause };
        Err(if is_down { error.unavailable() } else { error })
    }
}

/// Opens an NVMe/TCP connection, as far as the target's first answer.
fn greet(socket: SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&socket, REACH_TIMEOUT)?;
    stream.set_read_timeout(Some(REACH_TIMEOUT))?;
    let mut message = [0; GREETING_BYTES as usize];
    // The lengths of its header and of all of it. Zeros ask for nothing special.
    (message[2], message[4]) = (GREETING_BYTES, GREETING_BYTES);
    stream.write_all(&message)?;
    stream.read_exact(&mut message[..1]).map_err(|cause| match cause.kind() {
        ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
        _ => cause,
    })?;
    match message[0] {
        GREETING_RESPONSE => stream.read_exact(&mut message[1..]),
        _ => Err(io::Error::other("what listens there is no NVMe/TCP target")),
    }
}

/// A host with no descriptors, or no route to the target's network, has itself to blame. "No route
/// to host" is what a target gives that has lost power on the host's own network.
fn is_the_targets_fault(cause: &io::Error) -> bool {
    use ErrorKind::{ConnectionRefused, ConnectionReset, HostUnreachable, TimedOut, UnexpectedEof};
    matches!(
        cause.kind(),
        ConnectionRefused | ConnectionReset | HostUnreachable | TimedOut | UnexpectedEof
    )
}
