//! Listening sockets, and handing their connections to the cores.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::instance::Instance;

const BACKLOG: i32 = 4096;
/// How long accepting rests when descriptors or a core's queue have run out.
const REST: Duration = Duration::from_millis(10);

/// Listens on each of `hosts`, or on loopback if there are none. With port 0 the first socket
/// takes any port, and the others the same.
pub fn bind(hosts: &[String], mut port: u16) -> Result<Vec<TcpListener>> {
    let mut listeners: Vec<TcpListener> = Vec::new();
    let loopback = [Ipv4Addr::LOCALHOST.to_string()];
    for host in if hosts.is_empty() { &loopback } else { hosts } {
        let addresses = resolve(host.trim(), port)
            .with_context(|| format!("cannot resolve {host:?}; give -l an address of this host"))?;
        let several = addresses.len() > 1;
        let mut failure = None;
        for mut address in addresses {
            address.set_port(if address.port() == 0 { port } else { address.port() });
            if listeners.iter().any(|other| other.local_addr().is_ok_and(|bound| bound == address))
            {
                continue;
            }
            match listen(address) {
                Ok(listener) => {
                    port = if port == 0 { listener.local_addr()?.port() } else { port };
                    listeners.push(listener);
                }
                // A name may have an address of a family that this host lacks.
                Err(cause)
                    if several && address.is_ipv6() && cause.kind() != io::ErrorKind::AddrInUse => {
                }
                Err(cause) => failure = Some((address, cause)),
            }
        }
        if let Some((address, cause)) = failure {
            return Err(cause).context(format!("cannot listen on {address} (change -l or -p)"));
        }
    }
    if hosts.is_empty() {
        // Clients may resolve `localhost` to either family.
        listeners.extend(listen((Ipv6Addr::LOCALHOST, port).into()));
    }
    anyhow::ensure!(!listeners.is_empty(), "no address of -l can be used here; give another");
    Ok(listeners)
}

fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    match bare.parse::<IpAddr>() {
        Ok(address) => Ok(vec![(address, port).into()]),
        Err(_) if host.contains(':') => Ok(host.to_socket_addrs()?.collect()),
        Err(_) => Ok((host, port).to_socket_addrs()?.collect()),
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these two.
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Gives the connections that are waiting, up to a backlog's worth, to the least busy cores.
pub fn accept(listener: &TcpListener, instance: &Instance) {
    for _ in 0..BACKLOG {
        let cores = instance.cores.iter().filter(|core| !core.arrivals.is_full());
        let Some(core) = cores.min_by_key(|core| core.connections.load(Ordering::Relaxed)) else {
            return std::thread::sleep(REST);
        };
        let stream = match listener.accept() {
            Ok((stream, peer)) => {
                tracing::trace!("connection from {peer}");
                stream
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
            Err(cause) => {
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
        core.arrivals.push(stream.into()).expect("only this thread fills the queue");
        core.doorbell.ring();
    }
}

fn reject(mut stream: TcpStream, instance: &Instance) {
    instance.rejected_connections.fetch_add(1, Ordering::Relaxed);
    let _ = stream.write_all(b"ERROR Too many open connections\r\n");
}
