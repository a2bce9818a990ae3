//! fio: what one core gets from the device with no network and no index in the way.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Advice, AtFlags, CWD, StatxFlags, fadvise, statx};

use super::process::Process;
use crate::host::Usage;
use crate::interrupt;
use crate::progress::Progress;

pub(crate) const ENGINES: [&str; 2] = ["io_uring", "libaio"];
const FILE: &str = "fio.data";
const OUTPUT: &str = "fio.json";
const GRACE: Duration = Duration::from_secs(60);

/// Direct random reads of the file that [`write_file`] made in `folder`.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub program: &'a Path,
    pub folder: &'a Path,
    pub engine: &'static str,
    pub core: usize,
    pub read_bytes: u64,
    pub sector_bytes: u64,
    pub depth: usize,
}

pub(crate) struct Outcome {
    pub reads: f64,
    pub seconds: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub usage: Usage,
}

/// Writes every byte of fio's file, since reads of a hole never reach the device.
pub(crate) fn write_file(folder: &Path, size_bytes: u64, progress: &Progress) -> Result<()> {
    let mut file = File::create(folder.join(FILE))?;
    let mut random = fastrand::Rng::with_seed(0);
    let mut chunk = vec![0; 1 << 20];
    for offset in (0..size_bytes).step_by(chunk.len()) {
        interrupt::check()?;
        random.fill(&mut chunk);
        file.write_all(&chunk)?;
        progress.show(offset as f64 / size_bytes as f64);
    }
    file.sync_all()?;
    Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
}

/// The unit of a direct read of fio's file. Kernels before 6.1 do not say, and 512 is assumed.
pub(crate) fn sector_bytes(folder: &Path) -> u64 {
    let status = statx(CWD, folder.join(FILE), AtFlags::empty(), StatxFlags::DIOALIGN);
    status.map_or(0, |status| status.stx_dio_offset_align).max(512).into()
}

impl Job<'_> {
    pub fn run(&self, duration: Duration) -> Result<Outcome> {
        let mut command = Command::new(self.program);
        let (file, output) = (self.folder.join(FILE), self.folder.join(OUTPUT));
        command.args([
            "--output-format=json",
            &format!("--output={}", output.display()),
            "--name=reads",
            // To fio, a bare colon separates two names.
            &format!("--filename={}", file.display().to_string().replace(':', "\\:")),
            // One process, so that one signal ends it and /proc shows all its reads.
            "--thread",
            "--rw=randread",
            "--direct=1",
            "--norandommap",
            "--randrepeat=0",
            "--time_based",
            "--lat_percentiles=1",
            &format!("--runtime={}ms", duration.as_millis().max(1)),
            &format!("--ioengine={}", self.engine),
            &format!("--bs={}", self.read_bytes),
            &format!("--blockalign={}", self.sector_bytes),
            &format!("--iodepth={}", self.depth),
            &format!("--iodepth_batch_submit={}", self.depth.div_ceil(4)),
            "--iodepth_batch_complete_min=1",
            &format!("--iodepth_batch_complete_max={}", self.depth),
        ]);
        // A child's reads are added to its parent's when it is reaped.
        let before = Usage::of(std::process::id())?;
        let mut process = Process::spawn(&mut command, &[self.core])?;
        // fio keeps the time. Looking for its end meanwhile could disturb it.
        interrupt::sleep(duration)?;
        if !process.wait(GRACE, || {})?.success() {
            return Err(process.explain(anyhow!("fio failed with {}", self.engine)));
        }
        let read_bytes = Usage::of(std::process::id())?.since(before).read_bytes;
        let output = fs::read_to_string(output).context("fio left no results")?;
        parse(&output, read_bytes).context("cannot understand fio's results")
    }
}

fn parse(output: &str, read_bytes: u64) -> Result<Outcome> {
    // Notes may come before the JSON.
    let json: serde_json::Value = serde_json::from_str(&output[output.find('{').unwrap_or(0)..])?;
    let number = |path: &str| {
        let value = json.pointer(&format!("/jobs/0/{path}")).and_then(|value| value.as_f64());
        value.with_context(|| format!("they have no {path}"))
    };
    let seconds = number("read/runtime")? / 1e3;
    let cpu_seconds = (number("usr_cpu")? + number("sys_cpu")?) / 100.0 * seconds;
    Ok(Outcome {
        reads: number("read/total_ios")?,
        seconds,
        p50_us: number("read/lat_ns/percentile/50.000000")? / 1e3,
        p99_us: number("read/lat_ns/percentile/99.000000")? / 1e3,
        usage: Usage { cpu_seconds, read_bytes },
    })
}
