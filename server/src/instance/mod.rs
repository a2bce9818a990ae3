//! What all threads of a running server share.

mod cluster;
mod cores;
mod memory_limit;
mod reloads;
mod settings;
mod totals;

use std::collections::HashMap;
use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Instant;

pub use cluster::Cluster;
pub use cores::{CoreHandle, Cores, Drain, NewConnection};
pub use memory_limit::MemoryLimit;
pub use reloads::{Outcome, Reload, Reloads};
pub use settings::{Limits, Listening};
use windrow_engine::nonblocking::{KeySpace, Store};

use crate::access::{Access, Session};
use crate::catch_up::CatchUp;
use crate::history::History;
use crate::metrics::Baseline;
use crate::net::tls_config::Tls;
use crate::protocol::text::Topics;
use crate::storage::health::HealthMonitor;
use crate::traffic::{Traffic, Watch};

/// No field is assigned after the start. State that changes is private to the type that guards it.
pub struct Instance {
    pub store: Store,
    pub limits: Limits,
    pub memory_limit: MemoryLimit,
    pub access: Access,
    pub tls: Option<Tls>,
    pub cluster: Option<Cluster>,
    pub catch_up: Option<Arc<CatchUp>>,
    pub reloads: Reloads,
    pub drive_health: HealthMonitor,
    pub traffic: Arc<Traffic>,
    /// It is kept only with an admin port. The cores measure no latencies without one either.
    pub history: Option<History>,
    pub listening: Listening,
    /// `uring` or `epoll`.
    pub net_backend: &'static str,
    pub cores: Cores,
    /// Every core takes requests from all of these.
    pub udp_sockets: Vec<UdpSocket>,
    pub started: Instant,
    pub baseline: Baseline,
}

impl Instance {
    /// None if there are too many watchers. `core` is the connection's.
    pub fn watch(&self, session: &Session, topics: Topics, core: usize) -> Option<Watch> {
        let evictions = session.tenant().map_or(0, |tenant| tenant.usage(&self.store).evictions);
        self.traffic.watch(
            (session.key_space(), evictions),
            topics,
            &self.cores.handle(core).doorbell,
        )
    }

    pub fn tenant_names(&self) -> HashMap<KeySpace, Box<str>> {
        let tenants = self.access.tenants.iter().flat_map(|registry| registry.read().tenants());
        tenants.map(|tenant| (tenant.space, tenant.name.clone())).collect()
    }
}
