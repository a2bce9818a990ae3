//! The settings of a store.

use std::time::Duration;

use crate::base::device_spec::{DeviceSpec, KernelBackend};
use crate::base::error::{Error, Result};
use crate::base::key::EncryptionKey;

/// A drive that takes no changes still writes 0.66 GiB of superblocks a day.
const WRITE_BUDGET_BYTES_MIN: u64 = 1 << 30;

/// What survives a crash or a power cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// [`Self::Consistent`] for a cache, and [`Self::Always`] for a store that does not evict.
    #[default]
    Auto,
    /// Every acknowledged change.
    Always,
    /// Every acknowledged change, except that a key which changed in the last 250 ms may be a miss.
    /// No key goes back to an older value.
    Consistent,
    /// Every acknowledged invalidation, and every write but those of the last 100 ms and the flush
    /// that follows. Their keys go back to their older values.
    Periodic,
    /// Nothing. A clean stop keeps everything.
    Shutdown,
}

/// How to open a store. All of it may change from one start to the next.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where the store lives: up to 16 devices, in any order.
    pub devices: Vec<DeviceSpec>,
    /// The size of a new file that is given none.
    pub default_file_bytes: u64,
    /// The kernel I/O interface for files and block devices.
    pub backend: KernelBackend,
    /// The most RAM that the store uses.
    pub memory_bytes: u64,
    /// The most of `memory_bytes` that the hot cache may use; 0 turns it off. By default it gets
    /// what the index has not taken yet.
    pub hot_cache_bytes: Option<u64>,
    /// Whether new values are stored with LZ4 where that saves an eighth.
    pub compress: bool,
    /// A cap on the bytes that a cache writes to its devices in a day: at least 1 GiB for each
    /// device. Past it, a new value is evicted at once, and the one that it replaces is gone too.
    pub write_budget_bytes: Option<u64>,
    /// How many threads will work on the store at once. A [`Db`](crate::Db) adds its own to these.
    pub cores: usize,
    /// What survives a crash.
    pub durability: Durability,
    /// Whether old items make way for new ones. If not, a full store refuses them.
    pub evict: bool,
    /// Lets a store that does not evict start although damage has cost it keys.
    pub accept_damage: bool,
    /// Formats devices that hold no store, whatever else they hold, without first reading them to
    /// check that they are blank.
    pub auto_format: bool,
    /// Empties the store. It may then start without a majority of its drives.
    pub start_empty: bool,
    /// Empties the store if it has been down for longer than this.
    pub discard_after: Option<Duration>,
    /// Whether the store is shared out among [tenants](crate::tenants). A [`Db`](crate::Db) has
    /// none.
    pub tenants: bool,
    /// The master key of an encrypted store. A new store is encrypted if there is one, and
    /// [`tools::encrypt`](crate::tools::encrypt) converts one that is not.
    pub key: Option<EncryptionKey>,
    /// The master key that `key` replaces. It is no longer needed once the store has been ready.
    pub old_key: Option<EncryptionKey>,
    /// Keeps the index where it outlasts an `exec`, so that a
    /// [handover](crate::nonblocking::Store::hand_over) need not rebuild it.
    pub hands_over: bool,
    /// Set for an offline tool. The store's tenants are loaded if it has any, and quotas evict
    /// nothing.
    pub(crate) is_tool: bool,
    /// Set while a store is converted: the segments of lower generations are rewritten, encrypted.
    pub(crate) encrypts_below: Option<u64>,
    /// When the store last served. A tool writes this time into superblocks, so that running the
    /// tool does not reset the downtime that `discard_after` measures.
    pub(crate) served_until_ms: Option<u64>,
    /// By drive, while a resize moves keys.
    pub(crate) resizing: Option<Vec<ShareCounts>>,
    /// A resize that may not evict is refused if the store has more index entries than this.
    pub(crate) resized_entries_max: usize,
    /// Leaves the index fewer bits of each tag, so that collisions are common.
    pub(crate) tag_mask: u32,
    /// Has reclaim compact segments in no order, so that a test meets the rare ones.
    pub(crate) shuffles_victims: bool,
    /// Caps each partition's index, so that a small test can fill it.
    pub(crate) index_buckets_max: usize,
    /// Gives new drives this many partitions, so that a small test can have many.
    pub(crate) partitions: Option<u32>,
    /// Overrides the unit of writing, so that a small test can have a large one.
    pub(crate) unit_bytes: Option<usize>,
}

/// How many shares of the keys a drive holds before a resize, and after it. A drive either gives
/// shares or takes them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShareCounts {
    pub before: usize,
    pub after: usize,
}

impl ShareCounts {
    pub fn gives(self) -> bool {
        self.after < self.before
    }
}

impl Config {
    /// The most threads that can work on one store.
    pub const CORES_MAX: usize = 1024;

    /// A cache with one core, 64 MiB of RAM and `consistent` durability.
    pub fn new(devices: Vec<DeviceSpec>) -> Self {
        Self {
            devices,
            default_file_bytes: 1 << 30,
            backend: KernelBackend::default(),
            memory_bytes: 64 << 20,
            hot_cache_bytes: None,
            compress: false,
            write_budget_bytes: None,
            cores: 1,
            durability: Durability::default(),
            evict: true,
            accept_damage: false,
            auto_format: false,
            start_empty: false,
            discard_after: None,
            tenants: false,
            key: None,
            old_key: None,
            hands_over: false,
            is_tool: false,
            encrypts_below: None,
            served_until_ms: None,
            resizing: None,
            resized_entries_max: usize::MAX,
            tag_mask: u32::MAX,
            shuffles_victims: false,
            index_buckets_max: usize::MAX,
            partitions: None,
            unit_bytes: None,
        }
    }

    /// The durability that is in force, which is never [`Durability::Auto`].
    pub(crate) fn effective_durability(&self) -> Durability {
        match self.durability {
            Durability::Auto if self.evict => Durability::Consistent,
            Durability::Auto => Durability::Always,
            chosen => chosen,
        }
    }

    /// The settings for an offline tool, which must lose nothing: an index that is too small is an
    /// error.
    pub(crate) fn for_tool(&self) -> Self {
        Self {
            cores: 1,
            evict: false,
            start_empty: false,
            discard_after: None,
            hot_cache_bytes: Some(0),
            write_budget_bytes: None,
            hands_over: false,
            is_tool: true,
            ..self.clone()
        }
    }

    pub(crate) fn check_write_budget(&self) -> Result<()> {
        let least = WRITE_BUDGET_BYTES_MIN * self.devices.len() as u64;
        match self.write_budget_bytes {
            Some(_) if !self.evict => Err(Error::Invalid(
                "a write budget drops items, which a store that evicts nothing may not; give up one of the two".to_owned(),
            )),
            Some(bytes) if bytes < least => Err(Error::Invalid(format!(
                "a write budget of {bytes} bytes a day is too low, as an idle drive writes 0.66 GiB; give {} GiB or more",
                least >> 30
            ))),
            _ => Ok(()),
        }
    }
}
