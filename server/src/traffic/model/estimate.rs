//! From the model's misses to hit ratios.

use crate::metrics::Counts;

/// The estimated hit ratios with half, twice and four times the flash.
pub struct HitRatios(pub [f64; 3]);

impl HitRatios {
    /// The counts of the model's misses, with half, once, twice and four times the flash.
    pub const COUNTS: [&str; 4] =
        ["model_misses_half", "model_misses_same", "model_misses_2x", "model_misses_4x"];

    pub fn of(counts: &Counts) -> Option<Self> {
        Self::new(counts.gets(), counts.misses(), Self::COUNTS.map(|name| counts.get(name)))
    }

    /// The model errs alike at every size, so its misses are scaled to the real ones. None if there
    /// were no gets, or the sample has none of the misses.
    pub fn new(gets: u64, misses: u64, [half, same, twice, fourfold]: [u64; 4]) -> Option<Self> {
        let [gets, misses, same] = [gets, misses, same].map(|count| count as f64);
        let ratio = |modelled: u64| {
            let misses = match modelled as f64 {
                fewer if fewer < same => misses * fewer / same,
                // This also works if there are next to no misses to scale by.
                more => misses + (more - same) * (misses / same).min(1.0),
            };
            (1.0 - misses / gets).clamp(0.0, 1.0)
        };
        (gets > 0.0 && (same > 0.0 || misses == 0.0))
            .then(|| Self([half, twice, fourfold].map(ratio)))
    }
}
