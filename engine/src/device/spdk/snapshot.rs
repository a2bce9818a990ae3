//! Shows that a new connection has reached the volume as the last one left it.
//!
//! If the label is as it was, nobody has used the volume meanwhile, and it has not been rolled back.

use std::io::ErrorKind;

use super::session::Session;
use crate::device::network::{Label, Pages};
use crate::device::nvme::loss::Loss;

pub(super) struct Snapshot(Pages);

impl Snapshot {
    /// None unless one of the label's pages is known now.
    pub fn of(label: &Label) -> Option<Self> {
        Some(Self(label.written())).filter(|pages| pages.0.iter().any(Option::is_some))
    }

    pub fn verify(&self, session: &mut Session) -> Result<(), Loss> {
        for (number, page) in (0..).zip(&self.0) {
            if let Some(page) = page
                && **page != *session.read_page(number)?
            {
                let message = "another host has used it, or it has been changed or replaced, while it \
                               was disconnected";
                return Err(Loss::lasting(ErrorKind::Other, message));
            }
        }
        Ok(())
    }
}
