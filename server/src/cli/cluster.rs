//! Whether the flags let a node catch up, and with which secret.

use std::time::Instant;

use anyhow::{Result, ensure};
use windrow_engine::Durability;

use super::ServeOptions;
use crate::catch_up::{Secret, Settings};

impl ServeOptions {
    /// The record of changes lists keys, so it needs a secret wherever not every client may do that.
    pub(super) fn catches_up(&self) -> bool {
        let is_guarded = self.security.excludes_udp() || self.disable_dumping;
        self.cluster.is_some() && (self.cluster_secret.is_some() || !is_guarded)
    }

    pub fn catch_up(&self) -> Result<Option<Settings>> {
        ensure!(
            self.cluster.is_some() || self.cluster_secret.is_none(),
            "--cluster-secret has no effect without a list of nodes; add --cluster"
        );
        if self.cluster.is_some() && !self.catches_up() {
            tracing::warn!(
                "this node does not catch up, so after an outage it serves values that were changed \
                 on other nodes meanwhile; with logins, tenants, TLS or -X, give every node the same \
                 --cluster-secret"
            );
        }
        if !self.catches_up() {
            return Ok(None);
        }
        let usual =
            if self.disable_evictions { Durability::Always } else { Durability::Consistent };
        Ok(Some(Settings {
            secret: Secret::load(self.cluster_secret.as_deref())?,
            drops: !self.disable_evictions,
            durability: self.durability.unwrap_or(usual),
            started: Instant::now(),
        }))
    }
}
