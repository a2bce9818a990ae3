//! `stats` and its groups, with memcached's fields where they mean the same.

mod class;
mod general;
mod settings;
mod tenant;

use std::fmt::Display;

use crate::access::tenants::Tenant;
use crate::instance::Instance;
use crate::protocol::{Fault, Reply};

/// Takes a field's name and its value, which holds no space.
type Stat<'a> = &'a mut dyn FnMut(&str, &dyn Display);

/// Gives `stat` the fields of the group that `arguments` name, and returns what ends the reply.
pub(super) fn report(
    instance: &Instance,
    tenant: Option<&Tenant>,
    arguments: &[u8],
    mut stat: impl FnMut(&str, &dyn Display),
) -> Reply {
    let group = group(arguments);
    if let Some(tenant) = tenant {
        return tenant::report(instance, tenant, group, &mut stat);
    }
    match group {
        b"" => general::report(instance, &mut stat),
        b"settings" => settings::report(instance, &mut stat),
        b"items" => class::items(instance, &mut stat),
        b"slabs" => class::slabs(instance, &mut stat),
        b"sizes" => class::sizes(instance, &mut stat),
        b"conns" => connections(instance, &mut stat),
        b"reset" => {
            instance.baseline.reset(&instance.totals(&instance.store.stats()));
            instance.cores.forget_longest_turn();
            return Reply::Reset;
        }
        _ => return Reply::Fault(Fault::UnknownStats),
    }
    Reply::End
}

/// Estimates the size of `stats conns`, which grows with the connections. Other reports count as 0.
pub fn listing_bytes(instance: &Instance, arguments: &[u8]) -> usize {
    const CONNECTION_BYTES: usize = 160;
    if group(arguments) == b"conns" { instance.cores.connections() * CONNECTION_BYTES } else { 0 }
}

fn group(arguments: &[u8]) -> &[u8] {
    arguments.split(|&byte| byte == b' ').find(|word| !word.is_empty()).unwrap_or_default()
}

fn connections(instance: &Instance, stat: Stat<'_>) {
    let now_us = windrow_engine::nonblocking::Now::read().monotonic_us();
    for peer in instance.cores.iter().flat_map(|core| core.connection_table.list()) {
        let mut field =
            |name, value: &dyn Display| stat(&format!("{}:{name}", peer.descriptor), value);
        field("addr", &peer.remote);
        field("listen_addr", &peer.local);
        field("state", &peer.state.name());
        field("secs_since_last_cmd", &(now_us.saturating_sub(peer.active_at_us) / 1_000_000));
    }
}
