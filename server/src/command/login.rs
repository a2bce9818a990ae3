//! Logging in, and the audit lines that say which login has done what.

use serde_json::json;

use super::Call;
use crate::access::Session;
use crate::access::audit::Kind;
use crate::protocol::{Fault, Login, Reply};

impl Call<'_, '_> {
    /// An attempt that fails leaves the connection with no login, whatever it had.
    pub(super) fn log_in(&mut self, login: Login) -> Reply {
        let parts = login.parts(self.input.bytes()).ok_or(Fault::BadLogin);
        let session = parts.and_then(|(name, password)| {
            self.cx.instance.access.log_in(name, password, self.cx.session)
        });
        if let Err(fault) = session {
            let name = parts.map_or(&[][..], |(name, _)| name);
            self.cx.instance.access.audit_failed_login(name, fault, || self.remote());
        }
        self.cx.counters.auth_cmds.add(1);
        self.cx.counters.auth_errors.add(session.is_err().into());
        let reply = session.as_ref().map_or_else(|&fault| Reply::Fault(fault), |_| Reply::LoggedIn);
        self.new_session = Some(session.unwrap_or(Session::Anonymous));
        reply
    }

    /// Logs a `flush_all` that has been carried out, or is due in `delay_seconds`.
    pub(super) fn audit_flush(&self, delay_seconds: u32) {
        self.cx.instance.access.audit.log(Kind::Flush, || {
            let login =
                if let Session::Tenant(login) = self.cx.session { Some(login) } else { None };
            json!({
                "tenant": login.map(|login| &*login.tenant.name),
                "credential": login.and_then(|login| login.credential_id),
                "delay_seconds": delay_seconds,
                "from": self.remote(),
            })
        });
    }

    fn remote(&self) -> String {
        self.cx.instance.cores.handle(self.cx.core).connection_table.remote(self.token as usize)
    }
}
