//! Takes the figures of each second for the history.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use windrow_engine::metrics::Latencies;
use windrow_engine::nonblocking::KeySpace;
use windrow_engine::tenants::Usage;

use crate::history::{CONTENDERS, COUNTS, History, LEVELS, Period};
use crate::instance::Instance;
use crate::process::{clock, heap};

/// How often the history is written to the store.
const SAVE_SECONDS: u64 = 10;

/// The totals at the end of the last second.
struct Meter {
    read_at: Instant,
    is_first: bool,
    counts: [u64; COUNTS.len()],
    latencies: [u64; Latencies::BUCKETS],
    requests: HashMap<KeySpace, u64>,
}

pub(super) async fn run(instance: Arc<Instance>) {
    let history: &History = instance.history.as_ref().expect("an admin port has a history");
    let mut meter = Meter {
        read_at: instance.started,
        is_first: true,
        counts: Default::default(),
        latencies: Default::default(),
        requests: HashMap::new(),
    };
    for seconds in 0.. {
        let past = Duration::from_nanos(clock::since_epoch().subsec_nanos().into());
        tokio::time::sleep(Duration::from_secs(1) - past).await;
        history.add(&meter.read(&instance));
        if seconds % SAVE_SECONDS == 0 {
            history.ask_to_save();
            instance.cores.handle(0).doorbell.ring();
        }
    }
}

impl Meter {
    fn read(&mut self, instance: &Instance) -> Period {
        let store = instance.store.stats();
        let totals = instance.totals(&store);
        let counts = COUNTS.map(|name| match name {
            "requests" => totals.requests(),
            "gets" => totals.gets(),
            "hits" => totals.hits(),
            "aged_evictions" => store.eviction_ages.counts.iter().sum(),
            "evicted_age_seconds" => store.eviction_ages.total_seconds,
            _ => totals.get(name),
        });
        let levels: [u64; LEVELS.len()] = [
            store.items,
            store.index_capacity,
            store.live_bytes,
            store.log_bytes,
            heap::resident_bytes(),
            instance.memory_limit.bytes(),
            store.hot_cache_bytes,
            store.index_bytes,
            instance.cores.connections() as u64,
        ];
        let (_, buckets) = Latencies::sum(instance.cores.iter().map(|core| &core.latency.0[0]));
        let names = instance.tenant_names();
        let busiest = instance.traffic.tables.take_busiest(CONTENDERS).into_iter();
        let keys =
            busiest.map(|row| (Arc::new((names.get(&row.space).cloned(), row.name)), row.figure));
        let since = std::mem::replace(&mut self.read_at, Instant::now());
        Period {
            time: (clock::since_epoch().as_secs_f64().round() as u64).saturating_sub(1),
            measured_ms: (self.read_at - since).as_millis() as u64,
            starts: std::mem::take(&mut self.is_first).into(),
            counts: advance(&mut self.counts, counts),
            levels: levels.into(),
            latencies: advance(&mut self.latencies, buckets.map(|(_, count)| count)),
            tenants: self.busiest_tenants(instance),
            keys: keys.collect(),
        }
    }

    fn busiest_tenants(&mut self, instance: &Instance) -> Vec<(Box<str>, u64)> {
        let (before, mut busiest) = (std::mem::take(&mut self.requests), Vec::new());
        for tenant in instance.access.tenants.iter().flat_map(|registry| registry.read().tenants())
        {
            let requests = tenant.totals(&Usage::default()).requests();
            self.requests.insert(tenant.space, requests);
            let rise = requests - before.get(&tenant.space).unwrap_or(&0);
            busiest.extend((rise > 0).then(|| (tenant.name.clone(), rise)));
        }
        busiest.sort_by_key(|&(_, requests)| Reverse(requests));
        busiest.truncate(CONTENDERS);
        busiest
    }
}

/// Replaces the totals, and returns by how much each has risen.
fn advance<const N: usize>(totals: &mut [u64; N], now: [u64; N]) -> Vec<u64> {
    let before = std::mem::replace(totals, now);
    now.into_iter().zip(before).map(|(now, before)| now.saturating_sub(before)).collect()
}
