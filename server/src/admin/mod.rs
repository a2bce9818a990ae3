//! The admin port: HTTP on a thread of its own, which no get waits for.
//!
//! ```text
//! routes ─┬─ metrics      the dashboard's files are built in, and it uses these two
//!         └─ api ── fields
//! ```

mod api;
mod fields;
mod metrics;
mod routes;

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use core_affinity::CoreId;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use routes::Router;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::instance::Instance;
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

impl Admin {
    /// The memory of the admin port's threads and connections, and of a thousand tenants' metrics.
    pub const MEMORY_BYTES: u64 = 6 << 20;

    pub fn bind(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address).with_context(|| {
            format!("cannot listen on {address} (give --admin a HOST:PORT that is free)")
        })?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener })
    }

    /// Starts the admin thread, which serves until the process ends.
    pub fn start(self, instance: &Arc<Instance>, data_cpus: &[CoreId]) -> Result<()> {
        let scheme = if instance.tls.is_some() { "https" } else { "http" };
        tracing::info!("the admin port is {scheme}://{}", self.listener.local_addr()?);
        let router = Arc::new(Router { instance: Arc::clone(instance) });
        let mut cpus = sched_getaffinity(None)?;
        data_cpus.iter().for_each(|cpu| cpus.unset(cpu.id));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .build()?;
        let listener =
            runtime.block_on(async { tokio::net::TcpListener::from_std(self.listener) })?;
        let body = move || {
            // This fails if the data cores have every CPU, and then it shares them.
            let _ = sched_setaffinity(None, &cpus);
            runtime.block_on(accept(listener, router));
        };
        std::thread::Builder::new().name("admin".to_owned()).spawn(body)?;
        Ok(())
    }
}

async fn accept(listener: tokio::net::TcpListener, router: Arc<Router>) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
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
                None => serve_connection(stream, router).await,
                Some(acceptor) => {
                    if let Ok(Ok(stream)) =
                        tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await
                    {
                        serve_connection(stream, router).await;
                    }
                }
            }
            drop(place);
        }));
    }
}

async fn serve_connection(stream: impl AsyncRead + AsyncWrite + Unpin, router: Arc<Router>) {
    let service = service_fn(|request| {
        let router = Arc::clone(&router);
        async move { Ok::<_, Infallible>(router.respond(request).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT);
    builder.keep_alive(false).max_buf_size(HEADER_BYTES_MAX);
    if let Err(cause) = builder.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!("an admin connection has failed: {cause}");
    }
}
