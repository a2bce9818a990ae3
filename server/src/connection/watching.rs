//! A connection after `watch`, which only sends the lines of events.

use super::Connection;
use crate::command::{Context, Halt};
use crate::net::buffers::Need;
use crate::traffic::Watch;

impl Connection {
    pub fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    /// Whether it has lines, and could send them.
    pub fn has_events(&self) -> bool {
        self.watch.as_ref().is_some_and(Watch::has_lines) && self.output.is_empty()
    }

    /// The input is still read, in order to notice its end.
    #[cold]
    pub(super) fn send_events(&mut self, id: usize, cx: &mut Context<'_>) -> Halt {
        self.input.consume(self.input.bytes().len());
        self.rate_limit.refresh(&self.session, cx.now_us);
        if let Some(watch) = self.watch.as_ref().filter(|_| self.has_events()) {
            if !self.rate_limit.may_serve(cx.now_us) {
                return Halt::Time;
            }
            if !cx.buffers.grants(id, Need::Window, Watch::MEMORY_BYTES, 0) {
                return Halt::Memory;
            }
            watch.take_lines(|lines| {
                self.output.reserve(lines.len(), cx.buffers);
                self.output.filling.extend_from_slice(lines);
            });
        }
        Halt::Input(1)
    }
}
