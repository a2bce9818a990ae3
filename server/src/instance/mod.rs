//! What all threads of a running server share.

mod cluster;
mod cores;
mod reloads;
mod settings;
mod totals;

use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Instant;

pub use cluster::Cluster;
pub use cores::{CoreHandle, Cores, NewConnection};
pub use reloads::{Refresh, Reload, Reloads};
pub use settings::{Limits, Listening};
use windrow_engine::nonblocking::Store;

use crate::access::Access;
use crate::catch_up::CatchUp;
use crate::metrics::Baseline;
use crate::net::tls_config::Tls;
use crate::storage::health::HealthMonitor;

/// No field is assigned after the start. State that changes is private to the type that guards it.
pub struct Instance {
    pub store: Store,
    pub limits: Limits,
    pub access: Access,
    pub tls: Option<Tls>,
    pub cluster: Option<Cluster>,
    pub catch_up: Option<Arc<CatchUp>>,
    pub reloads: Reloads,
    pub drive_health: HealthMonitor,
    /// Only the admin port reports latencies, so without one the cores do not measure them.
    pub records_latency: bool,
    pub listening: Listening,
    /// `uring` or `epoll`.
    pub net_backend: &'static str,
    pub cores: Cores,
    /// Every core takes requests from all of these.
    pub udp_sockets: Vec<UdpSocket>,
    pub started: Instant,
    pub baseline: Baseline,
}
