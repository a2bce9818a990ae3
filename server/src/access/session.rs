//! What a connection's login allows. Each request passes here before anything is looked up.

use std::sync::Arc;

use super::Access;
use crate::access::tenants::{Rights, Seat, Tenant};
use crate::protocol::{
    Command, Dialect, Fault, Login, Payload, Request, Retrieval, Storage, StoreMode,
};

#[derive(Clone, Default)]
pub enum Session {
    /// It has yet to log in.
    #[default]
    Anonymous,
    /// It may do anything, in a server without tenants.
    Trusted,
    Tenant(Arc<Seat>),
}

impl Session {
    pub fn tenant(&self) -> Option<&Tenant> {
        if let Self::Tenant(seat) = self { Some(&seat.tenant) } else { None }
    }

    pub fn key_space(&self) -> windrow_engine::Tenant {
        self.tenant().map_or(windrow_engine::Tenant::NONE, |tenant| tenant.space)
    }

    pub fn is_revoked(&self) -> bool {
        matches!(self, Self::Tenant(seat) if seat.is_revoked())
    }

    /// Turns a request into what this session may have of it. Returns how much of the input that
    /// follows must then be passed over.
    #[inline]
    pub fn screen(&self, request: &mut Request, access: &Access) -> usize {
        let allowed = match (self, &request.command) {
            (_, Command::Login(_) | Command::Mechanisms) if !access.by_sasl => {
                Command::Malformed(Fault::Unknown)
            }
            (Self::Trusted, _) => return 0,
            (Self::Anonymous, _) => before_login(request, access),
            (Self::Tenant(seat), &command) => for_tenant(command, seat.rights()),
        };
        match std::mem::replace(&mut request.command, allowed) {
            Command::Store(Storage { payload: Payload::Streamed(bytes), .. })
                if matches!(allowed, Command::Malformed(_)) =>
            {
                bytes as usize + request.value_end().len()
            }
            _ => 0,
        }
    }
}

fn before_login(request: &Request, access: &Access) -> Command {
    match (request.dialect, request.command) {
        (Dialect::Text { .. }, Command::Store(Storage { mode: StoreMode::Set, payload, .. }))
            if access.by_set =>
        {
            match payload {
                Payload::Inline(words) => Command::Login(Login::Words(words)),
                _ => Command::Malformed(Fault::BadLogin),
            }
        }
        (Dialect::Binary { .. }, Command::Login(_) | Command::Mechanisms | Command::Version)
        | (_, Command::Quit) => request.command,
        // Such a request leaves the connection out of step, so it must still end it.
        (_, command) if command.is_last() => command,
        _ => Command::Malformed(Fault::Unauthenticated),
    }
}

fn for_tenant(command: Command, rights: Rights) -> Command {
    let forbidden = Command::Malformed(Fault::Forbidden);
    let read = |how: Retrieval| {
        // Nor does it win a lease, which would be written, and which it could not honour.
        (how.touch.is_none() && how.vivify.is_none()).then_some(Retrieval { leases: false, ..how })
    };
    match (command, rights) {
        (Command::Shutdown | Command::Verbosity(_) | Command::RefreshCerts, _) => forbidden,
        (Command::FlushAll { .. }, Rights::NoFlush | Rights::ReadOnly) => {
            Command::Malformed(Fault::FlushForbidden)
        }
        (Command::Get { key, how }, Rights::ReadOnly) => {
            read(how).map_or(forbidden, |how| Command::Get { key, how })
        }
        (Command::GetMany { how, .. }, Rights::ReadOnly) => {
            read(how).map_or(forbidden, |_| command)
        }
        (Command::Store(_) | Command::Arithmetic(_) | Command::Delete(_), Rights::ReadOnly) => {
            forbidden
        }
        _ => command,
    }
}
