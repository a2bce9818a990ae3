//! Binding the addresses of `-l`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockAddr, Socket, Type};

use super::tls_config::Verify;
use crate::protocol::Protocol;

/// What the kernel is asked to queue for a UDP socket in each direction. It may grant less.
const UDP_QUEUE_BYTES: usize = 4 << 20;
/// io_uring holds an ended server's UDP sockets for a moment, so a restart waits this long for them.
const UDP_RELEASE_WAIT: Duration = Duration::from_secs(2);
const UDP_RETRY: Duration = Duration::from_millis(10);

/// One address of `-l`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name, an address or `*`. None is loopback.
    pub host: Option<String>,
    /// None for that of `-p` or `-U`.
    pub port: Option<u16>,
    pub service: Service,
}

/// How a listener's clients are served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// None without TLS.
    pub tls: Option<Verify>,
    /// None if it is detected.
    pub protocol: Option<Protocol>,
}

/// A socket that listens.
pub struct Bound {
    pub socket: Socket,
    pub address: SocketAddr,
    pub service: Service,
}

/// The sockets that the server had before an upgrade in place. Those that nothing takes are closed.
#[derive(Default)]
pub struct Inherited(pub Vec<Socket>);

impl Inherited {
    /// The first socket of this kind whose own address is wanted.
    pub fn take(&mut self, kind: Type, is_wanted: impl Fn(SockAddr) -> bool) -> Option<Socket> {
        let suits = |socket: &mut Socket| {
            socket.r#type().ok() == Some(kind) && socket.local_addr().is_ok_and(&is_wanted)
        };
        self.0.extract_if(.., suits).next()
    }

    /// The socket that is bound to `address`, where port 0 is any.
    pub fn take_bound(&mut self, kind: Type, address: SocketAddr) -> Option<Socket> {
        let is_it =
            |own: SocketAddr| own.ip() == address.ip() && [0, own.port()].contains(&address.port());
        self.take(kind, |own| own.as_socket().is_some_and(is_it))
    }
}

/// Listens on each of `endpoints`. With port 0 the first socket takes any port, and the others the
/// same.
pub fn tcp(
    endpoints: &[Endpoint],
    port: u16,
    backlog: i32,
    inherited: &mut Inherited,
) -> Result<Vec<Bound>> {
    bind_all(endpoints, port, "-p", |address| {
        if let Some(socket) = inherited.take_bound(Type::STREAM, address) {
            return socket.listen(backlog).map(|()| socket);
        }
        let socket = new_socket(address, Type::STREAM)?;
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit these two.
        socket.set_tcp_nodelay(true)?;
        socket.set_keepalive(true)?;
        socket.bind(&address.into())?;
        socket.listen(backlog)?;
        Ok(socket)
    })
}

/// Binds UDP sockets, with the same rules for hosts and ports as [`tcp`].
pub fn udp(endpoints: &[Endpoint], port: u16, inherited: &mut Inherited) -> Result<Vec<Bound>> {
    bind_all(endpoints, port, "-U", |address| {
        if let Some(socket) = inherited.take_bound(Type::DGRAM, address) {
            return Ok(socket);
        }
        let socket = new_socket(address, Type::DGRAM)?;
        socket.set_recv_buffer_size(UDP_QUEUE_BYTES)?;
        socket.set_send_buffer_size(UDP_QUEUE_BYTES)?;
        // `SO_REUSEADDR` would avoid the wait, but would let two servers share the port without
        // noticing.
        let deadline = Instant::now() + UDP_RELEASE_WAIT;
        loop {
            match socket.bind(&address.into()) {
                Err(cause)
                    if cause.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline =>
                {
                    std::thread::sleep(UDP_RETRY);
                }
                bound => return bound.map(|()| socket),
            }
        }
    })
}

fn bind_all(
    endpoints: &[Endpoint],
    mut usual_port: u16,
    port_flag: &str,
    mut bind: impl FnMut(SocketAddr) -> io::Result<Socket>,
) -> Result<Vec<Bound>> {
    let mut sockets: Vec<Bound> = Vec::new();
    for Endpoint { host, port, service } in endpoints {
        let addresses = resolve(host.as_deref())?;
        let several = addresses.len() > 1;
        for mut address in addresses {
            address.set_port(port.unwrap_or(usual_port));
            if let Some(same) = sockets.iter().find(|bound| bound.address == address) {
                ensure!(same.service == *service, "-l names {address} in two ways; leave one out");
                continue;
            }
            match bind(address).and_then(|socket| Ok((socket.local_addr()?, socket))) {
                Ok((bound, socket)) => {
                    let address = bound.as_socket().unwrap_or(address);
                    usual_port =
                        if usual_port == 0 && port.is_none() { address.port() } else { usual_port };
                    sockets.push(Bound { socket, address, service: *service });
                }
                // A name may have an address of a family that this host lacks.
                Err(cause)
                    if several
                        && address.is_ipv6()
                        && (host.is_none() || cause.kind() != io::ErrorKind::AddrInUse) => {}
                Err(cause) => {
                    let advice = format!("cannot listen on {address} (change -l or {port_flag})");
                    return Err(cause).context(advice);
                }
            }
        }
    }
    ensure!(!sockets.is_empty(), "no address of -l can be used here; give another");
    Ok(sockets)
}

fn resolve(host: Option<&str>) -> Result<Vec<SocketAddr>> {
    let both = |v4: Ipv4Addr, v6: Ipv6Addr| Ok(vec![(v4, 0).into(), (v6, 0).into()]);
    match host {
        // Clients may resolve `localhost` to either family.
        None => both(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
        Some("*") => both(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
        Some(host) => (host, 0)
            .to_socket_addrs()
            .map(Iterator::collect)
            .with_context(|| format!("cannot resolve {host:?}; give -l an address of this host")),
    }
}

fn new_socket(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_nonblocking(true)?;
    Ok(socket)
}
