//! The upgrade in place that SIGUSR2 asks for: the process becomes the binary that is now at its path.
//!
//! ```text
//! serving   check ─► release the hot cache ─► end slow TLS requests ─► pause reclaim ─► drain
//! paused    suspend the connections ─► stop the store ─► exec ─► take over the store ─► resume
//! ```
//!
//! Until the drain, a failure only cancels the upgrade.

mod candidate;
pub mod check;
mod parcel;

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use candidate::Candidate;
pub use parcel::{Origin, Parcel};
use windrow_engine::nonblocking::{Handover, Now};

use super::listeners::Listeners;
use crate::admin::AdminThread;
use crate::cli::ServeOptions;
use crate::instance::{Drain, Instance};
use crate::process::{logging, program, systemd};

/// The variable that has the number of the parcel's descriptor.
const HANDOVER_VARIABLE: &str = "WINDROW_HANDOVER";
/// The variable that tells the old binary why it runs again in place of the new one.
const FAILURE_VARIABLE: &str = "WINDROW_UPGRADE_FAILURE";
/// The check's process takes about this much memory, which the hot cache lends if it can.
const CHECK_BYTES: usize = 16 << 20;
/// How long TLS clients have for the requests that they are in the middle of.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);
/// How long new connections wait for the last requests over TLS, UDP and the admin port.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
const LOG_TIMEOUT: Duration = Duration::from_millis(20);

/// What the program before this one has passed on, if this start is an upgrade.
pub fn inherited() -> Result<Option<Parcel>> {
    let unpack = |number: String| Parcel::unpack(File::from(program::inherit(number.parse()?)?));
    let parcel = std::env::var(HANDOVER_VARIABLE).ok().map(unpack).transpose();
    parcel.with_context(|| {
        format!("cannot take over from ${HANDOVER_VARIABLE}, which only an upgrade may set")
    })
}

/// The steps of an upgrade that may take long. They run on a thread of their own.
pub struct Preparation(JoinHandle<Option<Candidate>>);

impl Preparation {
    pub fn start(
        instance: &Arc<Instance>,
        options: &ServeOptions,
        origin: &Origin,
        listeners: &Listeners,
    ) -> Option<Self> {
        let (program, instance) = (origin.program.clone(), Arc::clone(instance));
        tracing::info!("upgrading to {}", program.path().display());
        systemd::status("upgrading");
        let start = || {
            let candidate = Candidate::open(&program, options.config.as_deref())
                .context("the new binary cannot be opened")?;
            let parcel = Parcel {
                origin: origin.clone(),
                sockets: listeners.copy_sockets()?,
                store: Handover { bytes: instance.store.outline(), files: Vec::new() },
                connections: Vec::new(),
                paused_at_us: 0,
            };
            let body = move || {
                let prepared = prepare(&instance, parcel, &candidate).inspect_err(|error| {
                    instance.cores.set_drain(Drain::Nothing);
                    instance.store.cancel_handover();
                    report_failure(error);
                });
                prepared.ok().map(|()| candidate)
            };
            anyhow::Ok(std::thread::Builder::new().name("upgrade".to_owned()).spawn(body)?)
        };
        start().map(Self).inspect_err(report_failure).ok()
    }

    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }

    /// None if the upgrade is cancelled.
    pub fn finish(self) -> Option<Candidate> {
        self.0.join().expect("a panic aborts")
    }
}

fn report_failure(error: &anyhow::Error) {
    let status = format!("not upgraded, and serving as before: {error:#}");
    tracing::error!("{status}");
    systemd::status(&status.replace('\n', " "));
}

fn prepare(instance: &Instance, parcel: Parcel, candidate: &Candidate) -> Result<()> {
    let store = &instance.store;
    let loan_bytes = store.resize_loan(0, CHECK_BYTES);
    let outline = parcel.store.bytes.clone();
    let verdict = check::ask(parcel);
    store.resize_loan(loan_bytes, 0);
    verdict.context("the new binary cannot take over")?;

    store.release_hot_cache();
    instance.cores.set_drain(Drain::Busy);
    if !wait_until(BUSY_TIMEOUT, || instance.cores.are_drained()) {
        tracing::warn!("some TLS clients are too slow with their requests, and will be cut off");
    }
    store.pause_upkeep();
    let is_at_rest = wait_until(RECLAIM_TIMEOUT, || store.is_at_rest());
    let stats = store.stats();
    ensure!(
        stats.failed_devices + stats.disconnected_devices == 0,
        "a drive has failed or is disconnected, which needs a restart"
    );
    ensure!(
        !store.is_resizing_index() && store.outline() == outline,
        "cache_memlimit is still resizing the index; try again"
    );
    ensure!(is_at_rest, "reclaim does not come to rest; check the drives, and try again");
    ensure!(
        !candidate.has_changed(),
        "the binary or the config file has changed meanwhile; try again"
    );
    Ok(())
}

/// Ends what cannot be handed over, while plain connections are still served.
pub fn drain(instance: &Instance, mut admin: Option<AdminThread>) {
    instance.cores.set_drain(Drain::Everything);
    admin.iter_mut().for_each(|admin| admin.stop(DRAIN_TIMEOUT));
    wait_until(DRAIN_TIMEOUT, || instance.cores.are_drained());
    // The thread must let go of the store.
    wait_until(DRAIN_TIMEOUT, || admin.as_ref().is_none_or(AdminThread::has_ended));
}

/// Returns whether `condition` has come to hold in time.
fn wait_until(timeout: Duration, condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(500));
    }
    true
}

/// Becomes the new program, or failing that the running one again.
pub fn exec(candidate: &Candidate, parcel: Parcel) -> Result<Infallible> {
    let running = parcel.origin.program.running();
    program::close_all_on_exec();
    let packed = parcel.pack().context("cannot write down the connections")?;
    program::keep_open_on_exec(packed.file.as_fd())?;
    let exec = |program: &program::Program, failure: &str| {
        let mut command = program.command(&[]);
        command.env(HANDOVER_VARIABLE, packed.file.as_raw_fd().to_string());
        command.env(FAILURE_VARIABLE, failure).exec()
    };
    logging::flush_within(LOG_TIMEOUT);
    let failure = format!("cannot run the new binary: {}", exec(&candidate.program(), ""));
    Err(exec(&running, &failure)).context(format!("{failure}; nor the old one again"))
}

/// Says how the upgrade has ended, once this program serves.
pub fn report_end(paused_at_us: u64, has_kept_index: bool) {
    match std::env::var(FAILURE_VARIABLE).unwrap_or_default() {
        failure if !failure.is_empty() => report_failure(&anyhow::anyhow!(failure)),
        _ => tracing::info!(
            "upgraded to {} with a pause of {} ms, and the index was {}",
            env!("CARGO_PKG_VERSION"),
            (Now::read().monotonic_us() - paused_at_us) / 1000,
            if has_kept_index { "kept" } else { "rebuilt" }
        ),
    }
}
