//! Which requests go into the record of changes.
//!
//! A change is recorded even if it has failed here, because a stand-in lacks the keys that would have
//! made it succeed on the node that is away.

use windrow_engine::nonblocking::Lookup;

use super::{Call, Halt, Step};
use crate::catch_up::{CatchUp, Change, Entry, Kind, unix_seconds};
use crate::protocol::{Command, Exptime, Reply, Retrieval, Storage, StoreMode};

impl Call<'_, '_> {
    /// Halts a step until there is room for its entry.
    pub(super) fn prepare_entry(&self, catch_up: &CatchUp, step: &mut Step) -> Result<(), Halt> {
        // The client may have sent a newer value to another node since, so this one must not last.
        match &mut step.request.command {
            _ if !self.is_abandoned => {}
            Command::Store(storage) => storage.exptime = Exptime(-1),
            Command::Arithmetic(asked) => {
                asked.vivify.iter_mut().for_each(|new| new.1 = Exptime(-1))
            }
            _ => {}
        }
        if catch_up.has_room(self.cx.core) { Ok(()) } else { Err(Halt::Peers) }
    }

    /// Records a step that has finished with `reply`.
    pub(super) fn record(&mut self, catch_up: &CatchUp, step: &Step, reply: Option<Reply>) {
        let seconds_left = |exptime| self.cx.worker.seconds_left(self.expiry(exptime));
        let due = |seconds: u32| unix_seconds().saturating_add(seconds);
        let kind = match (step.request.command, reply) {
            (Command::Store(Storage { mode: StoreMode::Add, .. }), Some(Reply::NotStored)) => {
                return;
            }
            (Command::Store(_) | Command::Arithmetic(_) | Command::Delete(_), _) => Kind::Change,
            (Command::Get { how: Retrieval { touch: Some(exptime), .. }, .. }, _) => {
                match seconds_left(exptime) {
                    None => return,
                    Some(0) => Kind::Change,
                    Some(seconds) => Kind::Touch { due: due(seconds) },
                }
            }
            (Command::FlushAll { delay: Some(delay) }, _) if self.cx.instance.limits.may_flush => {
                match seconds_left(delay) {
                    None | Some(0) => Kind::FLUSH_NOW,
                    Some(seconds) => Kind::Flush { due: due(seconds) },
                }
            }
            _ => return,
        };
        let had_key = |lookup: &Lookup| lookup.item().is_some() || lookup.is_withheld();
        let entry = Entry {
            kind,
            tenant: self.cx.session.tenant().map_or(&[], |tenant| tenant.name.as_bytes()),
            key: step.request.command.key().map_or(&[], |key| key.of(self.input.bytes())),
            was_absent: step.lookup.as_ref().is_some_and(|lookup| !had_key(lookup)),
        };
        let change = Change {
            fingerprint: step.lookup.as_ref().map(Lookup::fingerprint),
            is_invalidation: match step.request.command {
                Command::Store(storage) => {
                    !matches!(reply, Some(Reply::Stored(_)))
                        || seconds_left(storage.exptime) == Some(0)
                }
                Command::Arithmetic(_) => false,
                _ => !matches!(kind, Kind::Touch { .. }),
            },
            now_us: self.cx.now_us,
        };
        self.output.round = catch_up.record(self.cx.core, entry, change).max(self.output.round);
    }
}
