//! The groups of `stats` that name keys: `hotkeys`, `bigkeys` and `detail`.

use std::fmt::Write;

use crate::command::{Call, FRAMING_BYTES, Halt, Step};
use crate::protocol::{Fault, Reply};
use crate::traffic::{Row, escape};

impl Call<'_, '_> {
    pub(super) fn list_keys(&mut self, step: &mut Step, by_size: bool) -> Result<Reply, Halt> {
        let (instance, space) = (self.cx.instance, Some(self.cx.session.key_space()));
        let (tables, now) = (&instance.traffic.tables, instance.store.seconds());
        let rows = match (instance.limits.may_dump, by_size) {
            (false, false) => return Ok(Reply::Fault(Fault::Client("stats hotkeys not allowed"))),
            (false, true) => return Ok(Reply::Fault(Fault::Client("stats bigkeys not allowed"))),
            (true, false) => tables.busiest(space, now),
            (true, true) => tables.largest(space, now),
        };
        let mut lines = Vec::new();
        rows.iter()
            .for_each(|row| step.request.write_stat(&mut lines, &escape(&row.name), &row.figure));
        self.end_listing(step, &lines)
    }

    /// `is_on` is none for `dump`.
    pub(super) fn detail(&mut self, step: &mut Step, is_on: Option<bool>) -> Result<Reply, Halt> {
        let (tables, space) = (&self.cx.instance.traffic.tables, self.cx.session.key_space());
        if let Some(is_on) = is_on {
            tables.count_prefixes(space, is_on);
            return Ok(Reply::Ok);
        }
        let (mut text, mut lines) = (String::new(), Vec::new());
        for Row { name, figure: [gets, hits, sets, deletes], .. } in tables.prefixes(Some(space)) {
            write!(
                text,
                "PREFIX {} get {gets} hit {hits} set {sets} del {deletes}\r\n",
                escape(&name)
            )
            .expect("a string takes every write");
        }
        step.request.write_detail(&mut lines, &text);
        self.end_listing(step, &lines)
    }

    fn end_listing(&mut self, step: &mut Step, lines: &[u8]) -> Result<Reply, Halt> {
        self.await_reply_room(step, lines.len() + FRAMING_BYTES)?;
        self.output.filling.extend_from_slice(lines);
        Ok(Reply::End)
    }
}
