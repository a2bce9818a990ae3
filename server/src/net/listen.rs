//! Binding the addresses of `-l`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

/// What the kernel is asked to queue for a UDP socket in each direction. It may grant less.
const UDP_QUEUE_BYTES: usize = 4 << 20;
/// io_uring holds an ended server's UDP sockets for a moment, so a restart waits this long for them.
const UDP_RELEASE_WAIT: Duration = Duration::from_secs(2);
const UDP_RETRY: Duration = Duration::from_millis(10);
const NO_TLS: &str = "notls:";

/// A socket that listens.
pub struct Bound {
    pub socket: Socket,
    pub address: SocketAddr,
    /// Its `-l` address starts with `notls:`, so it stays unencrypted under `-Z`.
    pub is_plaintext: bool,
}

/// Listens on each of `hosts`, or on loopback if there are none. With port 0 the first socket
/// takes any port, and the others the same.
pub fn tcp(hosts: &[String], port: u16, backlog: i32) -> Result<Vec<Bound>> {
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

/// Binds UDP sockets, with the same rules for hosts and ports as [`tcp`].
pub fn udp(hosts: &[String], port: u16) -> Result<Vec<Bound>> {
    bind_all(hosts, port, "-U", |address| {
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
    hosts: &[String],
    mut port: u16,
    port_flag: &str,
    bind: impl Fn(SocketAddr) -> io::Result<Socket>,
) -> Result<Vec<Bound>> {
    let bind = |address, is_plaintext| {
        let socket = bind(address)?;
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        io::Result::Ok(Bound { socket, address, is_plaintext })
    };
    let mut sockets: Vec<Bound> = Vec::new();
    let loopback = [Ipv4Addr::LOCALHOST.to_string()];
    for host in if hosts.is_empty() { &loopback } else { hosts } {
        let exempt = host.trim().strip_prefix(NO_TLS);
        let addresses = resolve(exempt.unwrap_or(host.trim()), port)
            .with_context(|| format!("cannot resolve {host:?}; give -l an address of this host"))?;
        let several = addresses.len() > 1;
        for mut address in addresses {
            address.set_port(if address.port() == 0 { port } else { address.port() });
            if sockets.iter().any(|bound| bound.address == address) {
                continue;
            }
            match bind(address, exempt.is_some()) {
                Ok(bound) => {
                    port = if port == 0 { bound.address.port() } else { port };
                    sockets.push(bound);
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
        sockets.extend(bind((Ipv6Addr::LOCALHOST, port).into(), false));
    }
    anyhow::ensure!(!sockets.is_empty(), "no address of -l can be used here; give another");
    Ok(sockets)
}

fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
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
