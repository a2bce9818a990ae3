//! Bugs that a test can switch on in the engine, to show that the simulator catches them. Outside
//! tests none can be switched on, and the checks compile to nothing.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failpoint {
    /// A round is finished without a flush.
    DroppedFlush,
    /// A segment is reused before the superblock that retires it is durable.
    SegmentFreedEarly,
    /// A delete that misses does not cover an eviction.
    MissWritesNoTombstone,
    /// Recovery takes damage for the torn tail.
    DamageTakenForTornTail,
    /// Both copies of the superblock are written before either is flushed.
    SuperblocksWrittenTogether,
    /// A matching tag is taken for a matching key.
    KeyNotCompared,
    /// A failed flush is tried again, and believed.
    FailedFlushRetried,
    /// A drive that was away is trusted with its old keys.
    StaleDriveTrusted,
    /// A value that the write budget keeps out leaves the older one in place.
    UnadmittedKeepsOld,
    /// A tenant's clearing is acknowledged before its watermarks are durable.
    ClearingWritesNoWatermark,
    /// Reclaim and recovery give up on a read as soon as a client would.
    ReadErrorTakenForDamage,
}

#[cfg(test)]
thread_local! {
    pub(crate) static ENABLED: std::cell::Cell<Option<Failpoint>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
pub(crate) fn is_enabled(failpoint: Failpoint) -> bool {
    ENABLED.get() == Some(failpoint)
}

#[cfg(not(test))]
pub(crate) const fn is_enabled(_: Failpoint) -> bool {
    false
}
