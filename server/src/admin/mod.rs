//! The admin port: HTTP on a thread of its own, which no get waits for.
//!
//! ```text
//! routes ─┬─ metrics      the dashboard's files are built in, and it uses all three
//!         ├─ history      what the meter has taken
//!         └─ api ── keys, export ── fields
//! ```

mod api;
mod export;
mod fields;
mod history;
mod keys;
mod meter;
mod metrics;
mod routes;

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use core_affinity::CoreId;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use routes::Router;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use socket2::{Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, oneshot};
use tokio_rustls::TlsAcceptor;

use crate::instance::Instance;
use crate::net::listen::Inherited;
use crate::net::tls_config::Verify;

const CONNECTIONS_MAX: usize = 64;
const HEADER_BYTES_MAX: usize = 16 << 10;
/// The time allowed for the TLS handshake, and then again for the request's header.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection carries one request, and has this long for it.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// The admin port, bound and not yet served.
pub struct Admin {
    listener: TcpListener,
}

/// The admin thread. It serves until it is stopped, or the process ends.
pub struct AdminThread {
    stop: Option<oneshot::Sender<Duration>>,
    thread: JoinHandle<()>,
}

impl AdminThread {
    /// Takes no more connections, and gives those that it has this long.
    pub fn stop(&mut self, patience: Duration) {
        self.stop.take().map(|stop| stop.send(patience));
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }
}

impl Admin {
    /// The memory of the admin port's threads and connections, of the history, and of a thousand
    /// tenants' metrics.
    pub const MEMORY_BYTES: u64 = 7 << 20;

    pub fn bind(address: &str, inherited: &mut Inherited) -> Result<Self> {
        let mut addresses = address.to_socket_addrs().into_iter().flatten();
        let kept = addresses.find_map(|address| inherited.take_bound(Type::STREAM, address));
        let listener = kept.map_or_else(|| TcpListener::bind(address), |kept| Ok(kept.into()));
        let listener = listener.with_context(|| {
            format!("cannot listen on {address} (give --admin a HOST:PORT that is free)")
        })?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener })
    }

    /// A copy of its socket.
    pub fn socket(&self) -> io::Result<Socket> {
        self.listener.try_clone().map(Into::into)
    }

    pub fn start(&self, instance: &Arc<Instance>, data_cpus: &[CoreId]) -> Result<AdminThread> {
        let scheme = if instance.tls.is_some() { "https" } else { "http" };
        tracing::info!("the admin port is {scheme}://{}", self.listener.local_addr()?);
        let router = Arc::new(Router { instance: Arc::clone(instance) });
        let mut cpus = sched_getaffinity(None)?;
        data_cpus.iter().for_each(|cpu| cpus.unset(cpu.id));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .build()?;
        let listener = runtime
            .block_on(async { tokio::net::TcpListener::from_std(self.listener.try_clone()?) })?;
        let (stop, stopped) = oneshot::channel();
        let body = move || {
            // This fails if the data cores have every CPU, and then it shares them.
            let _ = sched_setaffinity(None, &cpus);
            runtime.block_on(serve(listener, router, stopped));
            runtime.shutdown_background();
        };
        let thread = std::thread::Builder::new().name("admin".to_owned()).spawn(body)?;
        Ok(AdminThread { stop: Some(stop), thread })
    }
}

async fn serve(
    listener: tokio::net::TcpListener,
    router: Arc<Router>,
    stopped: oneshot::Receiver<Duration>,
) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    tokio::spawn(meter::run(Arc::clone(&router.instance)));
    let accepting = tokio::spawn(accept(listener, router, Arc::clone(&places)));
    let Ok(patience) = stopped.await else { return drop(accepting.await) };
    accepting.abort();
    let _ = tokio::time::timeout(patience, places.acquire_many(CONNECTIONS_MAX as u32)).await;
}

async fn accept(listener: tokio::net::TcpListener, router: Arc<Router>, places: Arc<Semaphore>) {
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((stream, from)) = listener.accept().await else {
            // Descriptors have run out, which the data port reports.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let router = Arc::clone(&router);
        tokio::spawn(tokio::time::timeout(CONNECTION_TIMEOUT, async move {
            match router
                .instance
                .tls
                .as_ref()
                .map(|tls| TlsAcceptor::from(tls.config(Verify::Never)))
            {
                None => serve_connection(stream, from, router).await,
                Some(acceptor) => {
                    if let Ok(Ok(stream)) =
                        tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await
                    {
                        serve_connection(stream, from, router).await;
                    }
                }
            }
            drop(place);
        }));
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    from: SocketAddr,
    router: Arc<Router>,
) {
    let service = service_fn(|request| {
        let router = Arc::clone(&router);
        async move { Ok::<_, Infallible>(router.respond(request, from).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT);
    builder.keep_alive(false).max_buf_size(HEADER_BYTES_MAX);
    if let Err(cause) = builder.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!("an admin connection has failed: {cause}");
    }
}
