//! `windrow-bench`: load for any memcached server, and windrow's benchmarks.

use std::process::ExitCode;

use clap::Parser;
use windrow_bench::commands::Command;

fn main() -> ExitCode {
    match Command::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("windrow-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}
