//! Passing a running store to another program without a recovery.
//!
//! ```text
//! old program   outline ─► release_hot_cache ─► pause_upkeep ─► close the workers ─► hand_over
//!                  ▼                                                                    ▼ exec
//! new program   check_take_over                                                      take_over
//! ```
//!
//! The store is stopped cleanly in between, so a crash at any point is an ordinary one.

use super::store::{Store, value_bytes_max};
use super::worker::UnstartedWorker;
use crate::base::config::Config;
use crate::base::error::Result;
use crate::device::host::{Host, System};
use crate::open::assemble::assemble;
use crate::open::inheritance::Handover;
use crate::open::outline::Outline;

impl Store {
    /// What [`Self::check_take_over`] needs to know of this store.
    pub fn outline(&self) -> Vec<u8> {
        Outline::of(self.state(), &self.memory.first_plan).encode()
    }

    /// Refuses a configuration with which this program could not take over the store of `outline`.
    /// Otherwise returns its [`Self::value_bytes_max`]. No device is opened.
    pub fn check_take_over(config: &Config, outline: &[u8]) -> Result<u64> {
        let (outline, _) = Outline::decode(outline)?;
        outline.check(config)?;
        Ok(value_bytes_max(outline.drives.iter().map(|drive| &drive.geometry)))
    }

    /// Empties the hot cache while the store serves, as an `exec` would have to wait for that. It
    /// blocks.
    pub fn release_hot_cache(&self) {
        let sizes = self.memory.hot_cache_bytes.lock();
        self.state().resize_hot_cache(0, sizes.1);
    }

    /// Lets reclaim finish its jobs and begin no others. Changes may then have to wait for room.
    pub fn pause_upkeep(&self) {
        self.state().upkeep().set_paused(true);
        self.state().cores().wake_all();
    }

    /// Undoes [`Self::pause_upkeep`].
    pub fn resume_upkeep(&self) {
        self.state().upkeep().set_paused(false);
        self.state().cores().wake_all();
    }

    /// Whether those jobs have ended. If the workers are closed sooner, the index is rebuilt.
    pub fn is_at_rest(&self) -> bool {
        self.state().upkeep().is_at_rest()
    }

    /// Undoes [`Self::release_hot_cache`] and [`Self::pause_upkeep`].
    pub fn cancel_handover(&self) {
        let sizes = self.memory.hot_cache_bytes.lock();
        self.state().resize_hot_cache(sizes.0, sizes.1);
        self.resume_upkeep();
    }

    /// Every worker must have been closed. Drop the store before the `exec`, which releases what
    /// cannot be handed over, such as a drive's reservation.
    pub fn hand_over(&self) -> Result<Handover> {
        Handover::of(self.state(), &self.memory.first_plan)
    }

    /// Like [`Self::open`], with a configuration that [`Self::check_take_over`] has passed. The store
    /// keeps its items, whatever that says about starting empty.
    pub fn take_over(config: &Config, handover: Handover) -> Result<(Self, Vec<UnstartedWorker>)> {
        Self::take_over_on(config, handover, &System)
    }

    pub(crate) fn take_over_on(
        config: &Config,
        handover: Handover,
        host: &dyn Host,
    ) -> Result<(Self, Vec<UnstartedWorker>)> {
        let (present, quorum, inherited) = handover.open(config, host)?;
        // The next outline names the missing drives too.
        let config = Config { devices: config.devices.clone(), ..present };
        Ok(Self::of(assemble(&config, quorum, inherited, host)?))
    }

    /// Whether the index was taken over, and not rebuilt from the devices.
    pub fn has_inherited_index(&self) -> bool {
        self.background().recovery().has_snapshots()
    }
}
