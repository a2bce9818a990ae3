//! Reads and writes one device outside any running store.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::device_spec::DeviceSpec;
use crate::base::doorbell::Doorbell;
use crate::base::error::{Doing, Error, Result};
use crate::base::task::until;
use crate::device::host::Host;
use crate::device::io::{Class, Io, PoolSizes, Scheduler, Ticket, Tolerance};
use crate::device::{BUFFER_BYTES_MAX, Device, Operation};
use crate::format::secret::Secret;
use crate::format::superblock::{Found, SUPERBLOCK_BYTES, Superblock, VERSION};
use crate::format::{Address, BLOCK_BYTES, Geometry};
use crate::log::ownership::Probe;
use crate::log::superblock::{Examination, SuperblockFile, flush};

const DISCARD_BYTES_MAX: u64 = 1 << 30;
const SCAN_READS: usize = 2;
const OVERWRITES_IN_FLIGHT: usize = 16;
const PROBE_ATTEMPTS: u32 = 5;
const PROBE_PAUSE: Duration = Duration::from_millis(100);

/// The geometry of a new drive.
pub(crate) fn plan(spec: &DeviceSpec, size_bytes: u64) -> Result<Geometry> {
    Geometry::for_size(Geometry::whole_blocks(size_bytes)).ok_or_else(|| {
        Error::Invalid(format!(
            "{spec} cannot be {size_bytes} bytes; give it a size from {} MiB to {} TiB, as in PATH:1G",
            Geometry::SIZE_BYTES_MIN >> 20,
            Geometry::SIZE_BYTES_MAX >> 40
        ))
    })
}

/// What to make of a device of which only the superblock's second copy is left. That may be damage,
/// or the device may have been put to another use, which opening the store would destroy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Overwritten {
    Refuse,
    Accept,
    Ignore,
}

/// A device with a queue of its own, for the work that comes before the cores start.
pub(crate) struct Provisioner<'a> {
    io: Io,
    doorbell: Arc<Doorbell>,
    device: &'a dyn Device,
    host: &'a dyn Host,
}

impl<'a> Provisioner<'a> {
    /// For a device that is about to be written to.
    pub fn claim(device: &'a dyn Device, host: &'a dyn Host) -> Result<Self> {
        device.claim()?;
        Self::new(device, host)
    }

    /// For a device that is only read.
    pub fn new(device: &'a dyn Device, host: &'a dyn Host) -> Result<Self> {
        let doorbell = Arc::new(Doorbell::new().doing(|| "make an event descriptor".to_owned())?);
        let sizes = PoolSizes {
            reads_bytes: BUFFER_BYTES_MAX,
            background_bytes: SCAN_READS * BUFFER_BYTES_MAX,
        };
        let io = Io::new(Scheduler::new(device, sizes, None, &doorbell, Tolerance::Lenient)?);
        Ok(Self { io, doorbell, device, host })
    }

    /// The device's superblock, if it has one. If something has overwritten the start of the device,
    /// `overwritten` decides what its second copy counts for.
    pub fn examine(&self, overwritten: Overwritten) -> Result<Option<SuperblockFile>> {
        self.examine_within(self.device.info().size_bytes, overwritten)
    }

    fn examine_within(
        &self,
        device_bytes: u64,
        overwritten: Overwritten,
    ) -> Result<Option<SuperblockFile>> {
        let device = self.name();
        let examination = self.run("read", Examination::read(&self.io, device_bytes))?;
        match (examination.is_overwritten, examination.into_file()) {
            (true, Ok(_)) if overwritten == Overwritten::Ignore => Ok(None),
            (true, Ok(_)) if overwritten == Overwritten::Refuse => Err(Error::Invalid(format!(
                "something has overwritten the start of {device}, which held a windrow store; open that \
                 from its second superblock with --accept-damage, or erase it with `windrow format --force`"
            ))),
            (_, Ok(file)) => match file.superblock.geometry.size_bytes {
                stored_bytes if device_bytes < stored_bytes => {
                    Err(Error::Truncated { device, stored_bytes, device_bytes })
                }
                _ => Ok(Some(file)),
            },
            (_, Err(Found::Newer { version })) => {
                Err(Error::NewerFormat { device, found: version, known: VERSION })
            }
            (_, Err(Found::Nothing)) => Ok(None),
            (_, Err(_)) => Err(Error::DamagedRoot(device)),
        }
    }

