//! `windrow import`, `dump` and `load`.

mod access;
mod dumps;
mod import;
mod items;
mod scripted;

use std::io::Write;
use std::process::{Command, Stdio};

use crate::support::WINDROW;

/// The binary, with arguments that are apart by spaces.
fn windrow(arguments: &str) -> Command {
    let mut command = Command::new(WINDROW);
    command.args(arguments.split_whitespace());
    command.env_remove("WINDROW_FROM_LOGIN").env_remove("WINDROW_TO_LOGIN");
    command
}

/// Runs a command on `input`, checks its exit status and that it logs `text`, and returns its
/// standard output.
#[track_caller]
fn check(command: &mut Command, input: &[u8], status: i32, text: &str) -> Vec<u8> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A command that refuses its input may not read it all.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && log.contains(text), "no {text:?} in: {log}");
    output.stdout
}

#[track_caller]
fn succeeds(arguments: &str, text: &str) -> Vec<u8> {
    check(&mut windrow(arguments), b"", 0, text)
}

#[track_caller]
fn fails(arguments: &str, text: &str) {
    check(&mut windrow(arguments), b"", 1, text);
}
