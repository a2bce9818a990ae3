//! What a server passes to the program that takes over from it, in a file in RAM.
//!
//! The file is a series of pieces, each after its length: a manifest in JSON, so that a later release
//! can add to it, then the store's bytes, and then each connection's input and output.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use windrow_engine::nonblocking::Handover;

use crate::connection::Suspended;
use crate::core::Handed;
use crate::net::listen::Inherited;
use crate::process::program::{self, Program};
use crate::serve::listeners::Sockets;

/// It rises only with a change that an earlier or later release could misread.
const VERSION: u32 = 1;

/// What stays the same through every upgrade.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub program: Program,
    /// The store's path if no device is named. It depends on who started the server.
    pub default_store: Option<OsString>,
}

pub struct Parcel {
    pub origin: Origin,
    pub sockets: Sockets,
    /// For a check, this is only the store's outline.
    pub store: Handover,
    pub connections: Vec<Handed>,
    /// When the old program stopped serving, on the engine's monotonic clock.
    pub paused_at_us: u64,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    origin: Origin,
    admin_sockets: Vec<RawFd>,
    data_sockets: Vec<RawFd>,
    store_files: Vec<RawFd>,
    connections: Vec<(RawFd, Suspended)>,
    paused_at_us: u64,
}

/// A parcel that has been written. Its descriptors stay open across an `exec` while this lasts.
pub struct Packed {
    pub file: File,
    _descriptors: Vec<OwnedFd>,
}

pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("windrow-upgrade", MemfdFlags::CLOEXEC)?.into())
}

impl Parcel {
    pub fn pack(self) -> io::Result<Packed> {
        let mut descriptors = Vec::new();
        let mut keep = |file: OwnedFd| {
            let number = file.as_raw_fd();
            descriptors.push(file);
            number
        };
        let Sockets { admin, data } = self.sockets;
        let manifest = Manifest {
            origin: self.origin,
            admin_sockets: admin.0.into_iter().map(|one| keep(one.into())).collect(),
            data_sockets: data.0.into_iter().map(|one| keep(one.into())).collect(),
            store_files: self.store.files.into_iter().map(&mut keep).collect(),
            connections: self
                .connections
                .into_iter()
                .map(|(one, state)| (keep(one), state))
                .collect(),
            paused_at_us: self.paused_at_us,
        };
        let mut out = BufWriter::new(memory_file()?);
        let first =
            [VERSION.to_le_bytes().to_vec(), serde_json::to_vec(&manifest)?, self.store.bytes];
        let buffers = manifest.connections.into_iter().flat_map(|(_, one)| [one.input, one.output]);
        for piece in first.into_iter().chain(buffers) {
            out.write_all(&(piece.len() as u64).to_le_bytes())?;
            out.write_all(&piece)?;
        }
        let mut file = out.into_inner()?;
        file.rewind()?;
        descriptors.iter().try_for_each(|one| program::keep_open_on_exec(one.as_fd()))?;
        Ok(Packed { file, _descriptors: descriptors })
    }

    pub fn unpack(file: impl Read) -> Result<Self> {
        let mut file = BufReader::new(file);
        let mut piece = || {
            let (mut length, mut piece) = ([0; 8], Vec::new());
            file.read_exact(&mut length)?;
            file.by_ref().take(u64::from_le_bytes(length)).read_to_end(&mut piece)?;
            io::Result::Ok(piece)
        };
        ensure!(
            piece()? == VERSION.to_le_bytes(),
            "this release is upgraded in another way than the running one, which needs a restart"
        );
        let manifest: Manifest = serde_json::from_slice(&piece()?)?;
        let store = Handover { bytes: piece()?, files: inherit(manifest.store_files)? };
        let connection = |(number, mut state): (RawFd, Suspended)| {
            (state.input, state.output) = (piece()?, piece()?);
            Ok((program::inherit(number)?, state))
        };
        Ok(Self {
            origin: manifest.origin,
            sockets: Sockets {
                admin: Inherited(inherit(manifest.admin_sockets)?),
                data: Inherited(inherit(manifest.data_sockets)?),
            },
            store,
            connections: manifest
                .connections
                .into_iter()
                .map(connection)
                .collect::<io::Result<_>>()?,
            paused_at_us: manifest.paused_at_us,
        })
    }
}

fn inherit<T: From<OwnedFd>>(numbers: Vec<RawFd>) -> io::Result<Vec<T>> {
    numbers.into_iter().map(|number| program::inherit(number).map(T::from)).collect()
}
