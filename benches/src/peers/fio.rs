//! fio: what one core gets from the device with no network and no index in the way.

use std::fs;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Advice, AtFlags, CWD, StatxFlags, fadvise, statx};

use super::Place;
use super::process::Process;
use crate::comparison::{Cost, Sample, Side};
use crate::host::Usage;
use crate::interrupt;
use crate::load::Dataset;
use crate::progress::Progress;

/// The size of windrow's largest write.
pub(crate) const WRITE_BYTES: u64 = 256 << 10;
const ENGINES: [&str; 2] = ["io_uring", "libaio"];

/// Which fio to run, and how.
#[derive(Debug, clap::Args)]
pub(crate) struct Fio {
    /// The fio to run
    #[arg(long, value_name = "PATH", default_value = "fio")]
    fio: PathBuf,
    /// Reads in flight on each core, for the tools that find a device's limit
    #[arg(long, value_name = "DEPTH", default_value = "128")]
    pub fio_depth: NonZeroUsize,
}

/// Direct random reads or sequential writes, by a thread on each core.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    fio: &'a Fio,
    place: &'a Place,
    /// For fio's results.
    folder: &'a Path,
    cores: &'a [usize],
    engine: &'static str,
    /// As fio names it: `read` or `write`.
    direction: &'static str,
    block_bytes: u64,
    sector_bytes: u64,
}

impl Fio {
    /// Fills `place`, and gives a job that reads like gets of `dataset` for each engine that works.
    pub fn jobs<'a>(
        &'a self,
        place: &'a Place,
        folder: &'a Path,
        cores: &'a [usize],
        dataset: &Dataset,
    ) -> Result<Vec<Job<'a>>> {
        let read_bytes = |sector_bytes| spanned_bytes(dataset.stored_record_bytes(), sector_bytes);
        self.working_jobs(place, folder, cores, "read", read_bytes)
    }

    /// Likewise, for writes of [`WRITE_BYTES`].
    pub fn write_jobs<'a>(
        &'a self,
        place: &'a Place,
        folder: &'a Path,
        cores: &'a [usize],
    ) -> Result<Vec<Job<'a>>> {
        self.working_jobs(place, folder, cores, "write", |_| WRITE_BYTES)
    }

    fn working_jobs<'a>(
        &'a self,
        place: &'a Place,
        folder: &'a Path,
        cores: &'a [usize],
        direction: &'static str,
        block_bytes: impl FnOnce(u64) -> u64,
    ) -> Result<Vec<Job<'a>>> {
        fill(place).with_context(|| format!("cannot fill {} for fio", place.path.display()))?;
        let sector_bytes = sector_bytes(&place.path);
        let block_bytes = block_bytes(sector_bytes);
        let (mut jobs, mut failure) = (Vec::new(), None);
        for engine in ENGINES {
            let job = Job {
                fio: self,
                place,
                folder,
                cores,
                engine,
                direction,
                block_bytes,
                sector_bytes,
            };
            // Containers often deny io_uring, and one engine is enough.
            match job.run(Duration::from_millis(10)) {
                Ok(_) => jobs.push(job),
                Err(error) => failure = Some(error),
            }
        }
        failure.filter(|_| jobs.is_empty()).map_or(Ok(jobs), Err)
    }
}

/// Writes every byte, since reads of a hole or of a discarded block never reach the flash.
fn fill(place: &Place) -> Result<()> {
    let progress = Progress::new("writing fio's data");
    let mut file = place.open_to_write()?;
    let mut random = fastrand::Rng::with_seed(0);
    let mut chunk = vec![0; 1 << 20];
    for offset in (0..place.bytes).step_by(chunk.len()) {
        interrupt::check()?;
        random.fill(&mut chunk);
        file.write_all(&chunk)?;
        progress.show(offset as f64 / place.bytes as f64);
    }
    file.sync_all()?;
    Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
}

