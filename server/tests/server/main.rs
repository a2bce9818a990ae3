//! Tests of the real binary, as its users meet it.

mod admin;
mod back_ends;
mod clients;
mod command_line;
mod compression;
mod connections;
mod daemon;
mod differential;
mod drives;
mod dumps;
mod eviction;
mod ext_path;
mod fixtures;
mod hot_cache;
mod kill_loop;
mod large_values;
mod limits;
mod linearizable;
mod logins;
mod meta;
mod persistent;
mod protocol;
mod refusals;
mod restart;
#[cfg(feature = "spdk")]
mod spdk;
mod stats;
mod support;
mod tenants;
mod tls;
mod tools;
mod udp;
mod unix_socket;
mod write_budget;
