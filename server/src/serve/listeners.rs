//! The sockets that a server listens on: bound anew, or kept from before an upgrade in place.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;

use anyhow::Result;
use socket2::{SockRef, Socket, Type};

use crate::admin::Admin;
use crate::cli::ServeOptions;
use crate::instance::Listening;
use crate::net::listen::{self, Bound, Endpoint, Inherited, Service};
use crate::net::unix_socket::{self, SocketFile};

/// Copies of a server's sockets, for the program that is to take over.
#[derive(Default)]
pub struct Sockets {
    pub admin: Inherited,
    pub data: Inherited,
}

pub struct Listeners {
    pub admin: Option<Admin>,
    /// Those for TCP, and the Unix socket.
    pub streams: Vec<(Socket, Service)>,
    udp: Vec<Bound>,
    /// The Unix socket from before an upgrade, until [`Self::listen_on_path`].
    old_unix: Option<Socket>,
    pub listening: Listening,
}

impl Listeners {
    pub fn bind(options: &ServeOptions, Sockets { mut admin, mut data }: Sockets) -> Result<Self> {
        let (endpoints, backlog) = (options.endpoints()?, options.listen_backlog as i32);
        let admin =
            options.security.admin.as_deref().map(|address| Admin::bind(address, &mut admin));
        let admin = admin.transpose()?;
        let tcp = options.tcp_port().map(|port| listen::tcp(&endpoints, port, backlog, &mut data));
        let tcp = tcp.transpose()?.unwrap_or_default();
        let udp = options.udp_port().map(|port| bind_udp(&endpoints, port, tcp.first(), &mut data));
        let udp = udp.transpose()?.unwrap_or_default();
        let addresses = |all: &[Bound]| all.iter().map(|bound| bound.address).collect();
        Ok(Self {
            admin,
            listening: Listening {
                tcp: addresses(&tcp),
                udp: addresses(&udp),
                unix: options.unix_socket.clone(),
                unix_mask: options.unix_mask,
                backlog: options.listen_backlog,
            },
            streams: tcp.into_iter().map(|bound| (bound.socket, bound.service)).collect(),
            udp,
            old_unix: data.take(Type::STREAM, |address| address.is_unix()),
        })
    }

    /// Those of the TCP listeners come first, in order.
    pub fn services(&self) -> impl Iterator<Item = Service> {
        self.streams.iter().map(|&(_, service)| service)
    }

    /// Whether `-s` names the socket from before an upgrade.
    pub fn keeps_unix_socket(&self) -> bool {
        let old = self.old_unix.as_ref().and_then(|socket| socket.local_addr().ok());
        old.is_some_and(|old| old.as_pathname() == self.listening.unix.as_deref())
    }

    /// Adds the socket of `-s`. Its file must be made as the user, who later removes it.
    pub fn listen_on_path(&mut self, options: &ServeOptions) -> Result<Option<SocketFile>> {
        let (is_kept, backlog) = (self.keeps_unix_socket(), options.listen_backlog as i32);
        let old = self.old_unix.take().and_then(|socket| Some((SocketFile::of(&socket)?, socket)));
        let (socket, file) = match (old.filter(|_| is_kept), &options.unix_socket) {
            (Some((file, socket)), _) => {
                // The socket works whether or not its file can be reached.
                if let Err(error) = file.set_permissions(options.unix_mask) {
                    tracing::warn!("{error:#}");
                }
                (socket, file)
            }
            (None, Some(path)) => unix_socket::listen(path, options.unix_mask, backlog)?,
            (None, None) => return Ok(None),
        };
        self.streams.push((socket, Service { tls: None, protocol: options.protocol() }));
        Ok(Some(file))
    }

    /// The first port that is bound. A server on a Unix socket has none.
    pub fn port(&self) -> Option<u16> {
        self.listening.tcp.iter().chain(&self.listening.udp).map(SocketAddr::port).next()
    }

    pub fn udp_sockets(&self) -> io::Result<Vec<UdpSocket>> {
        self.udp.iter().map(|bound| bound.socket.try_clone().map(Into::into)).collect()
    }

    /// How a connection from before an upgrade is served, if a listener without TLS has its address.
    pub fn plain_service_of(&self, connection: &impl AsFd) -> Option<Service> {
        let own = SockRef::from(connection).local_addr().ok()?;
        let service = match own.as_socket() {
            Some(own) => {
                let covers = |address: &SocketAddr| {
                    let is_any =
                        address.ip().is_unspecified() && address.is_ipv4() == own.is_ipv4();
                    address.port() == own.port() && (is_any || address.ip() == own.ip())
                };
                self.streams[self.listening.tcp.iter().position(covers)?].1
            }
            None => self.listening.unix.as_ref().and(self.streams.last())?.1,
        };
        service.tls.is_none().then_some(service)
    }

    pub fn copy_sockets(&self) -> io::Result<Sockets> {
        let streams = self.streams.iter().map(|(socket, _)| socket);
        let data = streams.chain(self.udp.iter().map(|bound| &bound.socket)).map(Socket::try_clone);
        Ok(Sockets {
            admin: Inherited(self.admin.iter().map(Admin::socket).collect::<io::Result<_>>()?),
            data: Inherited(data.collect::<io::Result<_>>()?),
        })
    }

    pub fn log(&self) {
        let Listening { tcp, udp, unix, .. } = &self.listening;
        tcp.iter().for_each(|address| tracing::info!("listening on {address}"));
        udp.iter().for_each(|address| tracing::info!("taking UDP requests on {address}"));
        unix.iter().for_each(|path| tracing::info!("listening at {}", path.display()));
    }
}

/// Some clients take one number for both ports, so `-U -1` uses the TCP port's number if that is
/// free.
fn bind_udp(
    endpoints: &[Endpoint],
    port: u16,
    tcp: Option<&Bound>,
    inherited: &mut Inherited,
) -> Result<Vec<Bound>> {
    let tcp = tcp.filter(|_| port == 0);
    let alike = tcp.and_then(|tcp| listen::udp(endpoints, tcp.address.port(), inherited).ok());
    alike.map_or_else(|| listen::udp(endpoints, port, inherited), Ok)
}
