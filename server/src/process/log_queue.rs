//! Hands log lines to a thread of their own, so that a slow disk or a full pipe holds nobody up.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

/// How many lines may wait to be written. Further ones are dropped, and counted.
const LINES_MAX: usize = 1024;
/// A longer line is cut.
const LINE_BYTES_MAX: usize = 2 << 10;

pub struct LogQueue {
    lines: SyncSender<Vec<u8>>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    queued: AtomicU64,
    written: AtomicU64,
    dropped: AtomicU64,
}

impl LogQueue {
    pub fn start(out: impl Write + Send + 'static) -> io::Result<Self> {
        let ((lines, queue), counts) = (sync_channel(LINES_MAX), Arc::<Counts>::default());
        let shared = Arc::clone(&counts);
        let thread = std::thread::Builder::new().name("log".to_owned());
        thread.spawn(move || {
            // This thread lasts until an `exec`, and a signal that it took just before would be lost.
            super::signals::set_blocked(true);
            write_lines(&queue, out, &shared)
        })?;
        Ok(Self { lines, counts })
    }

    /// Never waits.
    pub fn push(&self, line: &[u8]) {
        let line = match line.get(..LINE_BYTES_MAX) {
            Some(start) => [String::from_utf8_lossy(start).trim_end(), "\n"].concat().into_bytes(),
            None => line.to_vec(),
        };
        let Counts { queued, dropped, .. } = &*self.counts;
        if self.lines.try_send(line).is_ok() { queued } else { dropped }
            .fetch_add(1, Ordering::Relaxed);
    }

    /// Waits until the lines so far are written, unless that takes too long.
    pub fn flush(&self, timeout: Duration) {
        let (queued, start) = (self.counts.queued.load(Ordering::Relaxed), Instant::now());
        while self.counts.written.load(Ordering::Acquire) < queued && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// A write that fails has nowhere to be reported.
fn write_lines(queue: &Receiver<Vec<u8>>, mut out: impl Write, counts: &Counts) {
    for line in queue {
        let _ = out.write_all(&line);
        let dropped = counts.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            let notice = format!("{dropped} lines were dropped, as the log could not keep up\n");
            let _ = out.write_all(notice.as_bytes());
        }
        counts.written.fetch_add(1, Ordering::Release);
    }
}
