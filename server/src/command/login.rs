//! Logging in, and `refresh_certs`.

use std::task::Poll;

use super::{Call, Halt, Stop};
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

    /// Another thread reads the files, and the core serves its other clients meanwhile.
    pub(super) fn refresh_certs(&mut self) -> Result<Reply, Stop> {
        let instance = self.cx.instance;
        instance.tls.as_ref().ok_or(Stop::Fault(Fault::Unknown))?;
        let refresh = &mut self.transfer.get_or_insert_default().refresh;
        match refresh.get_or_insert_with(|| instance.reloads.certificates()).poll() {
            Poll::Pending => Err(Halt::Yield.into()),
            Poll::Ready(true) => Ok(Reply::Ok),
            Poll::Ready(false) => Err(Stop::Fault(Fault::CertsNotRefreshed)),
        }
    }
}
