//! `windrow check`.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};
use windrow_engine::tools::{Cost, Damage, FINDINGS_MAX, Finding, Verdict, check};

use super::progress::with_bar;
use super::report::Options;

/// 1 is for a store that could not be checked, and 2 for a wrong command line.
const DAMAGED: u8 = 3;

pub fn run(options: &Options) -> Result<ExitCode> {
    let config = options.config()?;
    let verdict = with_bar("checking", |progress| check(&config, progress))?;
    options.print(&to_json(&verdict), &to_lines(&verdict))?;
    Ok(if verdict.found == 0 { ExitCode::SUCCESS } else { ExitCode::from(DAMAGED) })
}

fn to_json(verdict: &Verdict) -> Value {
    let finding = |finding: &Finding| {
        json!({
            "drive": finding.drive,
            "offset": finding.offset,
            "partition": finding.partition,
            "damage": damage_names(finding.damage).0,
            "cost": cost_names(finding.cost).0,
        })
    };
    json!({
        "sound": verdict.found == 0,
        "crashed": verdict.crashed,
        "segments": verdict.segments,
        "records": verdict.records,
        "found": verdict.found,
        "findings_limit": FINDINGS_MAX,
        "findings": verdict.findings.iter().map(finding).collect::<Value>(),
    })
}

fn to_lines(verdict: &Verdict) -> Vec<String> {
    let line = |Finding { drive, offset, partition, damage, cost }: &Finding| {
        let offset = offset.map(|offset| format!(", byte {offset}")).unwrap_or_default();
        let partition = partition.map(|number| format!(", partition {number}")).unwrap_or_default();
        let (damage, cost) = (damage_names(*damage).1, cost_names(*cost).1);
        format!("{drive}{offset}{partition}: {damage}; it costs {cost}")
    };
    let mut lines: Vec<_> = verdict.findings.iter().map(line).collect();
    let Verdict { found, segments, records, .. } = *verdict;
    if found > FINDINGS_MAX as u64 {
        lines.push(format!("only the costliest {FINDINGS_MAX} findings are listed"));
    }
    if verdict.crashed {
        lines.push("the store was not stopped cleanly, which is no damage in itself".to_owned());
    }
    let outcome = match found {
        0 => "sound: no findings".to_owned(),
        1 => "damaged: 1 finding".to_owned(),
        _ => format!("damaged: {found} findings"),
    };
    lines.push(format!("{outcome} (segments read: {segments}, records: {records})"));
    lines
}

/// The name in the JSON report, and the phrase in the text report.
fn damage_names(damage: Damage) -> (&'static str, &'static str) {
    match damage {
        Damage::MissingDrive => ("missing_drive", "this drive of the store was not named"),
        Damage::StaleDrive => ("stale_drive", "the store has run without this drive"),
        Damage::ForkedDrive => {
            ("forked_drive", "the drives were used separately and have diverged")
        }
        Damage::SuperblockCopy => ("root_copy", "one copy of the superblock is damaged"),
        Damage::Journal => ("journal", "the journal is damaged"),
        Damage::Chain => ("chain", "part of the log is missing"),
        Damage::BatchHeader => ("batch_header", "a batch's header is damaged"),
        Damage::RecordHeader => ("record_header", "a record's header or key is damaged"),
        Damage::Value => ("value", "a record's value is damaged"),
        Damage::SummaryBlock => ("summary_block", "a summary block is damaged"),
        Damage::Seal => ("seal", "a segment's seal is damaged"),
        Damage::SummaryMismatch => ("summary_mismatch", "a summary disagrees with its records"),
    }
}

fn cost_names(cost: Cost) -> (&'static str, &'static str) {
    match cost {
        Cost::Nothing => ("nothing", "nothing"),
        Cost::OneItem => ("one_item", "one item"),
        Cost::OlderItems => ("older_items", "the partition's items in that segment and before"),
        Cost::Drive => ("drive", "the drive's items"),
    }
}
