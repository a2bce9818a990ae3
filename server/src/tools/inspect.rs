//! `windrow inspect`.

use std::time::Duration;

use anyhow::Result;
use humantime::{format_duration, format_rfc3339_seconds};
use indicatif::HumanBytes;
use serde_json::{Value, json};
use windrow_engine::tools::{Bucket, DriveReport, Inspection, Left, inspect};

use super::progress::with_bar;
use super::report::Options;

const BAR_COLUMNS: u64 = 30;
const DAY_SECONDS: u64 = 86_400;

pub fn run(options: &Options) -> Result<()> {
    let config = options.config()?;
    let store = with_bar("reading summaries", |progress| inspect(&config, progress))?;
    options.print(&to_json(&store), &to_lines(&store))
}

fn to_json(store: &Inspection) -> Value {
    let drive = |drive: &DriveReport| {
        json!({
            "name": drive.name,
            "id": format!("{:016x}", drive.id),
            "state": state_names(drive.left).0,
            "state_at": format_rfc3339_seconds(drive.left_at).to_string(),
            "stale": drive.stale,
            "size_bytes": drive.size_bytes,
            "segment_bytes": drive.segment_bytes,
            "segments": drive.segments,
            "partitions": drive.partitions,
            "key_share": drive.key_share,
            "items": drive.items,
            "live_bytes": drive.live_bytes,
            "dead_bytes": drive.dead_bytes,
            "free_bytes": drive.free_bytes,
        })
    };
    let histogram = |buckets: &[Bucket]| -> Value {
        let bucket = |&Bucket { from, below, items, bytes }: &Bucket| json!({ "from": from, "below": below, "items": items, "bytes": bytes });
        buckets.iter().map(bucket).collect()
    };
    json!({
        "format": store.format,
        "encryption": encryption(store),
        "items": total(store, |drive| drive.items),
        "live_bytes": total(store, |drive| drive.live_bytes),
        "dead_bytes": total(store, |drive| drive.dead_bytes),
        "free_bytes": total(store, |drive| drive.free_bytes),
        "missing_drives": store.missing_drives,
        "drives": store.drives.iter().map(drive).collect::<Value>(),
        "sizes_bytes": histogram(&store.sizes),
        "ages_seconds": histogram(&store.ages),
    })
}

fn to_lines(store: &Inspection) -> Vec<String> {
    let mut lines = vec![
        format!("format  {}, encryption: {}", store.format, encryption(store)),
        format!("drives  {} named, {} missing", store.drives.len(), store.missing_drives),
        format!("items   {}", total(store, |drive| drive.items)),
    ];
    lines.extend(store.drives.iter().flat_map(drive_lines));
    lines.extend(histogram_lines("sizes, with header and key", &store.sizes, |bytes| {
        HumanBytes(bytes).to_string().replace(".00", "")
    }));
    let title = "ages, since the segment that an item was last written or copied to was opened";
    lines.extend(histogram_lines(title, &store.ages, |seconds| match seconds {
        ..DAY_SECONDS => format_duration(Duration::from_secs(seconds)).to_string(),
        _ => format!("{}d", seconds / DAY_SECONDS),
    }));
    lines
}

fn drive_lines(drive: &DriveReport) -> [String; 5] {
    let part = |bytes: u64| {
        let share = bytes as f64 / (drive.segments * drive.segment_bytes) as f64;
        format!("{} ({:.1}%)", HumanBytes(bytes), 100.0 * share)
    };
    let [live, dead, free] = [drive.live_bytes, drive.dead_bytes, drive.free_bytes].map(part);
    let (state, at) = (state_names(drive.left).1, format_rfc3339_seconds(drive.left_at));
    let stale = if drive.stale { "; stale, so its items do not count" } else { "" };
    let [size, segment] = [drive.size_bytes, drive.segment_bytes].map(HumanBytes);
    let DriveReport { name, id, segments, partitions, key_share, items, .. } = drive;
    [
        format!("\n{name} (drive {id:016x})"),
        format!("  state     {state} at {at}{stale}"),
        format!("  geometry  {size}, {segments} segments of {segment}, partitions: {partitions}"),
        format!("  keys      {:.1}% of the store's, items: {items}", 100.0 * key_share),
        format!("  fill      {live} live, {dead} dead, {free} free"),
    ]
}

fn histogram_lines(title: &str, buckets: &[Bucket], unit: impl Fn(u64) -> String) -> Vec<String> {
    let Some(most) = buckets.iter().map(|bucket| bucket.items).max() else { return Vec::new() };
    let line = |&Bucket { from, below, items, bytes }: &Bucket| {
        let end = below.map_or("and more".to_owned(), |below| format!("to {}", unit(below)));
        let bar = "#".repeat((items * BAR_COLUMNS).div_ceil(most) as usize);
        format!(
            "  {:>8} {end:<11} {items:>11} {:>11}  {bar}",
            unit(from),
            HumanBytes(bytes).to_string()
        )
    };
    [format!("\n{title}")].into_iter().chain(buckets.iter().map(line)).collect()
}

fn encryption(store: &Inspection) -> &'static str {
    match (store.is_encrypted, store.is_converting) {
        (false, _) => "none",
        (true, true) => "partial",
        (true, false) => "full",
    }
}

fn total(store: &Inspection, figure: impl Fn(&DriveReport) -> u64) -> u64 {
    store.drives.iter().map(figure).sum()
}

/// The name in the JSON report, and the phrase in the text report.
fn state_names(left: Left) -> (&'static str, &'static str) {
    match left {
        Left::New => ("new", "never started; formatted"),
        Left::Stopped => ("stopped", "stopped cleanly"),
        Left::Crashed => ("crashed", "crashed"),
        Left::CrashedEmpty => ("crashed_empty", "emptied by a crash under `shutdown` durability"),
    }
}
