//! Which requests are shown to [`crate::traffic`], and as what.

use windrow_engine::nonblocking::Lookup;

use super::{Call, Step};
use crate::protocol::text::Topics;
use crate::protocol::{Command, Dialect, Fault, Metadata, Reply, Retrieval, Span, StoreMode};
use crate::traffic::{Action, Capacity, Event, Value};

impl Call<'_, '_> {
    /// Counts a request towards the next sample. Returns whether it must be observed.
    #[inline(always)]
    pub(super) fn is_sampled(&mut self, lookup: &Lookup) -> bool {
        self.cx.sampler.is_due() | self.cx.instance.traffic.follows(lookup.fingerprint())
    }

    /// The same, for a request whose value may be among the largest.
    #[inline(always)]
    pub(super) fn is_notable(&mut self, lookup: &Lookup, value_bytes: u64) -> bool {
        let (tables, space) = (&self.cx.instance.traffic.tables, self.cx.session.key_space());
        self.is_sampled(lookup) || tables.may_be_largest(space, lookup.fingerprint(), value_bytes)
    }

    #[cold]
    pub(super) fn observe_read(
        &mut self,
        lookup: &Lookup,
        key: Span,
        how: &Retrieval,
        hit: Option<Metadata>,
    ) {
        let is_touch = how.touch.is_some() && how.without_value;
        self.observe(
            lookup,
            key,
            if is_touch { Action::Touch } else { Action::Get },
            hit.map(value_of),
        );
    }

    /// Observes a step that has finished with `reply`, if it was to change an item.
    #[inline(always)]
    pub(super) fn observe_change(&mut self, step: &Step, reply: &Reply) {
        let command = &step.request.command;
        let (Command::Store(_) | Command::Arithmetic(_) | Command::Delete(_), Some(lookup)) =
            (command, &step.lookup)
        else {
            return;
        };
        let stored = match reply {
            Reply::Stored(metadata) | Reply::Number { metadata, .. } => Some(value_of(*metadata)),
            _ => None,
        };
        if self.is_notable(lookup, stored.map_or(0, |value| value.size_bytes)) {
            self.describe_change(step, lookup, *reply, stored);
        }
    }

    #[cold]
    fn describe_change(
        &mut self,
        step: &Step,
        lookup: &Lookup,
        reply: Reply,
        stored: Option<Value>,
    ) {
        let command = step.request.command;
        let store =
            |command, drops_old| Action::Store { command, status: status_of(reply), drops_old };
        let (action, value) = match command {
            Command::Store(storage) => {
                let is_refused =
                    matches!(reply, Reply::Fault(Fault::TooLarge | Fault::OutOfMemory));
                (store(name_of(storage.mode), storage.drops_old && is_refused), stored)
            }
            Command::Arithmetic(asked) => {
                (store(if asked.increment { "incr" } else { "decr" }, false), stored)
            }
            _ => {
                let is_meta = matches!(step.request.dialect, Dialect::Meta { .. });
                let size_bytes = lookup.value_bytes().filter(|_| reply == Reply::Deleted);
                let value = size_bytes.map(|size_bytes| Value { size_bytes, seconds_left: None });
                (Action::Delete { command: if is_meta { "md" } else { "delete" } }, value)
            }
        };
        self.observe(lookup, command.key().expect("a change has a key"), action, value);
        if let Some(tenant) = self.cx.session.tenant() {
            self.cx
                .instance
                .traffic
                .note_usage(tenant.space, || tenant.usage(&self.cx.instance.store));
        }
    }

    #[cold]
    fn observe(&mut self, lookup: &Lookup, key: Span, action: Action, value: Option<Value>) {
        let (weight, instance) = (self.cx.sampler.take(), self.cx.instance);
        let event = Event {
            space: self.cx.session.key_space(),
            key: key.of(self.input.bytes()),
            fingerprint: lookup.fingerprint(),
            now: instance.store.seconds(),
            action,
            value,
        };
        let connections = &instance.cores.handle(self.cx.core).connection_table;
        let descriptor = || connections.descriptor(self.token as usize).unwrap_or(0);
        instance.traffic.observe(
            &event,
            weight,
            self.cx.counters,
            (|| self.capacity(), descriptor),
        );
    }

    fn capacity(&self) -> Capacity {
        let store = &self.cx.instance.store;
        let ((room_bytes, used_bytes, items), in_index) = match self.cx.session.tenant() {
            Some(tenant) => {
                let usage = tenant.usage(store);
                ((usage.quota_bytes, usage.charged_bytes, usage.items), f64::INFINITY)
            }
            None => {
                let stats = store.stats();
                // A full cache holds more than the least from which it evicts.
                let room_bytes = stats.evicting_bytes.max(stats.live_bytes);
                ((room_bytes, stats.live_bytes, stats.items), stats.index_capacity as f64)
            }
        };
        let share = used_bytes as f64 / room_bytes as f64;
        Capacity {
            on_flash: if items == 0 { f64::INFINITY } else { items as f64 / share },
            in_index,
        }
    }

    /// From its reply on, the connection gets a line for each event, and makes no more requests.
    pub(super) fn watch(&mut self, topics: Topics) -> Reply {
        let instance = self.cx.instance;
        if !instance.limits.may_watch {
            return Reply::Fault(Fault::Client("watch commands not allowed"));
        }
        *self.watch = instance.watch(self.cx.session, topics, self.cx.core);
        if self.watch.is_some() { Reply::Ok } else { Reply::Fault(Fault::TooManyWatchers) }
    }
}

fn value_of(Metadata { value_bytes, seconds_left, .. }: Metadata) -> Value {
    Value { size_bytes: value_bytes, seconds_left }
}

fn name_of(mode: StoreMode) -> &'static str {
    match mode {
        StoreMode::Set => "set",
        StoreMode::Add => "add",
        StoreMode::Replace => "replace",
        StoreMode::Append => "append",
        StoreMode::Prepend => "prepend",
        StoreMode::Cas => "cas",
    }
}

fn status_of(reply: Reply) -> &'static str {
    match reply {
        Reply::Stored(_) | Reply::Number { .. } => "stored",
        Reply::Exists => "exists",
        Reply::NotFound => "not_found",
        Reply::Fault(Fault::TooLarge) => "too_large",
        Reply::Fault(Fault::OutOfMemory) => "no_memory",
        _ => "not_stored",
    }
}
