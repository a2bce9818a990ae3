//! Bugs that a test can switch on in the engine, to show that the simulator catches them. Outside
//! tests none can be switched on, and the checks compile to nothing.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failpoint {
    /// A group commit finishes without a flush.
    DroppedFlush,
    /// A segment is reused before the round that retires it is durable.
    SegmentFreedEarly,
    /// An evicted item leaves the index before its segment is retired.
    EvictedBeforeRetired,
    /// Reclaim drops a tombstone although the record that it names is still there.
    TombstoneDroppedEarly,
    /// A change is acknowledged before the note that its key is changing is durable.
    NoteNotAwaited,
    /// A change to a record that reclaim has just copied does not make the original's segment
    /// overdue.
    OriginalForgotten,
    /// A change counts as recovered if it lay where a batch from the journal has its padding.
    PaddingTakenForRecords,
    /// Recovery mistakes damage for a torn tail.
    DamageTakenForTornTail,
    /// Both copies of the superblock are written before either is flushed.
    SuperblocksWrittenTogether,
    /// A matching tag is mistaken for a matching key.
    KeyNotCompared,
    /// A failed flush is retried, and the retry's success is trusted.
    FailedFlushRetried,
    /// A drive that was away is trusted with its old keys.
    StaleDriveTrusted,
    /// A value that the write budget rejects leaves the key's older value in place.
    UnadmittedKeepsOld,
    /// A tenant's clearing is acknowledged before its floor is durable.
    ClearingNotAwaited,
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
