//! A miniature of a cache that holds no values, and evicts in windrow's order.

/// The number of a sampled key.
pub(super) type Slot = u16;

const NONE: Slot = Slot::MAX;
/// As in the engine's reclaim, eviction takes from the new queue while that has this share.
const NEW_PERCENT_MIN: u32 = 10;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Absent,
    New,
    Main,
}

#[derive(Clone, Copy, Default)]
struct Node {
    older: Slot,
    newer: Slot,
    place: Place,
    /// It has been read since it took its place. For an absent key, it was missed while a ghost.
    is_proven: bool,
    /// Its queues' count of evictions just after its own, or 0.
    evicted_at: u32,
}

#[derive(Clone, Copy)]
struct Queue {
    oldest: Slot,
    newest: Slot,
    len: u32,
}

impl Default for Queue {
    fn default() -> Self {
        Self { oldest: NONE, newest: NONE, len: 0 }
    }
}

/// One key space's items, in a cache of one size.
#[derive(Default)]
pub(super) struct Queues {
    new: Queue,
    main: Queue,
    evictions: u32,
    /// A tenant's order is close to that of an LRU. Any other is S3-FIFO's.
    is_lru: bool,
}

impl Queues {
    pub fn new(is_lru: bool) -> Self {
        Self { is_lru, ..Self::default() }
    }

    pub fn len(&self) -> u32 {
        self.new.len + self.main.len
    }

    pub fn oldest(&self) -> Option<Slot> {
        [self.new.oldest, self.main.oldest].into_iter().find(|&slot| slot != NONE)
    }

    fn at(&mut self, place: Place) -> &mut Queue {
        if place == Place::New { &mut self.new } else { &mut self.main }
    }
}

/// The places of all key spaces' keys, in a cache of one size.
pub(super) struct Cache(Vec<Node>);

impl Cache {
    pub fn new(slots: usize) -> Self {
        Self(vec![Node::default(); slots])
    }

    pub fn holds(&self, slot: Slot) -> bool {
        self.0[usize::from(slot)].place != Place::Absent
    }

    /// Returns whether it is a hit.
    pub fn read(&mut self, queues: &mut Queues, slot: Slot) -> bool {
        let (is_hit, node) = (self.holds(slot), self.node(slot));
        let is_ghost =
            node.evicted_at > 0 && queues.evictions.wrapping_sub(node.evicted_at) < queues.len();
        node.is_proven = (is_hit || is_ghost) && !queues.is_lru;
        if is_hit && queues.is_lru {
            self.push(queues, slot, Place::New);
        }
        is_hit
    }

    pub fn store(&mut self, queues: &mut Queues, slot: Slot, items_max: u32) {
        self.push(queues, slot, Place::New);
        // A cache that has shrunk gets there step by step.
        for _ in 0..64 {
            if queues.len() > items_max {
                self.evict(queues);
            }
        }
    }

    fn evict(&mut self, queues: &mut Queues) {
        loop {
            let is_new = queues.new.len * 100 >= queues.len() * NEW_PERCENT_MIN;
            let slot = if is_new { queues.new.oldest } else { queues.main.oldest };
            if !std::mem::take(&mut self.node(slot).is_proven) {
                self.remove(queues, slot);
                queues.evictions = queues.evictions.wrapping_add(1);
                return self.node(slot).evicted_at = queues.evictions;
            }
            self.push(queues, slot, Place::Main);
        }
    }

    /// Removes a key, and leaves no ghost of it.
    pub fn remove(&mut self, queues: &mut Queues, slot: Slot) {
        self.unlink(queues, slot);
        *self.node(slot) = Node::default();
    }

    fn unlink(&mut self, queues: &mut Queues, slot: Slot) {
        let Node { older, newer, place, .. } = *self.node(slot);
        if place != Place::Absent {
            let queue = queues.at(place);
            *if older == NONE { &mut queue.oldest } else { &mut self.node(older).newer } = newer;
            *if newer == NONE { &mut queue.newest } else { &mut self.node(newer).older } = older;
            queue.len -= 1;
        }
    }

    fn push(&mut self, queues: &mut Queues, slot: Slot, place: Place) {
        self.unlink(queues, slot);
        let queue = queues.at(place);
        let older = std::mem::replace(&mut queue.newest, slot);
        *if older == NONE { &mut queue.oldest } else { &mut self.node(older).newer } = slot;
        queue.len += 1;
        let node = self.node(slot);
        *node = Node { older, newer: NONE, place, evicted_at: 0, ..*node };
    }

    fn node(&mut self, slot: Slot) -> &mut Node {
        &mut self.0[usize::from(slot)]
    }
}
