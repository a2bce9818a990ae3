//! Sets catching up going.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use core_affinity::CoreId;
use windrow_engine::nonblocking::{Store, UnstartedWorker};

use crate::catch_up::{CatchUp, Links, Settings};
use crate::instance::{Cluster, Instance};
use crate::net::listen::Service;
use crate::net::tls_config::Verify;

/// `paused` is how long the process that this one replaces has left its clients waiting, if any has.
pub fn prepare(
    (settings, cluster): (Option<Settings>, Option<&Cluster>),
    store: &Store,
    cores: &[UnstartedWorker],
    paused: Option<Duration>,
) -> Option<Arc<CatchUp>> {
    let doorbells = cores.iter().map(UnstartedWorker::doorbell).collect();
    Some(Arc::new(CatchUp::new(settings?, store, cluster?.nodes(), doorbells, paused)))
}

/// Starts the thread that talks to the peers. `services` are those of the TCP listeners, in order.
pub fn start(
    instance: &Arc<Instance>,
    services: impl Iterator<Item = Service>,
    data_cpus: &[CoreId],
) -> Result<Option<Links>> {
    let Some(catch_up) = instance.catch_up.clone() else { return Ok(None) };
    let own: Vec<_> = instance.listening.tcp.iter().copied().zip(services).collect();
    let instance = Arc::clone(instance);
    // Nodes are set up alike, so a peer's port is taken to be as this node's of the same number.
    // Other hosts reach no listener on loopback, so those count last.
    let tls = Box::new(move |port| {
        let likest = own.iter().min_by_key(|(address, service)| {
            let is_other = address.port() != port;
            (is_other, is_other && service.tls.is_none(), address.ip().is_loopback())
        });
        let verify = likest.map_or(Some(Verify::Never), |(_, service)| service.tls);
        instance.tls.as_ref().zip(verify).map(|(tls, verify)| tls.client_config(verify))
    });
    Links::start(catch_up, tls, data_cpus).map(Some).context("cannot start a thread")
}
