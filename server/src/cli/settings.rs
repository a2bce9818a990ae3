//! Turns the flags into the engine's configuration and the server's limits, and divides `-m`
//! between the two.

use anyhow::{Result, ensure};
use windrow_engine::Config;
use windrow_engine::tenants::TENANTS_MAX;

use super::ServeOptions;
use crate::admin::Admin;
use crate::instance::Limits;
use crate::metrics::Counters;
use crate::net::tls_config::Tls;
use crate::storage::default_path;

/// The program's code and libraries, and its main thread. SPDK brings OpenSSL with it.
const BASE_BYTES: u64 = if cfg!(feature = "spdk") { 9 << 20 } else { 6 << 20 };
/// A core's stack and its network ring.
const BASE_BYTES_PER_CORE: u64 = 384 << 10;
/// A tenant's profile, here and in the engine's list.
const TENANT_BYTES: u64 = 2 << 10;
/// With this much memory the engine can start far enough to report how much more it needs.
const ENGINE_BYTES_MIN: u64 = 8 << 20;

impl ServeOptions {
    /// The engine's configuration. Its list of devices is empty if the flags name none.
    pub fn config(&self, cores: usize) -> Result<Config> {
        let mut config = self.storage.config();
        config.devices = self.devices();
        config.cores = cores;
        config.memory_bytes = self.engine_bytes(cores)?;
        config.durability = self.durability.unwrap_or_default();
        config.evict = !self.disable_evictions;
        config.accept_damage = self.accept_damage;
        config.auto_format = self.auto_format;
        config.start_empty = self.start_empty;
        config.discard_after = self.discard_after;
        config.hot_cache_bytes = self.hot_cache;
        config.compress = self.compress;
        config.write_budget_bytes = self.write_budget;
        config.default_file_bytes = default_path::size_bytes(self.memory_limit);
        config.tenants = self.security.tenants;
        Ok(config)
    }

    pub fn limits(&self) -> Limits {
        Limits {
            memory_bytes: self.memory_limit,
            connections: self.conn_limit,
            item_bytes: self.max_item_size,
            evict: !self.disable_evictions,
            cas: !self.disable_cas,
            may_flush: !self.disable_flush_all,
            may_shut_down: self.enable_shutdown,
            may_dump: !self.disable_dumping,
            protocol: self.protocol(),
            requests_per_turn: self.max_reqs_per_event,
            idle_timeout: self.idle_timeout(),
        }
    }

    /// The part of `-m` that is left for the engine after the server's own needs.
    fn engine_bytes(&self, cores: usize) -> Result<u64> {
        let tenant_bytes = TENANT_BYTES + (cores * size_of::<Counters>()) as u64;
        let extras = [
            (
                self.security.enable_ssl,
                "-Z with this -c",
                self.conn_limit as u64 * Tls::CONNECTION_BYTES,
            ),
            (self.security.tenants, "--tenants", TENANTS_MAX as u64 * tenant_bytes),
            (self.security.admin.is_some(), "--admin", Admin::MEMORY_BYTES),
        ];
        let (flags, bytes): (Vec<_>, Vec<_>) = extras
            .into_iter()
            .filter_map(|(is_on, flag, bytes)| is_on.then_some((flag, bytes)))
            .unzip();
        let own_bytes = BASE_BYTES + BASE_BYTES_PER_CORE * cores as u64 + bytes.iter().sum::<u64>();
        ensure!(
            flags.is_empty() || self.memory_limit >= own_bytes + ENGINE_BYTES_MIN,
            "-m is too low for {}; raise it to {} or more",
            flags.join(" and "),
            (own_bytes + ENGINE_BYTES_MIN).div_ceil(1 << 20)
        );
        Ok(self.memory_limit.saturating_sub(own_bytes))
    }
}
