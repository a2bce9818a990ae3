//! Decides what a device holds, and formats it if that is safe.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::budget::CorePools;
use crate::clock::{Expiry, Now, Reading};
use crate::device::{BUFFER_BYTES_MAX, Device, Operation};
use crate::doorbell::Doorbell;
use crate::error::{Doing, Error, Result};
use crate::format::root::{Bounds, Found, ROOT_BYTES, Root, State, VERSION};
use crate::format::{Address, BLOCK_BYTES, Generation, Geometry, Salt};
use crate::io::{Class, Io, IoParts};
use crate::root_file::RootFile;

const DISCARD_BYTES_MAX: u64 = 1 << 30;
const SCAN_READS: usize = 2;

/// Chooses the random parts of a new root.
pub(crate) type Entropy<'a> = &'a mut dyn FnMut(&mut [u8]) -> std::io::Result<()>;

/// A device with a queue of its own, for the work that comes before the cores start.
pub(crate) struct Provisioner<'a> {
    io: Io,
    doorbell: Arc<Doorbell>,
    device: &'a dyn Device,
}

impl<'a> Provisioner<'a> {
    pub fn new(device: &'a dyn Device) -> Result<Self> {
        let doorbell = Arc::new(Doorbell::new().doing(|| "make an event descriptor".to_owned())?);
        let sizes = CorePools {
            reads_bytes: BUFFER_BYTES_MAX,
            chores_bytes: SCAN_READS * BUFFER_BYTES_MAX,
        };
        Ok(Self { io: Io::new(IoParts::new(device, sizes, None, &doorbell)?), doorbell, device })
    }

    /// The device's root, or none if the device is blank. Changes nothing.
    pub fn examine(&self, given_bytes: Option<u64>) -> Result<Option<RootFile>> {
        let (device, device_bytes) = (self.name(), self.device.info().size_bytes);
        match self.find_root()? {
            Found::Root { root, copy } => {
                let stored_bytes = root.geometry.size_bytes;
                match given_bytes {
                    Some(given_bytes) if whole_blocks(given_bytes) != stored_bytes => {
                        Err(Error::SizeMismatch { device, stored_bytes, given_bytes })
                    }
                    _ if device_bytes < stored_bytes => {
                        Err(Error::Truncated { device, stored_bytes, device_bytes })
                    }
                    _ => Ok(Some(RootFile::new(*root, copy))),
                }
            }
            Found::Newer { version } => {
                Err(Error::NewerFormat { device, found: version, known: VERSION })
            }
            Found::Damaged => Err(Error::DamagedRoot(device)),
            Found::Nothing => match self.run("read", self.first_data())? {
                Some(offset) => Err(Error::Foreign { device, offset }),
                None => Ok(None),
            },
        }
    }

    pub fn find_root(&self) -> Result<Found> {
        self.run("read", RootFile::read(&self.io))
    }

    /// The geometry that a new store of `given_bytes` would have. Without a size it takes the
    /// whole device, or `default_bytes` of an empty file.
    pub fn plan(&self, given_bytes: Option<u64>, default_bytes: u64) -> Result<Geometry> {
        let present = Some(self.device.info().size_bytes).filter(|&bytes| bytes != 0);
        let size_bytes = whole_blocks(given_bytes.or(present).unwrap_or(default_bytes));
        Geometry::for_size(size_bytes).ok_or_else(|| {
            Error::Invalid(format!(
                "{} cannot be {size_bytes} bytes; give it a size from {} MiB to {} TiB, as in PATH:1G",
                self.name(),
                Geometry::SIZE_BYTES_MIN >> 20,
                Geometry::SIZE_BYTES_MAX >> 40
            ))
        })
    }

    /// Makes the device an empty store. What it held cannot pass the new store's checksums, so
    /// none of it need be erased.
    pub fn format(&self, geometry: Geometry, now: Now, entropy: Entropy<'_>) -> Result<RootFile> {
        let device_bytes = self.device.reserve(geometry.size_bytes)?;
        if device_bytes < geometry.size_bytes {
            return Err(Error::Invalid(format!(
                "{} is only {device_bytes} bytes long; give a smaller size, or none",
                self.name()
            )));
        }
        let (mut salt, mut secret) = ([0; 8], [0; 16]);
        entropy(&mut salt)
            .and_then(|()| entropy(&mut secret))
            .doing(|| "get random bytes".to_owned())?;
        let root = Root {
            salt: Salt(u64::from_le_bytes(salt)),
            secret,
            geometry,
            counter: 0,
            id_ceiling: 0,
            resumed_generation: Generation(0),
            written_at: Reading { store_ms: now.wall_ms, wall_ms: now.wall_ms },
            clear_at: Expiry::NEVER,
            state: State::Stopped,
            logs: vec![Bounds::default(); geometry.partitions as usize],
        };
        // The first copy goes first: between two stores' roots, it is the one that counts.
        let mut file = RootFile::new(root, 1);
        self.write_root(&mut file)?;
        self.io.block_on(&self.doorbell, self.discard_log(geometry));
        Ok(file)
    }

    pub fn write_root(&self, file: &mut RootFile) -> Result<()> {
        let mut buffer = Arc::new(self.io.scratch(ROOT_BYTES).expect("no read is in flight"));
        self.run("write to", file.write(&self.io, self.device, &mut buffer))
    }

    /// A discard is only advice, so its failure is none of the format's.
    async fn discard_log(&self, geometry: Geometry) {
        let mut offset = u64::from(geometry.segment_bytes);
        while self.device.info().discards && offset < geometry.size_bytes {
            let bytes = DISCARD_BYTES_MAX.min(geometry.size_bytes - offset);
            if let Err(cause) = self.io.perform(Operation::Discard { offset, bytes }).await {
                return tracing::debug!("cannot discard {}: {cause}", self.name());
            }
            offset += bytes;
        }
    }

    /// The offset of the first byte that is not zero.
    async fn first_data(&self) -> std::io::Result<Option<u64>> {
        let size_bytes = self.device.info().size_bytes;
        let start = |from: u64| {
            let offset = self.device.next_data(from).map(whole_blocks)?.max(from);
            let bytes = size_bytes.checked_sub(offset)?.min(BUFFER_BYTES_MAX as u64);
            (bytes > 0)
                .then(|| (offset, self.io.read(Address(offset), bytes as usize, Class::Chore)))
        };
        let mut reported = Instant::now();
        let mut next = start(0);
        while let Some((offset, ticket)) = next {
            next = start(offset + BUFFER_BYTES_MAX as u64);
            let bytes = self.io.fetch_started(ticket).await?;
            if bytes.iter().fold(0, |any, byte| any | byte) != 0 {
                return Ok(bytes.iter().position(|&byte| byte != 0).map(|at| offset + at as u64));
            }
            if reported.elapsed() > Duration::from_secs(2) {
                reported = Instant::now();
                tracing::info!(
                    "checking that {} is blank: {}% (`windrow format --force` skips this)",
                    self.name(),
                    offset * 100 / size_bytes
                );
            }
        }
        Ok(None)
    }

    fn run<T>(&self, verb: &str, task: impl Future<Output = std::io::Result<T>>) -> Result<T> {
        self.io.block_on(&self.doorbell, task).doing(|| format!("{verb} {}", self.name()))
    }

    fn name(&self) -> String {
        self.device.info().name.clone()
    }
}

fn whole_blocks(bytes: u64) -> u64 {
    bytes - bytes % BLOCK_BYTES as u64
}
