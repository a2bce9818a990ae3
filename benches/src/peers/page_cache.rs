//! Keeping files out of the page cache, so that a server which reads through it reads the device.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Advice, fadvise};

/// Each step drops a slice of the file, so that it keeps the client from its core only briefly. In
/// a whole pass, 100,000 gets a second bring in about 1% of a file of 1 GB.
const INTERVAL: Duration = Duration::from_millis(1);
const SLICES: u64 = 25;

/// Drops the cached pages of a file, or of those in a folder, again and again. It runs on the cores
/// of the thread that started it.
pub(crate) struct Evictor {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Evictor {
    pub fn start(path: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for file in open_all(path)? {
            // Dirty pages cannot be dropped.
            file.sync_data()?;
            fadvise(&file, 0, None, Advice::DontNeed).context("cannot drop cached pages")?;
            let slice_bytes = file.metadata()?.len().div_ceil(SLICES).next_multiple_of(2 << 20);
            files.push((file, slice_bytes));
        }
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            for slice in (0..SLICES).cycle() {
                if stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
                for (file, slice_bytes) in &files {
                    // The last slice is open, as the file may grow.
                    let length = NonZeroU64::new(*slice_bytes).filter(|_| slice + 1 < SLICES);
                    // A failure shows in the device's bytes for each get, which are checked.
                    let _ = fadvise(file, slice * slice_bytes, length, Advice::DontNeed);
                }
            }
        });
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Evictor {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A file, or the files in a folder.
pub(crate) fn open_all(path: &Path) -> Result<Vec<File>> {
    let open = || -> io::Result<Vec<File>> {
        if path.is_file() {
            return Ok(vec![File::open(path)?]);
        }
        let paths =
            path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.iter().filter(|path| path.is_file()).map(File::open).collect()
    };
    open().with_context(|| format!("cannot open {}", path.display()))
}
