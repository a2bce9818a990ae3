//! The requests whose replies have yet to go, for the histograms of latency.

use windrow_engine::nonblocking::Now;

use crate::command::Context;

/// Past this many, requests are counted as finished although their replies wait.
const PENDING_MAX: usize = 256;

/// Each request's kind, and when it was parsed.
#[derive(Default)]
pub struct Timings(Vec<(u8, u64)>);

impl Timings {
    pub fn add(&mut self, kind: u8, since_us: u64, cx: &Context<'_>) {
        self.0.push((kind, since_us));
        if self.0.len() == PENDING_MAX {
            self.finish(cx);
        }
    }

    pub fn finish(&mut self, cx: &Context<'_>) {
        let Some(latency) = cx.latency.filter(|_| !self.0.is_empty()) else { return };
        let (now_us, is_tenant) = (Now::read().monotonic_us(), cx.session.tenant().is_some());
        for (kind, since_us) in self.0.drain(..) {
            latency.0[usize::from(kind)].record(now_us - since_us);
            if is_tenant {
                cx.counters.latency.record(now_us - since_us);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn shrink(&mut self) {
        self.0.shrink_to_fit();
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity() * size_of::<(u8, u64)>()
    }
}