/// The unit of a direct read. Kernels before 6.1 do not say, and 512 is assumed.
fn sector_bytes(path: &Path) -> u64 {
    let status = statx(CWD, path, AtFlags::empty(), StatxFlags::DIOALIGN);
    status.map_or(0, |status| status.stx_dio_offset_align).max(512).into()
}

/// A record at a random offset spans a sector more than its length, on average. To the nearest
/// whole sector.
pub(crate) fn spanned_bytes(record_bytes: u64, sector_bytes: u64) -> u64 {
    (record_bytes + sector_bytes + sector_bytes / 2) / sector_bytes * sector_bytes
}

impl Job<'_> {
    pub fn side(&self) -> Side<'_> {
        let Self { engine, direction, block_bytes, fio, .. } = self;
        let name =
            format!("fio ({engine}, {direction}s of {block_bytes} bytes, {} deep)", fio.fio_depth);
        Side::new(name, |duration| self.run(duration))
    }

    fn run(&self, duration: Duration) -> Result<Sample> {
        let (output, depth) = (self.folder.join("fio.json"), self.fio.fio_depth.get());
        let mut command = Command::new(&self.fio.fio);
        command.args([
            "--output-format=json",
            &format!("--output={}", output.display()),
            "--name=job",
            // To fio, a bare colon separates two names.
            &format!("--filename={}", self.place.path.display().to_string().replace(':', "\\:")),
            &format!("--size={}", self.place.bytes),
            // One process, so that one signal ends it and /proc shows all its reads.
            "--thread",
            &format!("--numjobs={}", self.cores.len()),
            "--group_reporting",
            "--direct=1",
            "--norandommap",
            "--randrepeat=0",
            "--time_based",
            "--lat_percentiles=1",
            &format!("--runtime={}ms", duration.as_millis().max(1)),
            &format!("--ioengine={}", self.engine),
            &format!("--bs={}", self.block_bytes),
            &format!("--blockalign={}", self.sector_bytes),
            &format!("--iodepth={depth}"),
            &format!("--iodepth_batch_submit={}", depth.div_ceil(4)),
            "--iodepth_batch_complete_min=1",
            &format!("--iodepth_batch_complete_max={depth}"),
        ]);
        match self.direction {
            "read" => command.args(["--readonly", "--rw=randread"]),
            _ => command.args(["--rw=write", "--end_fsync=1"]),
        };
        // A child's reads are added to its parent's when it is reaped.
        let before = Usage::of(std::process::id())?;
        Process::spawn(&mut command, self.cores)?.finish(duration)?;
        let read_bytes = Usage::of(std::process::id())?.since(before).read_bytes;
        let output = fs::read_to_string(output).context("fio left no results")?;
        parse(&output, self.direction, read_bytes).context("cannot understand fio's results")
    }
}

fn parse(output: &str, direction: &str, read_bytes: u64) -> Result<Sample> {
    // Notes may come before the JSON.
    let json: serde_json::Value = serde_json::from_str(&output[output.find('{').unwrap_or(0)..])?;
    let number = |path: &str| {
        let value = json.pointer(&format!("/jobs/0/{path}")).and_then(|value| value.as_f64());
        value.with_context(|| format!("they have no {path}"))
    };
    let thread_seconds = number("job_runtime")? / 1e3;
    let cpu_seconds = (number("usr_cpu")? + number("sys_cpu")?) / 100.0 * thread_seconds;
    let cost = Cost {
        seconds: number(&format!("{direction}/runtime"))? / 1e3,
        usage: Usage { cpu_seconds, read_bytes },
    };
    Ok(Sample {
        p50_us: Some(number(&format!("{direction}/lat_ns/percentile/50.000000"))? / 1e3),
        p99_us: Some(number(&format!("{direction}/lat_ns/percentile/99.000000"))? / 1e3),
        ..Sample::new(number(&format!("{direction}/total_ios"))? as u64, cost)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fio_reads_what_a_packed_record_spans() {
        assert_eq!(spanned_bytes(1080, 512), 1536);
        assert_eq!(spanned_bytes(1080, 4096), 4096);
        assert_eq!(spanned_bytes(8248, 512), 8704);
    }
}
