//! All that a start needs and can fail at, short of the store. An upgrade's check does the same.

use anyhow::Result;

use super::listeners::{Listeners, Sockets};
use crate::access::{Tokens, Users};
use crate::catch_up;
use crate::cli::ServeOptions;
use crate::instance::Cluster;
use crate::net::tls_config::Tls;
use crate::process::cpus::Cpus;
use crate::process::file_limit;
use crate::process::numa::Nodes;
use crate::process::user::RunAs;

pub struct Prepared {
    pub nodes: Nodes,
    pub cpus: Cpus,
    pub tls: Option<Tls>,
    pub users: Users,
    pub tokens: Tokens,
    pub cluster: Option<Cluster>,
    pub catch_up: Option<catch_up::Settings>,
    pub listeners: Listeners,
}

impl Prepared {
    /// Secrets are read before privileges are dropped, and before a mistake in them could leave a new
    /// store behind. So are the ports bound, and early clients queue on them.
    pub fn new(options: &ServeOptions, user: &RunAs, inherited: Sockets) -> Result<Self> {
        let nodes = Nodes::of(&options.devices());
        let cpus = options.cpus(&nodes)?;
        options.net.probe()?;
        file_limit::raise(options.descriptors(cpus.cores));
        Ok(Self {
            nodes,
            cpus,
            tls: user.with_access(|| options.tls())?,
            users: user.with_access(|| options.security.users())?,
            tokens: user.with_access(|| options.security.tokens())?,
            cluster: user
                .with_access(|| options.cluster.as_deref().map(Cluster::load).transpose())?,
            catch_up: user.with_access(|| options.catch_up())?,
            listeners: Listeners::bind(options, inherited)?,
        })
    }
}
