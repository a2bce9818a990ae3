//! `stats` and its groups, with memcached's fields where they mean the same.

mod class;
mod general;
mod keys;
mod settings;
mod tenant;

use std::fmt::Display;

use super::{Call, Halt, Step};
use crate::access::tenants::Tenant;
use crate::instance::Instance;
use crate::metrics::{Counters, Counts};
use crate::protocol::text::words;
use crate::protocol::{Fault, Reply, Span};
use crate::traffic::HitRatios;

/// Room for any report but a listing, and for each connection in `stats conns`.
const REPORT_BYTES: usize = 6 << 10;
const CONNECTION_BYTES: usize = 160;

/// Takes a field's name and its value, which holds no space.
type Stat<'a> = &'a mut dyn FnMut(&str, &dyn Display);

impl Call<'_, '_> {
    pub(super) fn stats(&mut self, step: &mut Step, arguments: Span) -> Result<Reply, Halt> {
        let (instance, session) = (self.cx.instance, self.cx.session);
        let word = |place| words(arguments.of(self.input.bytes())).nth(place).unwrap_or_default();
        let refuse = |text| Ok(Reply::Fault(Fault::Client(text)));
        let listing_bytes = match (word(0), word(1)) {
            (b"hotkeys", _) => return self.list_keys(step, false),
            (b"bigkeys", _) => return self.list_keys(step, true),
            (b"detail", _) if !instance.limits.may_dump => {
                return refuse("stats detail not allowed");
            }
            (b"detail", b"on") => return self.detail(step, Some(true)),
            (b"detail", b"off") => return self.detail(step, Some(false)),
            (b"detail", b"dump") => return self.detail(step, None),
            (b"detail", _) => return refuse("usage: stats detail on|off|dump"),
            (b"conns", _) => instance.cores.connections() * CONNECTION_BYTES,
            _ => 0,
        };
        self.await_reply_room(step, REPORT_BYTES + listing_bytes)?;
        let group = words(arguments.of(self.input.bytes())).next().unwrap_or_default();
        let reply = report(instance, session.tenant(), group, |name, value| {
            step.request.write_stat(&mut self.output.filling, name, value);
        });
        if reply == Reply::Reset {
            instance.traffic.tables.reset(session.key_space());
        }
        Ok(reply)
    }
}

/// Gives `stat` the fields of a group, and returns what ends the reply.
fn report(
    instance: &Instance,
    tenant: Option<&Tenant>,
    group: &[u8],
    mut stat: impl FnMut(&str, &dyn Display),
) -> Reply {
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

/// What follows from the sample of keys.
fn estimates(counts: &Counts, stat: Stat<'_>) {
    let causes = Counters::MISS_CAUSES.map(|cause| counts.get(&format!("get_{cause}")));
    stat("get_unknown", &counts.misses().saturating_sub(causes.iter().sum()));
    let ratios = HitRatios::of(counts).into_iter().flat_map(|HitRatios(ratios)| ratios);
    for (name, ratio) in ["hit_ratio_half", "hit_ratio_2x", "hit_ratio_4x"].into_iter().zip(ratios)
    {
        stat(name, &format_args!("{ratio:.4}"));
    }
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
