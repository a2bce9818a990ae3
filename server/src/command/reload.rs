//! `refresh_certs` and `cache_memlimit`. Another thread does their work, and the core serves its
//! other clients meanwhile.

use std::task::Poll;

use super::{Call, FRAMING_BYTES, Halt, Step, Stop};
use crate::instance::{Outcome, Reload, Reloads};
use crate::protocol::{Dialect, Fault, Reply};

/// memcached's bounds. The upper one catches a number of bytes.
const LIMIT_MIB_MIN: u32 = 8;
const LIMIT_MIB_MAX: u32 = 1_000_000_000;

impl Call<'_, '_> {
    pub(super) fn refresh_certs(&mut self) -> Result<Reply, Stop> {
        self.cx.instance.tls.as_ref().ok_or(Stop::Fault(Fault::Unknown))?;
        let outcome = self.outcome_of(|reloads| reloads.ask(Reload::Certificates))?;
        outcome.map(|()| Reply::Ok).map_err(|_| Stop::Fault(Fault::CertsNotRefreshed))
    }

    /// Writes a refusal straight to the output.
    pub(super) fn set_memory_limit(
        &mut self,
        step: &Step,
        mib: u32,
    ) -> Result<Option<Reply>, Stop> {
        let request = |reporter| Reload::MemoryLimit(u64::from(mib) << 20, reporter);
        let refusal = match mib {
            ..LIMIT_MIB_MIN => "MEMLIMIT_TOO_SMALL cannot set maxbytes to less than 8m".to_owned(),
            LIMIT_MIB_MIN..=LIMIT_MIB_MAX => {
                match self.outcome_of(|reloads| reloads.ask(request))? {
                    Ok(()) => return Ok(Some(Reply::Ok)),
                    Err(cause) => format!("MEMLIMIT_ADJUST_FAILED {cause}"),
                }
            }
            _ => "MEMLIMIT_ADJUST_FAILED input value is megabytes not bytes".to_owned(),
        };
        if !matches!(step.request.dialect, Dialect::Text { noreply: true, .. }) {
            self.output.reserve(FRAMING_BYTES + refusal.len(), self.cx.buffers);
            self.output.filling.extend([refusal.as_bytes(), step.request.value_end()].concat());
        }
        Ok(None)
    }

    /// Asks once, and halts until the outcome is there.
    fn outcome_of(
        &mut self,
        ask: impl FnOnce(&Reloads) -> Outcome,
    ) -> Result<Result<(), String>, Halt> {
        let outcome = &mut self.transfer.get_or_insert_default().outcome;
        match outcome.get_or_insert_with(|| ask(&self.cx.instance.reloads)).poll() {
            Poll::Pending => Err(Halt::Yield),
            Poll::Ready(outcome) => Ok(outcome),
        }
    }
}
