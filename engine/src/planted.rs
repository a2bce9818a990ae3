//! Faults that a test can plant in the engine, to show that the simulator catches them. Outside
//! tests none can be planted, and the checks compile to nothing.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// A round is finished without a flush.
    DroppedFlush,
    /// A segment is reused before the root that retires it is durable.
    SegmentFreedEarly,
    /// A delete that misses does not cover an eviction.
    MissWritesNoTombstone,
    /// Recovery takes damage for the torn tail.
    DamageTakenForTornTail,
    /// Both copies of the root are written before either is flushed.
    RootsWrittenTogether,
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
    pub(crate) static PLANTED: std::cell::Cell<Option<Fault>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
pub(crate) fn planted(fault: Fault) -> bool {
    PLANTED.get() == Some(fault)
}

#[cfg(not(test))]
pub(crate) const fn planted(_: Fault) -> bool {
    false
}
