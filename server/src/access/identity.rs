//! A connection's login, across an upgrade in place.

use serde::{Deserialize, Serialize};

use super::tenants::Rights;
use super::{Access, Session};

#[derive(Serialize, Deserialize)]
pub enum Identity {
    /// It has not logged in, and may not do anything until it has.
    Anonymous,
    /// It was served without a login.
    Unchecked,
    User,
    Tenant {
        name: String,
        credential_id: u32,
    },
    Operator {
        name: String,
        rights: Rights,
    },
}

impl Access {
    /// None for a session that ends with an upgrade.
    pub fn identify(&self, session: &Session) -> Option<Identity> {
        Some(match session {
            Session::Anonymous => Identity::Anonymous,
            Session::Trusted if self.needs_login() => Identity::User,
            Session::Trusted => Identity::Unchecked,
            Session::Surplus | Session::Challenged(_) | Session::Peer => return None,
            Session::Tenant(login) if login.is_revoked() => return None,
            Session::Tenant(login) => {
                let name = login.tenant.name.to_string();
                match login.credential_id {
                    Some(credential_id) => Identity::Tenant { name, credential_id },
                    None => Identity::Operator { name, rights: login.rights() },
                }
            }
        })
    }

    /// None if the client must connect again, and log in.
    pub fn resume(&self, identity: &Identity) -> Option<Session> {
        match identity {
            Identity::Anonymous => Some(self.first_session()),
            Identity::Unchecked => (!self.needs_login()).then_some(Session::Trusted),
            Identity::User => self.tenants.is_none().then_some(Session::Trusted),
            Identity::Tenant { name, credential_id } => {
                self.tenants.as_ref()?.resume(name, *credential_id).map(Session::Tenant)
            }
            Identity::Operator { name, rights } => {
                self.tenants.as_ref()?.resume_operator(name, *rights).map(Session::Tenant)
            }
        }
    }
}
