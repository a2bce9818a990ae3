//! What one core has served, under memcached's names.

use windrow_engine::metrics::{Counter, Latencies};

use crate::protocol::Command;

macro_rules! counters {
    ($($name:ident)*) => {
        /// Each set of counters is written by one core. The alignment keeps other cores off its
        /// cache lines.
        #[derive(Debug, Default)]
        #[repr(align(128))]
        pub struct Counters {
            $(pub $name: Counter,)*
            /// The misses that will never be put down to a cause.
            pub written_off_misses: Counter,
            /// Of all requests. It is kept only for tenants.
            pub latency: Latencies,
        }

        impl Counters {
            pub fn add_all(&mut self, other: &Self) {
                $(self.$name.add(other.$name.get());)*
            }
            /// Each count's name, and its sum over all cores.
            pub fn totals<'a>(
                cores: impl Iterator<Item = &'a Self> + Clone,
            ) -> impl Iterator<Item = (&'static str, u64)> {
                [$((stringify!($name), cores.clone().map(|core| core.$name.get()).sum())),*]
                    .into_iter()
            }
        }
    };
}

counters! {
    conn_yields
    cmd_get cmd_set cmd_flush cmd_touch cmd_delete cmd_arithmetic
    get_hits get_misses
    get_never_stored get_expired get_evicted get_deleted get_flushed
    model_misses_half model_misses_same model_misses_2x model_misses_4x
    delete_misses delete_hits
    incr_misses incr_hits decr_misses decr_hits
    cas_misses cas_hits cas_badval
    touch_hits touch_misses
    gat_hits gat_misses hot_cache_hits
    store_too_large store_no_memory
    bytes_read bytes_written
    stalled_kicks idle_kicks
    auth_cmds auth_errors ssl_handshake_errors throttled
    request_errors server_errors
}

impl Counters {
    /// The causes of misses. Each one's count is its name after `get_`.
    pub const MISS_CAUSES: [&str; 5] = ["never_stored", "expired", "evicted", "deleted", "flushed"];

    /// Puts a sampled miss, which stands for `weight` of them, down to its cause. The causes never add
    /// up to more than the misses, and those of a busy key outside the sample get none.
    pub fn explain_miss(&self, cause: &Counter, weight: u64) {
        const BACKLOG_SAMPLES: u64 = 64;
        let causes = [
            &self.get_never_stored,
            &self.get_expired,
            &self.get_evicted,
            &self.get_deleted,
            &self.get_flushed,
        ];
        let settled = causes.map(Counter::get).iter().sum::<u64>() + self.written_off_misses.get();
        let backlog = self.get_misses.get() + self.gat_misses.get() - settled;
        cause.add(weight.min(backlog));
        self.written_off_misses.add(backlog.saturating_sub(weight.saturating_mul(BACKLOG_SAMPLES)));
    }
}

/// Histograms of the time from parsing a request to sending its reply, on one core.
#[derive(Debug, Default)]
pub struct Latency(pub [Latencies; Self::KINDS.len()]);

impl Latency {
    pub const KINDS: [&str; 3] = ["get", "set", "other"];

    /// The command's index in [`Self::KINDS`].
    pub fn kind_of(command: &Command) -> u8 {
        match command {
            Command::Get { .. } => 0,
            Command::Store(_) => 1,
            _ => 2,
        }
    }
}
