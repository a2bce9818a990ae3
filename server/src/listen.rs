//! Listening sockets, and handing their connections to the cores.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Once;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::instance::Instance;

/// How many connections one listener hands over before the others, and signals, are looked at.
const ACCEPTS_MAX: usize = 1024;
/// What the kernel is asked to queue for a UDP socket in each direction. It may grant less.
const UDP_QUEUE_BYTES: usize = 4 << 20;
/// io_uring holds an ended server's UDP sockets for a moment, so a restart waits this long for them.
const UDP_RELEASE_WAIT: Duration = Duration::from_secs(2);
const NO_TLS: &str = "notls:";
/// How long accepting rests when descriptors or a core's queue have run out.
const REST: Duration = Duration::from_millis(10);

/// Listens on each of `hosts`, or on loopback if there are none. With port 0 the first socket
/// takes any port, and the others the same.
pub fn tcp(hosts: &[String], port: u16, backlog: i32) -> Result<Vec<(Socket, SocketAddr)>> {
    bind_all(hosts, port, "-p", |address| {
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

/// The same for datagrams.
pub fn udp(hosts: &[String], port: u16) -> Result<Vec<(Socket, SocketAddr)>> {
    bind_all(hosts, port, "-U", |address| {
        let socket = new_socket(address, Type::DGRAM)?;
        socket.set_recv_buffer_size(UDP_QUEUE_BYTES)?;
        socket.set_send_buffer_size(UDP_QUEUE_BYTES)?;
        // Reusing the address instead would let two servers share the port unawares.
        let deadline = Instant::now() + UDP_RELEASE_WAIT;
        loop {
            match socket.bind(&address.into()) {
                Err(cause)
                    if cause.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline =>
                {
                    std::thread::sleep(REST);
                }
                bound => return bound.map(|()| socket),
            }
        }
    })
}

fn bind_all(
    hosts: &[String],
    mut port: u16,
    port_flag: &str,
    bind: impl Fn(SocketAddr) -> io::Result<Socket>,
) -> Result<Vec<(Socket, SocketAddr)>> {
    let bind = |address| {
        let socket = bind(address)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        io::Result::Ok((socket, bound))
    };
    let mut sockets: Vec<(Socket, SocketAddr)> = Vec::new();
    let loopback = [Ipv4Addr::LOCALHOST.to_string()];
    for host in if hosts.is_empty() { &loopback } else { hosts } {
        let addresses = resolve(host.trim(), port)
            .with_context(|| format!("cannot resolve {host:?}; give -l an address of this host"))?;
        let several = addresses.len() > 1;
        for mut address in addresses {
            address.set_port(if address.port() == 0 { port } else { address.port() });
            if sockets.iter().any(|(_, bound)| *bound == address) {
                continue;
            }
            match bind(address) {
                Ok((socket, bound)) => {
                    port = if port == 0 { bound.port() } else { port };
                    sockets.push((socket, bound));
                }
                // A name may have an address of a family that this host lacks.
                Err(cause)
                    if several && address.is_ipv6() && cause.kind() != io::ErrorKind::AddrInUse => {
                }
                Err(cause) => {
                    let advice = format!("cannot listen on {address} (change -l or {port_flag})");
                    return Err(cause).context(advice);
                }
            }
        }
    }
    if hosts.is_empty() {
        // Clients may resolve `localhost` to either family.
        sockets.extend(bind((Ipv6Addr::LOCALHOST, port).into()));
    }
    anyhow::ensure!(!sockets.is_empty(), "no address of -l can be used here; give another");
    Ok(sockets)
}

/// Whether one of `hosts` exempts a bound address from TLS.
pub fn is_exempt(hosts: &[String], port: u16, bound: SocketAddr) -> bool {
    let exempt = hosts.iter().filter(|host| host.trim().starts_with(NO_TLS));
    let mut addresses = exempt.flat_map(|host| resolve(host.trim(), port).unwrap_or_default());
    addresses
        .any(|address| address.ip() == bound.ip() && [0, bound.port()].contains(&address.port()))
}

fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let host = host.strip_prefix(NO_TLS).unwrap_or(host);
    if let Some(rest) =
        host.strip_prefix('*').filter(|rest| rest.is_empty() || rest.starts_with(':'))
    {
        let of_family = |any| resolve(&format!("{any}{rest}"), port);
        return Ok([of_family("0.0.0.0")?, of_family("[::]")?].concat());
    }
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    match bare.parse::<IpAddr>() {
        Ok(address) => Ok(vec![(address, port).into()]),
        Err(_) if host.contains(':') => Ok(host.to_socket_addrs()?.collect()),
        Err(_) => Ok((host, port).to_socket_addrs()?.collect()),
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

/// Gives the connections that are waiting to the least busy cores.
pub fn accept(listener: &Socket, is_secure: bool, instance: &Instance) {
    for _ in 0..ACCEPTS_MAX {
        let cores = instance.cores.iter().filter(|core| !core.arrivals.is_full());
        let Some(core) = cores.min_by_key(|core| core.connections.load(Ordering::Relaxed)) else {
            return std::thread::sleep(REST);
        };
        let stream = match listener.accept() {
            Ok((stream, peer)) => {
                match peer.as_socket() {
                    Some(peer) => tracing::trace!("connection from {peer}"),
                    None => tracing::trace!("connection on the Unix socket"),
                }
                stream
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
            Err(cause) => {
                static WARNING: Once = Once::new();
                if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                    WARNING.call_once(|| {
                        tracing::warn!(
                            "out of file descriptors, so new connections wait; raise `ulimit -n`"
                        );
                    });
                }
                tracing::debug!("cannot accept a connection: {cause}");
                return std::thread::sleep(REST);
            }
        };
        if stream.set_nonblocking(true).is_err()
            || instance.connections() >= instance.limits.connections
        {
            reject(stream, instance);
            continue;
        }
        instance.total_connections.fetch_add(1, Ordering::Relaxed);
        core.connections.fetch_add(1, Ordering::Relaxed);
        core.arrivals.push((stream.into(), is_secure)).expect("only this thread fills the queue");
        core.doorbell.ring();
    }
}

fn reject(mut stream: Socket, instance: &Instance) {
    instance.rejected_connections.fetch_add(1, Ordering::Relaxed);
    let _ = stream.write_all(b"ERROR Too many open connections\r\n");
}
