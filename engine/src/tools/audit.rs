//! Verifies one segment: its batches, its records, its summary, and that they agree.

use std::cell::RefCell;

use super::findings::{Cost, Damage, Finding, Verdict};
use super::offline_store::OfflineDrive;
use crate::background::recovery::dry_run::RecoveredSegment;
use crate::base::task::until;
use crate::device::io::Class;
use crate::format::block::HEADER_BYTES;
use crate::format::record::Kind;
use crate::format::summary::{Codec, Entry};
use crate::format::{Address, BLOCK_BYTES};
use crate::log::contents::Want;
use crate::log::segment_scanner::SegmentScanner;
use crate::ops::lookup::{Lookup, Target};

pub(super) struct Audit<'a> {
    member: &'a OfflineDrive,
    codec: Codec,
    scanner: SegmentScanner<'a>,
    verdict: &'a RefCell<Verdict>,
    /// The segment's summary, for as long as it is valid and agrees with the records.
    summary: Option<Vec<Entry>>,
    /// How many records have been checked.
    records: usize,
    /// Recovery drops the log up to this segment's end, and no finding says why yet.
    is_unexplained: bool,
}

impl<'a> Audit<'a> {
    pub async fn run(
        member: &'a OfflineDrive,
        segment: RecoveredSegment,
        verdict: &'a RefCell<Verdict>,
    ) {
        let (cx, codec) = (&member.cx, segment.codec);
        let mut audit = Self {
            member,
            codec,
            scanner: SegmentScanner::new(cx.io(), cx.store().hasher(), codec),
            verdict,
            summary: member.summary(&segment).await,
            records: 0,
            is_unexplained: segment.is_damaged,
        };
        let lacks_summary = segment.has_summary && audit.summary.is_none();
        audit.batches(segment.end, segment.is_kept).await;
        if lacks_summary {
            audit.summary_blocks(segment.end).await;
        }
        if audit.is_unexplained {
            audit.report(codec.start, Damage::Chain, Cost::OlderItems);
        }
        let verdict = &mut *verdict.borrow_mut();
        verdict.segments += 1;
        verdict.records += audit.records as u64;
    }

    async fn batches(&mut self, end: u32, kept: bool) {
        let mut offset = 0;
        while offset < end {
            if let Ok(batch) = self.scanner.batch(offset).await {
                for entry in &batch.entries {
                    if batch.damaged_values == 0 {
                        self.pass(Some(entry));
                    } else {
                        self.record(entry).await;
                    }
                }
                offset = batch.end;
                continue;
            }
            let flawed = self.scanner.reached();
            let damage = if flawed == offset { Damage::BatchHeader } else { Damage::RecordHeader };
            let place = self.codec.start.plus(flawed as usize);
            if self.summary.is_none() {
                // Only a summary could say where the next record is.
                self.is_unexplained = false;
                let cost = if kept { Cost::Nothing } else { Cost::OlderItems };
                return self.report(place, damage, cost);
            }
            if damage == Damage::BatchHeader {
                self.report(place, damage, Cost::Nothing);
            }
            offset = self.batch_by_summary().await.unwrap_or(end);
        }
        if self.summary.as_ref().is_some_and(|summary| summary.len() > self.records) {
            self.report_mismatch();
        }
    }

    /// Checks a damaged batch record by record, using the summary's entries. Returns where the next
    /// batch starts.
    async fn batch_by_summary(&mut self) -> Option<u32> {
        loop {
            let entry = *self.summary.as_ref()?.get(self.records)?;
            self.record(&entry).await;
            // Records are packed, so a gap before a record means that a new batch starts there.
            let next = self.summary.as_ref()?.get(self.records)?;
            let start = next.offset.saturating_sub(HEADER_BYTES as u32);
            if start as usize >= entry.offset as usize + entry.read_bytes()
                && (start as usize).is_multiple_of(BLOCK_BYTES)
            {
                return Some(start);
            }
        }
    }

    /// Checks one record by itself.
    async fn record(&mut self, entry: &Entry) {
        let damage = match self.scanner.record(entry).await {
            Some(record) if record.value_is_sound => return self.pass(Some(&record.entry)),
            Some(_) => Damage::Value,
            None => Damage::RecordHeader,
        };
        let cost = if self.is_live(entry).await { Cost::OneItem } else { Cost::Nothing };
        self.report(self.codec.address_of(entry), damage, cost);
        self.pass(None);
    }

    /// Counts a record. If the record is valid, `entry` is what the summary must say of it.
    fn pass(&mut self, entry: Option<&Entry>) {
        if let (Some(summary), Some(_)) = (&self.summary, entry)
            && summary.get(self.records) != entry
        {
            self.report_mismatch();
        }
        self.records += 1;
    }

    /// Whether the record is live. The index keeps the chunks of a replaced value, so a chunk is
    /// live only if its key's manifest lists it.
    async fn is_live(&self, entry: &Entry) -> bool {
        let is_indexed = self.member.is_indexed(&self.codec, entry);
        if !is_indexed || entry.kind != Kind::Chunk {
            return is_indexed;
        }
        let (cx, class) = (&self.member.cx, Class::Client { token: 0 });
        let mut header = Lookup::new(entry.hash, Target::Hash, Want::Header, class);
        until(|| header.resolve(cx, &[]).then_some(())).await;
        header.found().and_then(|found| found.chunks).is_some_and(|chunks| entry.is_among(&chunks))
    }

    /// Finds the flawed blocks of a summary. Recovery makes it again from the records.
    async fn summary_blocks(&self, end: u32) {
        let (io, codec) = (self.member.cx.io(), &self.codec);
        let seal = io.fetch(codec.seal_address(), BLOCK_BYTES).await.ok();
        let blocks = seal.and_then(|seal| codec.decode_seal(&seal, end, &mut Vec::new()));
        if blocks.is_none() {
            self.report(codec.seal_address(), Damage::Seal, Cost::Nothing);
        }
        for number in 0..blocks.unwrap_or(codec.identity.layout.full_blocks(self.records)) {
            let block = io.fetch(codec.block_address(number), BLOCK_BYTES).await.ok();
            let decode = |block: &[u8]| codec.decode_block(number, block, end, &mut Vec::new());
            if block.as_deref().and_then(decode).is_none() {
                self.report(codec.block_address(number), Damage::SummaryBlock, Cost::Nothing);
            }
        }
    }

    /// Reports that the summary disagrees with the next record. Recovery trusts the summary, so it
    /// would index that record wrongly or not at all.
    fn report_mismatch(&mut self) {
        let count = self.summary.take().map_or(0, |summary| summary.len());
        let layout = self.codec.identity.layout;
        let place = match self.records / layout.entries_per_block() {
            number if number < layout.full_blocks(count) => self.codec.block_address(number),
            _ => self.codec.seal_address(),
        };
        self.report(place, Damage::SummaryMismatch, Cost::OneItem);
    }

    fn report(&self, place: Address, damage: Damage, cost: Cost) {
        let (drive, partition) = (self.member.name(), Some(self.codec.identity.partition));
        let finding = Finding { drive, offset: Some(place.0), partition, damage, cost };
        self.verdict.borrow_mut().add(finding);
    }
}
