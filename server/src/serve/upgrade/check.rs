//! Both sides of the check that comes before an upgrade: the server runs the new binary with its own
//! arguments, and that does all of a start that it can without the store.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use windrow_engine::nonblocking::Store;

use super::HANDOVER_VARIABLE;
use super::parcel::{Parcel, memory_file};
use crate::cli::ServeOptions;
use crate::net::unix_socket;
use crate::process::user::RunAs;
use crate::serve::prepare::Prepared;
use crate::serve::store;

/// Any program can end with success, so only this answer counts.
const CONSENT: &str = "windrow can take over\n";
const TIMEOUT: Duration = Duration::from_secs(20);
/// How much of the check's output is read.
const OUTPUT_BYTES_MAX: u64 = 64 << 10;

/// Runs the check, and fails with what it says unless it consents.
pub fn ask(parcel: Parcel) -> Result<()> {
    let mut command = parcel.origin.program.command(&["--upgrade-check"]);
    let (packed, answer, log) = (parcel.pack()?, memory_file()?, memory_file()?);
    command.env_remove(HANDOVER_VARIABLE).stdin(packed.file.try_clone()?);
    command.stdout(answer.try_clone()?).stderr(log.try_clone()?);
    let child = command.spawn().context("cannot run it")?;
    drop(packed);
    let status = wait(child)?;
    if status.success() && read(answer)? == CONSENT {
        return Ok(());
    }
    let log = read(log)?;
    let mut lines =
        log.lines().filter_map(|line| line.split_once(" ERROR ").or(line.split_once("error: ")));
    match lines.next_back() {
        Some((_, cause)) if cause.contains("--upgrade-check") => {
            bail!("that release cannot take over from a running server, and needs a restart")
        }
        Some((_, cause)) => bail!("{cause}"),
        None => bail!("it does not answer as windrow does ({status}): {:?}", log.trim()),
    }
}

fn wait(mut child: Child) -> Result<std::process::ExitStatus> {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill().and_then(|()| child.wait())?;
    bail!("it has not answered in {} s", TIMEOUT.as_secs())
}

fn read(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(OUTPUT_BYTES_MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// What `--upgrade-check` does.
pub fn answer(options: &ServeOptions) -> Result<()> {
    let parcel = Parcel::unpack(io::stdin())?;
    options.check()?;
    let mut user = RunAs::find(options.user.as_deref())?;
    let Prepared { cpus, listeners, .. } = Prepared::new(options, &user, parcel.sockets)?;
    let config = options.config(store::devices(options, &parcel.origin), cpus.cores)?;
    store::check_item_size(options, Store::check_take_over(&config, &parcel.store.bytes)?)?;
    user.switch()?;
    if let Some(path) = options.unix_socket.as_ref().filter(|_| !listeners.keeps_unix_socket()) {
        unix_socket::listen(path, options.unix_mask, 1)?;
    }
    print!("{CONSENT}");
    Ok(())
}
