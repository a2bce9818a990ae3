//! Logging in.

use super::Call;
use crate::access::Session;
use crate::protocol::{Fault, Login, Reply};

impl Call<'_, '_> {
    /// An attempt that fails leaves the connection with no login, whatever it had.
    pub(super) fn log_in(&mut self, login: Login) -> Reply {
        let parts = login.parts(self.input.bytes()).ok_or(Fault::BadLogin);
        let session = parts.and_then(|(name, password)| {
            self.cx.instance.access.log_in(name, password, self.cx.session)
        });
        self.cx.counters.auth_cmds.add(1);
        self.cx.counters.auth_errors.add(session.is_err().into());
        let reply = session.as_ref().map_or_else(|&fault| Reply::Fault(fault), |_| Reply::LoggedIn);
        self.new_session = Some(session.unwrap_or(Session::Anonymous));
        reply
    }
}
