//! windrow: a memcached server whose data lives on flash and survives a power cut.
//!
//! A module imports only from those below it, which `tests/server/layers.rs` checks.
//!
//! ```text
//! serve        starts and stops a server; its main thread accepts connections
//! tools        the subcommands: doctor, check, resize, tenant, import, dump, ...
//! cli          the flags and the --config file
//! admin        the HTTP port: health checks, metrics, dashboard, the tenants' API
//! ─────────────────────────────────────────────────────────────────────────────────
//! core         one thread's event loop                            │ a request
//! connection   one client's pipeline of requests                  │ goes down
//! command      what each command does, as calls to the engine     ▼ these three
//! ─────────────────────────────────────────────────────────────────────────────────
//! instance     the state that all threads share
//! history      a day of figures for the dashboard
//! traffic      the busiest keys, the causes of misses, and watchers
//! catch_up     the record of changes, and asking a fleet's other nodes for theirs
//! net          listeners, epoll and io_uring, TLS, UDP, connection buffers
//! access       logins, permissions and tenants
//! metrics      counters, latencies and the table of open connections
//! storage      the store's default path, extstore's files, drive health, the server's own records
//! protocol     parsers and reply writers for the text, meta and binary protocols
//! process      log, signals, daemon, pid file, user, systemd, CPUs, NUMA
//! text_file    reads the small files that flags name
//! ```

mod access;
mod admin;
mod catch_up;
mod cli;
mod command;
mod connection;
mod core;
mod history;
mod instance;
mod metrics;
mod net;
mod process;
mod protocol;
mod serve;
mod storage;
mod text_file;
mod tools;
mod traffic;

use std::process::ExitCode;

use cli::Cli;
use process::logging;
use tools::Tool;

fn main() -> ExitCode {
    // A core that panics may leave a partition half changed. Recovery is the way back.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // A write past `ulimit -f` then fails with an error that can be reported.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
    let cli = Cli::<Tool>::read(std::env::args_os());
    logging::start(cli.serve.verbose);
    let outcome = match cli.tool {
        None if cli.serve.license => {
            println!("windrow is under the licence {}.", env!("CARGO_PKG_LICENSE"));
            Ok(ExitCode::SUCCESS)
        }
        None => serve::run(&cli.serve).map(|()| ExitCode::SUCCESS),
        Some(tool) => tool.run(),
    };
    let status = outcome.unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        ExitCode::FAILURE
    });
    logging::flush();
    status
}
