//! `stats settings`: those of memcached's that have a meaning here.

use std::net::SocketAddr;

use windrow_engine::nonblocking::KeySpace;

use super::Stat;
use crate::instance::{Instance, Listening};
use crate::metrics::as_word;
use crate::process::logging;
use crate::protocol::Protocol;
use crate::traffic::escape;

pub(super) fn report(instance: &Instance, stat: Stat<'_>) {
    let limits = &instance.limits;
    stat("maxbytes", &instance.memory_limit.bytes());
    stat("maxconns", &limits.connections);
    listening(&instance.listening, stat);
    stat("idle_timeout", &limits.idle_timeout.unwrap_or_default().as_secs());
    stat("verbosity", &logging::verbosity());
    stat("evictions", &if limits.evict { "on" } else { "off" });
    stat("num_threads", &instance.cores.count());
    stat("reqs_per_event", &limits.requests_per_turn);
    let protocol = match limits.protocol {
        None => "auto-negotiate",
        Some(Protocol::Text) => "ascii",
        Some(Protocol::Binary) => "binary",
    };
    stat("binding_protocol", &protocol);
    stat("item_size_max", &limits.item_bytes);
    prefixes(instance, KeySpace::DEFAULT, stat);
    for (name, is_on) in [
        ("shutdown_command", limits.may_shut_down),
        ("cas_enabled", limits.cas),
        ("flush_enabled", limits.may_flush),
        ("dump_enabled", limits.may_dump),
        ("auth_enabled_ascii", instance.access.text_login),
        ("auth_enabled_sasl", instance.access.sasl_login),
        ("ssl_enabled", instance.tls.is_some()),
        ("encryption_enabled", instance.store.is_encrypted()),
        // These two cannot be turned off.
        ("maxconns_fast", true),
        ("track_sizes", true),
    ] {
        stat(name, &if is_on { "yes" } else { "no" });
    }
}

pub(super) fn prefixes(instance: &Instance, space: KeySpace, stat: Stat<'_>) {
    let tables = &instance.traffic.tables;
    stat("stat_key_prefix", &escape(&[tables.delimiter()]));
    stat("detail_enabled", &if tables.counts_prefixes(space) { "yes" } else { "no" });
}

fn listening(Listening { tcp, udp, unix, unix_mask, backlog }: &Listening, stat: Stat<'_>) {
    const NONE: &str = "NULL";
    stat("tcpport", &tcp.first().map_or(0, SocketAddr::port));
    stat("udpport", &udp.first().map_or(0, SocketAddr::port));
    let bound = if tcp.is_empty() { udp } else { tcp };
    let hosts: Vec<_> = bound.iter().map(|address| address.ip().to_string()).collect();
    stat("inter", &if hosts.is_empty() { NONE.to_owned() } else { hosts.join(",") });
    stat("domain_socket", &unix.as_deref().map_or(NONE.to_owned(), as_word));
    stat("umask", &format_args!("{unix_mask:o}"));
    stat("tcp_backlog", backlog);
}
