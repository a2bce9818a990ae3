//! What a connection's login allows. Each request passes here before anything is looked up.

use std::sync::Arc;

use super::Access;
use crate::access::tenants::{Rights, Tenant, TenantLogin};
use crate::protocol::{
    Command, Dialect, Fault, Login, Payload, Request, Retrieval, Storage, StoreMode,
};

/// The longest name and password that the text protocol takes.
const LOGIN_BYTES_MAX: u32 = 16 << 10;

#[derive(Clone, Default)]
pub enum Session {
    /// The client has not logged in.
    #[default]
    Anonymous,
    /// The client may do anything. Only a server without tenants has such sessions.
    Trusted,
    Tenant(Arc<TenantLogin>),
    /// It has come when `-c` was reached, and may stay only if it is another node of the fleet.
    Surplus,
    /// It says that it is another node, and has been given this nonce to prove that with.
    Challenged(u64),
    /// Another node, which may only ask for the record of changes.
    Peer,
}

impl Session {
    pub fn tenant(&self) -> Option<&Tenant> {
        if let Self::Tenant(login) = self { Some(&login.tenant) } else { None }
    }

    pub fn key_space(&self) -> windrow_engine::nonblocking::KeySpace {
        self.tenant().map_or(windrow_engine::nonblocking::KeySpace::DEFAULT, |tenant| tenant.space)
    }

    /// Whether a plain `get` is allowed, which it is with any login.
    pub fn may_read(&self) -> bool {
        matches!(self, Self::Trusted | Self::Tenant(_))
    }

    /// Whether the connection is not a client's: it is another node's, or has yet to prove that.
    pub fn is_peer(&self) -> bool {
        matches!(self, Self::Surplus | Self::Challenged(_) | Self::Peer)
    }

    pub fn is_revoked(&self) -> bool {
        matches!(self, Self::Tenant(login) if login.is_revoked())
    }

    /// Replaces a request that this session may not make with its refusal. Returns how many of the
    /// following input bytes must then be skipped, which are the refused value.
    #[inline]
    pub fn authorize(&self, request: &mut Request, access: &Access) -> usize {
        let allowed = match (self, &request.command) {
            (_, Command::Login(_) | Command::Mechanisms) if !access.sasl_login => {
                Command::Malformed(Fault::Unknown)
            }
            (Self::Trusted, _) => return 0,
            (Self::Tenant(_), Command::Peer(_)) => Command::Malformed(Fault::Forbidden),
            (_, Command::Peer(_)) => return 0,
            (Self::Surplus, _) => Command::Unframed(Fault::ServerFull),
            (Self::Challenged(_) | Self::Peer, _) => Command::Unframed(Fault::Forbidden),
            (Self::Anonymous, _) => before_login(request, access),
            (Self::Tenant(login), &command) => for_tenant(command, login.rights()),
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
            if access.text_login =>
        {
            match payload {
                Payload::Inline(words) if words.len <= LOGIN_BYTES_MAX => {
                    Command::Login(Login::Words(words))
                }
                _ => Command::Malformed(Fault::LoginTooLong),
            }
        }
        (Dialect::Binary { .. }, Command::Login(_) | Command::Mechanisms | Command::Version)
        | (_, Command::Quit) => request.command,
        // The input after such a request cannot be parsed, so it must still close the connection.
        (_, Command::Unframed(_)) => Command::Unframed(Fault::Unauthenticated),
        _ => Command::Malformed(Fault::Unauthenticated),
    }
}

fn for_tenant(command: Command, rights: Rights) -> Command {
    let forbidden = Command::Malformed(Fault::Forbidden);
    let read = |how: Retrieval| {
        // A read-only client never wins a lease: that is a write, and the client could not refresh
        // the item.
        (how.touch.is_none() && how.vivify.is_none()).then_some(Retrieval { leases: false, ..how })
    };
    match (command, rights) {
        (Command::Shutdown { .. } | Command::Verbosity(_) | Command::RefreshCerts, _) => forbidden,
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
