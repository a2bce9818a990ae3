//! Who a connection is, and what it may do.

mod admin_token;
pub mod audit;
mod digest;
mod identity;
mod password_file;
mod session;
pub mod tenants;
mod users;

pub use admin_token::{Role, TokenSource, Tokens};
use audit::Audit;
pub use digest::Digest;
pub use identity::Identity;
pub use password_file::{PasswordFile, split_login};
use serde_json::json;
pub use session::Session;
use tenants::Registry;
pub use users::Users;

use crate::protocol::Fault;

/// How clients log in, if they must.
pub struct Access {
    /// Clients of the text and meta protocols log in with a `set`.
    pub text_login: bool,
    /// Clients of the binary protocol log in with SASL PLAIN.
    pub sasl_login: bool,
    pub users: Users,
    pub tenants: Option<Registry>,
    pub tokens: Tokens,
    pub audit: Audit,
}

impl Access {
    /// The session that a new connection starts with.
    pub fn first_session(&self) -> Session {
        if self.needs_login() { Session::Anonymous } else { Session::Trusted }
    }

    fn needs_login(&self) -> bool {
        self.text_login || self.sasl_login
    }

    /// `name` is logged only if it is a tenant's, as it could be a misplaced password.
    pub fn audit_failed_login(&self, name: &[u8], fault: Fault, from: impl FnOnce() -> String) {
        self.audit.log(audit::Kind::FailedLogin, || {
            let is_tenant = self.tenants.as_ref().is_some_and(|all| all.space_of(name).is_some());
            let tenant = is_tenant.then(|| audit::quoted(name));
            json!({ "tenant": tenant, "cause": cause_of(fault), "from": from() })
        });
    }

    pub fn audit_refused_certificate(&self, certificate: Digest, fault: Fault, from: &str) {
        self.audit.log(audit::Kind::FailedLogin, || {
            json!({
                "tenant": self.tenants.as_ref().and_then(|all| all.owner_of(certificate)),
                "certificate": certificate.to_hex(),
                "cause": cause_of(fault),
                "from": from,
            })
        });
    }

    /// Checks a name and a password. This costs one fast hash, so it runs on the core that serves
    /// the connection.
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

fn cause_of(fault: Fault) -> &'static str {
    match fault {
        Fault::Suspended => "suspended",
        Fault::TooManyConnections => "too_many_connections",
        _ => "wrong_login",
    }
}
