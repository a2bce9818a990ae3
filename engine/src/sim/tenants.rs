//! Simulated tenants: creates, changes and deletes them, and checks the catalog after each start.

use super::oracle::Oracle;
use super::process::Process;
use super::world::World;
use crate::api::store::Store;
use crate::base::ids::{KeySpace, TenantId};
use crate::ops::barrier::Barrier;
use crate::ops::refusal::Refusal;
use crate::ops::tenants::{SavedTenant, TenantAdmin};

pub(super) const TENANTS: usize = 3;
/// The number of the tenant that delays its clearings, which is also that of its first key.
pub(super) const DELAYING: usize = 1;
/// The first tenant's quota is too small for its keys, but holds the largest value. The other
/// quotas hold all of the tenant's keys, and an upload for each client.
const QUOTA_BYTES: [u64; TENANTS] = [256 << 10, 5 << 20, 5 << 20];

/// The states that one tenant may have in the catalog after a crash: the stamp in its note, or none
/// if it is absent. The last is its current state.
pub(super) type Stamps = Vec<Option<u8>>;

impl Oracle {
    /// The number of a key's tenant, which is one less than its id.
    pub fn tenant_of(&self, key: usize) -> Option<usize> {
        self.scenario.tenants.then_some(key % TENANTS)
    }

    pub fn id_of(&self, key: usize) -> TenantId {
        self.tenant_of(key).map_or(TenantId::NONE, |number| TenantId(number as u16 + 1))
    }

    pub fn name_of(&self, key: usize) -> Vec<u8> {
        super::model::Model::name(if self.scenario.tenants { key / TENANTS } else { key })
    }

    /// None if its tenant does not exist just now.
    pub fn space_of(&self, key: usize) -> Option<KeySpace> {
        self.tenant_of(key)
            .map_or(Some(KeySpace::DEFAULT), |number| Some(self.saved_tenant(number)?.space))
    }

    /// The keys that are cleared with this one.
    pub fn neighbours(&self, key: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        let step = if self.scenario.tenants { TENANTS } else { 1 };
        (key % step..self.model.len()).step_by(step)
    }

    /// Whether the key is in the one key space whose clearings the model lets be delayed.
    pub fn delays_clearing(&self, key: usize) -> bool {
        self.tenant_of(key).is_none_or(|number| number == DELAYING)
    }

    fn saved_tenant(&self, number: usize) -> Option<SavedTenant> {
        let all = self.store.as_ref().expect("a store runs").tenants()?.list();
        all.into_iter().find(|saved| saved.space.id == self.id_of(number))
    }
}

fn admin(store: &Store) -> TenantAdmin<'_> {
    store.tenants().expect("the scenario has tenants")
}

impl World {
    /// Checks the catalog that a start has found.
    pub fn audit_tenants(&mut self, process: &mut Process) {
        // The audit treats each miss as final, but an eviction by quota is durable only after the
        // next round.
        if self.oracle.scenario.tenants {
            let (store, mut barrier) = (self.running(), Barrier::default());
            for (number, drive) in store.state().drives().iter().enumerate() {
                barrier.add(number, drive.group_commit().ask_for_flush(0));
            }
            self.reach(process, barrier, usize::MAX);
        }
        for number in (0..TENANTS).filter(|_| self.oracle.scenario.tenants) {
            let found = self.oracle.saved_tenant(number).map(|saved| saved.note[0]);
            let stamps = std::mem::replace(&mut self.stamps[number], vec![found]);
            assert!(
                stamps.contains(&found) || self.diverged,
                "tenant {number} is {found:?}, and not one of {stamps:?}"
            );
            // A drive that is away may have a change that was never acknowledged.
            if self.running().state().missing_drives() > 0 {
                self.stamps[number].splice(..0, stamps.into_iter().filter(|&stamp| stamp != found));
            }
            if found.is_none() || self.diverged {
                self.oracle.neighbours(number).for_each(|key| self.forfeit[key] = true);
            }
            let usage =
                self.oracle.space_of(number).map(|space| admin(&self.running()).usage(space));
            assert!(usage.is_none_or(|usage| usage.charged_bytes <= QUOTA_BYTES[number]));
        }
    }

    /// Creates the tenants that are missing, each with no items. Returns false if a drive fails.
    pub fn make_tenants(&mut self, process: &mut Process) -> bool {
        for number in 0..TENANTS {
            if !self.oracle.scenario.tenants || self.oracle.saved_tenant(number).is_some() {
                continue;
            }
            let (store, mut barrier) = (self.running(), Barrier::default());
            let (space, mut cleared) =
                (admin(&store).unused_key_space().expect("there are few"), Err(Refusal::Busy));
            process.run_until(&mut self.oracle, usize::MAX, |_| {
                cleared = admin(&store).clear(space, &mut barrier);
                cleared != Err(Refusal::Busy)
            });
            if cleared.is_err() || !self.reach(process, barrier, usize::MAX) {
                return false;
            }
            let keys = self.oracle.neighbours(number);
            let change = self.oracle.model.clear(keys.clone(), self.oracle.now_us);
            self.oracle.model.make_all_durable(keys, change);
            if !self.change_tenant(process, number, Some(space), usize::MAX) {
                return false;
            }
        }
        true
    }

    /// Now and then changes or deletes a tenant, as the last thing in a run.
    pub fn disturb_tenants(&mut self, process: &mut Process) {
        let number = self.random.usize(..TENANTS);
        let Some(saved) = (self.oracle.scenario.tenants && self.random.u8(..8) == 0)
            .then(|| self.oracle.saved_tenant(number))
            .flatten()
        else {
            return;
        };
        let is_kept = self.random.bool() || (number == DELAYING && self.has_delayed);
        let (kept, steps) = (is_kept.then_some(saved.space), 1 << self.random.u32(..10));
        if kept.is_none() {
            process.run_until(&mut self.oracle, usize::MAX, |process| process.is_idle());
            // If a crash undoes the deletion, its items may be there or not.
            self.oracle.neighbours(number).for_each(|key| self.forfeit[key] = true);
            self.counts.deleted_tenants += 1;
        }
        self.change_tenant(process, number, kept, steps);
    }

    /// Saves `space` with a new stamp, or else deletes the tenant. Returns whether that became
    /// durable within `steps`.
    fn change_tenant(
        &mut self,
        process: &mut Process,
        number: usize,
        space: Option<KeySpace>,
        steps: usize,
    ) -> bool {
        let (store, mut barrier, stamp) = (self.running(), Barrier::default(), self.random.u8(..));
        // A note of several blocks can be torn.
        let note = vec![stamp; self.random.usize(1..6000)];
        let outcome = match space {
            Some(space) => admin(&store).save(space, QUOTA_BYTES[number], &note, &mut barrier),
            None => {
                admin(&store).remove(self.oracle.space_of(number).expect("it exists"), &mut barrier)
            }
        };
        if outcome.is_err() {
            return false;
        }
        let state = space.map(|_| stamp);
        self.stamps[number].push(state);
        let is_durable = self.reach(process, barrier, steps);
        if is_durable {
            self.stamps[number] = vec![state];
        }
        is_durable
    }

    fn reach(&mut self, process: &mut Process, mut barrier: Barrier, steps: usize) -> bool {
        let (store, mut outcome) = (self.running(), std::task::Poll::Pending);
        process.run_until(&mut self.oracle, steps, |_| {
            outcome = admin(&store).reached(&mut barrier);
            outcome.is_ready()
        });
        outcome == std::task::Poll::Ready(Ok(()))
    }

    fn running(&self) -> Store {
        self.oracle.store.clone().expect("a store runs")
    }
}