    /// Reads the superblock of a device that has been checked to hold one. Its size is not checked
    /// again, as a file may have been enlarged since it was opened.
    pub fn reread(&self) -> Result<SuperblockFile> {
        self.examine_within(u64::MAX, Overwritten::Accept)?
            .ok_or_else(|| Error::DamagedRoot(self.name()))
    }

    /// Refuses a device whose superblock has been written since `file` was read.
    pub fn check_unchanged(&self, file: &SuperblockFile) -> Result<()> {
        let mut attempts = 1;
        loop {
            match self.read_with(async |io| file.last.confirm(io).await) {
                Ok(Probe::Unchanged) => return Ok(()),
                Ok(Probe::Unreadable(_)) if attempts < PROBE_ATTEMPTS => attempts += 1,
                Ok(Probe::Unreadable(cause)) => {
                    return Err(cause).doing(|| format!("read the superblock of {}", self.name()));
                }
                Err(_) => return Err(Error::InUse(self.name())),
            }
            self.host.sleep(PROBE_PAUSE);
        }
    }

    /// Runs a task that only reads.
    pub fn read_with<T>(&self, task: impl AsyncFnOnce(&Io) -> T) -> T {
        self.io.block_on(self.host, &self.doorbell, task(&self.io))
    }

    pub fn check_blank(&self) -> Result<()> {
        let (name, mut reported) = (self.name(), Instant::now());
        let offset = self.first_data(|done| {
            if reported.elapsed() > Duration::from_secs(2) {
                reported = Instant::now();
                let percent = done * 100.0;
                tracing::info!(
                    "checking that {name} is blank: {percent:.0}% (--auto-format skips this)"
                );
            }
        })?;
        // That can take hours, in which another host may have made a store here.
        if self.examine(Overwritten::Ignore)?.is_some() {
            return Err(Error::InUse(self.name()));
        }
        offset.map_or(Ok(()), |offset| Err(Error::Foreign { device: self.name(), offset }))
    }

    /// Makes the device an empty drive. What it held cannot pass the new drive's checksums, so
    /// none of it need be erased.
    pub fn format(&self, superblock: Superblock) -> Result<SuperblockFile> {
        let (geometry, secret) = (superblock.geometry, superblock.secret.clone());
        let first = if secret.wrapped().is_some() { Secret::Clear([0; _]) } else { secret.clone() };
        let mut file = SuperblockFile::fresh(Superblock { secret: first, ..superblock });
        self.enlarge(&mut file, geometry.size_bytes)?;
        if file.superblock.secret != secret {
            file.superblock.secret = secret;
            self.write_superblock(&mut file)?;
        }
        let (segment_bytes, anchor) =
            (u64::from(geometry.segment_bytes), file.superblock.copies()[1].0);
        for range in [segment_bytes..anchor, anchor + segment_bytes..geometry.size_bytes] {
            self.discard(range);
        }
        Ok(file)
    }

    pub fn enlarge(&self, file: &mut SuperblockFile, size_bytes: u64) -> Result<()> {
        let device_bytes = self.device.reserve(size_bytes)?;
        if device_bytes < size_bytes {
            return Err(Error::Invalid(format!(
                "{} is only {device_bytes} bytes long; give a smaller size, or none",
                self.name()
            )));
        }
        file.superblock.geometry.size_bytes = size_bytes;
        self.write_superblock(file)
    }

    pub fn write_superblock(&self, file: &mut SuperblockFile) -> Result<()> {
        let mut buffer = Arc::new(self.io.scratch(SUPERBLOCK_BYTES).expect("no read is in flight"));
        // After a kill, the copy that was read may be only in the device's cache.
        self.run("flush", flush(&self.io, self.device))?;
        self.run("write to", file.write(&self.io, self.device, &mut buffer))
    }

