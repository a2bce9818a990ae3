//! windrow: a memcached server whose data lives on flash and survives a power cut.
//!
//! ```text
//! supervisor ── accepts ──► core ── net ──► connection ── protocol ──► command ──► the engine
//! ```

mod accept;
mod access;
mod admin;
#[cfg(test)]
mod allocations;
mod cli;
mod cluster;
mod command;
mod connection;
mod core;
mod counters;
mod cpus;
mod daemon;
mod default_store;
mod extstore;
mod health;
mod instance;
mod listen;
mod logging;
mod net;
mod numa;
mod peers;
mod pid_file;
mod protocol;
mod serve;
mod standstill;
mod supervisor;
mod systemd;
mod tenants;
mod tls;
mod tools;
mod unix_socket;
mod user;

use std::process::ExitCode;

use cli::Cli;

fn main() -> ExitCode {
    // A core that panics may leave a partition half changed. Recovery is the way back.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // A write past `ulimit -f` then fails with an error that can be reported.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
    let cli = Cli::read(std::env::args_os());
    logging::start(cli.serve.verbose);
    let outcome = match cli.tool {
        None if cli.serve.license => {
            println!("windrow is under the licence {}.", env!("CARGO_PKG_LICENSE"));
            Ok(ExitCode::SUCCESS)
        }
        None => serve::run(&cli.serve).map(|()| ExitCode::SUCCESS),
        Some(tool) => tool.run(),
    };
    match outcome {
        Ok(status) => status,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
