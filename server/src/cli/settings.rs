//! Turns the flags into the engine's configuration and the server's limits, and divides `-m`
//! between the two.

use anyhow::{Result, ensure};
use windrow_engine::tenants::TENANTS_MAX;
use windrow_engine::{Config, DeviceSpec};

use super::ServeOptions;
use crate::admin::Admin;
use crate::catch_up::CatchUp;
use crate::instance::Limits;
use crate::metrics::Counters;
use crate::net::tls_config::Tls;
use crate::process::cpus::Cpus;
use crate::process::numa::Nodes;
use crate::storage::default_size;
use crate::traffic::{Tables, Traffic};

/// The program's code and libraries, and its main thread. SPDK brings OpenSSL with it.
const BASE_BYTES: u64 = if cfg!(feature = "spdk") { 9 << 20 } else { 6 << 20 };
/// A core's stack and its network ring.
const BASE_BYTES_PER_CORE: u64 = 384 << 10;
/// A tenant's profile, here and in the engine's list.
const TENANT_BYTES: u64 = 2 << 10;
/// With this much memory the engine can start far enough to report how much more it needs.
const ENGINE_BYTES_MIN: u64 = 8 << 20;
/// About what the engine needs for one drive, and for each core. Cores and TLS connections are
/// limited so that this much is left.
const ENGINE_BYTES: u64 = 11 << 20;
const ENGINE_BYTES_PER_CORE: u64 = 3 << 19;
/// `-c` is not lowered to fewer TLS connections than this.
const TLS_CONNECTIONS_MIN: u64 = 64;

impl ServeOptions {
    pub fn cpus(&self, nodes: &Nodes) -> Result<Cpus> {
        let spare_bytes = self.memory_limit.saturating_sub(BASE_BYTES + ENGINE_BYTES);
        let memory_allows = spare_bytes / (BASE_BYTES_PER_CORE + ENGINE_BYTES_PER_CORE);
        Cpus::find(self.cores.as_ref(), self.threads, memory_allows.max(1) as usize, nodes)
    }

    /// The engine's configuration.
    pub fn config(&self, devices: Vec<DeviceSpec>, cores: usize) -> Result<Config> {
        let mut config = self.storage.config()?;
        self.set_devices(&mut config, devices);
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
        config.tenants = self.security.tenants;
        config.hands_over = true;
        Ok(config)
    }

    pub fn set_devices(&self, config: &mut Config, devices: Vec<DeviceSpec>) {
        config.default_file_bytes = default_size::file_bytes(self.memory_limit, &devices);
        config.devices = devices;
    }

    pub fn limits(&self, cores: usize) -> Limits {
        let connections = self.connections(cores);
        if connections < self.conn_limit {
            tracing::warn!(
                "lowering -c from {} to {connections}, as each TLS connection takes {} KiB of -m; \
                 raise -m for more",
                self.conn_limit,
                Tls::CONNECTION_BYTES >> 10
            );
        }
        Limits {
            connections,
            item_bytes: self.max_item_size,
            evict: !self.disable_evictions,
            cas: !self.disable_cas,
            may_flush: !self.disable_flush_all,
            may_shut_down: self.enable_shutdown,
            may_dump: !self.disable_dumping,
            may_watch: !self.disable_dumping && !self.disable_watch,
            protocol: self.protocol(),
            requests_per_turn: self.max_reqs_per_event,
            idle_timeout: self.idle_timeout(),
        }
    }

    pub fn traffic(&self, cores: usize) -> Traffic {
        Traffic::new(
            self.memory_limit,
            cores,
            Tables::new(!self.disable_dumping, self.prefix_delimiter),
        )
    }

    /// The limit of `-c`. If `-m` cannot hold that many TLS connections, they get half of it.
    fn connections(&self, cores: usize) -> usize {
        let (own_bytes, _) = self.own_bytes(cores, 0);
        let engine_bytes = ENGINE_BYTES + ENGINE_BYTES_PER_CORE * cores as u64;
        let fitting =
            self.memory_limit.saturating_sub(own_bytes + engine_bytes) / Tls::CONNECTION_BYTES;
        if !self.security.enable_ssl || self.conn_limit as u64 <= fitting {
            return self.conn_limit;
        }
        let lowered = fitting.min(self.memory_limit / 2 / Tls::CONNECTION_BYTES);
        self.conn_limit.min(lowered.max(TLS_CONNECTIONS_MIN) as usize)
    }

    /// The part of `-m` that is left for the engine after the server's own needs.
    pub fn engine_bytes(&self, cores: usize) -> Result<u64> {
        let (own_bytes, flags) = self.own_bytes(cores, self.connections(cores));
        ensure!(
            flags.is_empty() || self.memory_limit >= own_bytes + ENGINE_BYTES_MIN,
            "-m is too low for {}; raise it to {} or more",
            flags.join(" and "),
            (own_bytes + ENGINE_BYTES_MIN).div_ceil(1 << 20)
        );
        Ok(self.memory_limit.saturating_sub(own_bytes))
    }

    /// The server's own needs, and the flags that add to them.
    fn own_bytes(&self, cores: usize, connections: usize) -> (u64, Vec<&'static str>) {
        let tenant_bytes =
            TENANT_BYTES + Traffic::TENANT_BYTES + (cores * size_of::<Counters>()) as u64;
        let catch_up_bytes = CatchUp::memory_bytes(self.memory_limit, cores);
        let extras = [
            (self.catches_up(), "--cluster", catch_up_bytes),
            (self.security.enable_ssl, "-Z", connections as u64 * Tls::CONNECTION_BYTES),
            (self.security.tenants, "--tenants", TENANTS_MAX as u64 * tenant_bytes),
            (self.security.admin.is_some(), "--admin", Admin::MEMORY_BYTES),
        ];
        let (flags, bytes): (Vec<_>, Vec<_>) = extras
            .into_iter()
            .filter_map(|(is_on, flag, bytes)| is_on.then_some((flag, bytes)))
            .unzip();
        (BASE_BYTES + BASE_BYTES_PER_CORE * cores as u64 + bytes.iter().sum::<u64>(), flags)
    }
}