    /// Writes zeros to ranges of whole blocks, and makes that durable. `progress` is told the share
    /// that is done.
    pub fn overwrite(&self, ranges: &[Range<u64>], mut progress: impl FnMut(f64)) -> Result<()> {
        let zeros = |bytes| {
            let mut buffer = self.io.scratch(bytes).expect("no read is in flight");
            buffer.fill(0);
            Arc::new(buffer)
        };
        // Writes share these two, of which the second serves for the ends of ranges.
        let buffers = [BUFFER_BYTES_MAX, BLOCK_BYTES].map(zeros);
        let all_bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let (mut tickets, mut done_bytes) = (VecDeque::<Ticket>::new(), 0);
        self.run("write to", async {
            for Range { start: mut offset, end } in ranges.iter().cloned() {
                while let Some(buffer) = buffers.iter().find(|one| offset + one.len() as u64 <= end)
                {
                    if tickets.len() == OVERWRITES_IN_FLIGHT {
                        until(|| tickets[0].outcome()).await?;
                        tickets.pop_front();
                    }
                    let write = Operation::Write { offset, buffer: Arc::clone(buffer) };
                    tickets.push_back(self.io.submit(write));
                    offset += buffer.len() as u64;
                    done_bytes += buffer.len() as u64;
                    progress(done_bytes as f64 / all_bytes as f64);
                }
            }
            for ticket in tickets {
                until(|| ticket.outcome()).await?;
            }
            flush(&self.io, self.device).await
        })
    }

    /// A discard is only advice, so its failure is no error. Returns whether the device took it.
    pub fn discard(&self, Range { start, end }: Range<u64>) -> bool {
        let mut offsets = (start..end).step_by(DISCARD_BYTES_MAX as usize);
        let discard = |offset: u64| {
            let bytes = DISCARD_BYTES_MAX.min(end - offset);
            let outcome =
                self.run("discard", self.io.perform(Operation::Discard { offset, bytes }));
            outcome.inspect_err(|error| tracing::debug!("{error}")).is_ok()
        };
        self.device.info().discards && offsets.all(discard)
    }

    /// The offset of the first byte that is not blank. Erased flash reads as zeros or as ones.
    pub fn first_data(&self, progress: impl FnMut(f64)) -> Result<Option<u64>> {
        self.run("read", self.scan(progress))
    }

    async fn scan(&self, mut progress: impl FnMut(f64)) -> std::io::Result<Option<u64>> {
        let size_bytes = self.device.info().size_bytes;
        let start = |from: u64| {
            let offset = self.device.next_data(from).map(Geometry::whole_blocks)?.max(from);
            let bytes = size_bytes.checked_sub(offset)?.min(BUFFER_BYTES_MAX as u64);
            (bytes > 0)
                .then(|| (offset, self.io.read(Address(offset), bytes as usize, Class::Background)))
        };
        let mut next = start(0);
        while let Some((offset, ticket)) = next {
            next = start(offset + BUFFER_BYTES_MAX as u64);
            let bytes = ticket.wait().await?;
            for (block, start) in bytes.chunks(BLOCK_BYTES).zip((offset..).step_by(BLOCK_BYTES)) {
                let blank = if block[0] == u8::MAX { u8::MAX } else { 0 };
                if block.iter().fold(0, |any, byte| any | (byte ^ blank)) != 0 {
                    return Ok(block
                        .iter()
                        .position(|&byte| byte != 0)
                        .map(|at| start + at as u64));
                }
            }
            progress(offset as f64 / size_bytes as f64);
        }
        Ok(None)
    }

    fn run<T>(&self, verb: &str, task: impl Future<Output = std::io::Result<T>>) -> Result<T> {
        self.io
            .block_on(self.host, &self.doorbell, task)
            .doing(|| format!("{verb} {}", self.name()))
    }

    fn name(&self) -> String {
        self.device.info().name.clone()
    }
}
