//! Who a connection is, and what it may do.

mod admin_token;
mod digest;
mod session;
pub mod tenants;
mod users;

pub use admin_token::TokenSource;
pub use digest::Digest;
pub use session::Session;
use tenants::Registry;
pub use users::{Users, split_login};

use crate::protocol::Fault;

/// How clients log in, if they must.
#[derive(Default)]
pub struct Access {
    /// With a `set`, on the text and meta protocols.
    pub by_set: bool,
    /// With SASL PLAIN, on the binary protocol.
    pub by_sasl: bool,
    pub users: Users,
    pub tenants: Option<Registry>,
}

impl Access {
    /// That of a new connection.
    pub fn first_session(&self) -> Session {
        if self.by_set || self.by_sasl { Session::Anonymous } else { Session::Trusted }
    }

    /// This is one quick hash, so it is done on the data cores.
    pub fn log_in(
        &self,
        name: &[u8],
        password: &[u8],
        current: &Session,
    ) -> Result<Session, Fault> {
        match &self.tenants {
            Some(tenants) => tenants.log_in(name, password, current.tenant()).map(Session::Tenant),
            None if self.users.admits(name, password) => Ok(Session::Trusted),
            None => Err(Fault::LoginFailed),
        }
    }
}
