//! A drive's writer: the one task that puts the drive's logs and its superblock on the device.
//!
//! It leads the drive's recovery. Then it submits the writes that the logs queue, beside the flusher
//! that makes them durable.

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::pin;

use super::catalog_file::CatalogFile;
use super::flusher::{Flusher, superblock_buffer};
use super::lease;
use super::recovery::{self, Recovery, Restart, Stored};

use crate::base::task::{alongside, unless, until};
use crate::device::Operation;
use crate::log::ownership::HEARTBEAT_US;
use crate::state::context::DriveContext;

pub(super) async fn run(cx: &DriveContext, recovery: &Recovery, catalog: CatalogFile) {
    let stored = recovery.take_stored(cx.number());
    let last = stored.file.last.clone();
    let recover_and_write = async {
        let Some(restart) = recover(cx, recovery, stored).await else { return };
        let written = Cell::new(0);
        let started = Flusher::start(cx, restart, catalog, &written).await;
        let Some(flusher) = recovery.finish_drive(cx, started) else { return };
        alongside(flusher.run(), submit_writes(cx, &written)).await;
    };
    match cx.drive().device().info().shared {
        true => alongside(recover_and_write, lease::renew(cx, &last)).await,
        false => recover_and_write.await,
    }
}

/// Recovery can take minutes, and other hosts must see meanwhile that the drive is in use.
async fn recover(cx: &DriveContext, recovery: &Recovery, stored: Stored) -> Option<Restart> {
    let (device, mut file) = (cx.drive().device(), stored.file.as_stored());
    let mut recovering = pin!(recovery::recover_drive(recovery, cx, stored));
    while device.info().shared && !cx.drive().has_failed() {
        let due_us = cx.now().monotonic_us + HEARTBEAT_US;
        if let Some(restart) = unless(|| cx.has_come(due_us), recovering.as_mut()).await {
            return restart;
        }
        if let Err(cause) = file.write(cx.io(), device, &mut superblock_buffer(cx).await).await {
            cx.fail(&cause);
        }
    }
    recovering.await
}

/// Submits what the logs queue, and tells them in the same order what has been written. `written`
/// counts those writes.
async fn submit_writes(cx: &DriveContext, written: &Cell<u64>) {
    let drive = cx.drive();
    let mut in_flight = VecDeque::new();
    let cause = until(|| {
        while let Some(write) = drive.writes().pop() {
            // This write would give a truncated file its size back, and so hide the loss.
            if write.address.0 + write.buffer.len() as u64 == drive.geometry().size_bytes
                && let Err(cause) = drive.device().check()
            {
                return Some(cause);
            }
            let operation = Operation::Write { offset: write.address.0, buffer: write.buffer };
            in_flight.push_back(((write.partition, write.stream), cx.io().submit(operation)));
        }
        let before = written.get();
        while let Some(result) = in_flight.front().and_then(|(_, ticket)| ticket.outcome()) {
            let ((partition, stream), _) = in_flight.pop_front().expect("it was just looked at");
            if let Err(cause) = result {
                return Some(cause);
            }
            drive.partitions()[usize::from(partition)]
                .lock()
                .logs_mut()
                .log_mut(stream)
                .note_written();
            written.set(written.get() + 1);
        }
        if written.get() != before {
            cx.store().cores().wake_waiters();
        }
        None
    })
    .await;
    cx.fail(&cause);
}
