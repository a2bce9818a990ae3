//! The server as a Unix process: its log, signals, user, CPUs and service manager.

pub mod clock;
pub mod cpus;
pub mod daemon;
pub mod file_limit;
pub mod heap;
pub mod log_file;
mod log_queue;
pub mod logging;
pub mod numa;
pub mod pid_file;
pub mod pinning;
pub mod program;
pub mod signals;
pub mod stall_detector;
pub mod systemd;
pub mod user;
