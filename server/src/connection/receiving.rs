//! Asks for a connection's input, and leaves in the kernel what there is no memory for.

use windrow_engine::nonblocking::INLINE_BYTES_MAX;

use super::{Connection, Needs, STEPS_MAX};
use crate::command::{Context, Halt};
use crate::net::buffers::{BufferPool, Holding, Need};
use crate::net::{Net, RECEIVE_BYTES, Readiness, SMALL_BYTES};

/// The most by which a line of unknown length grows in one turn.
const LINE_STEP_BYTES: usize = 64 << 10;

impl Connection {
    /// Asks for more input, if the halt calls for it. A client that does not take its replies is not
    /// read from, which is what holds it back.
    pub(super) fn receive(
        &mut self,
        id: usize,
        halt: Halt,
        cx: &mut Context<'_>,
        (net, readiness): (&mut impl Net, &mut Readiness),
        needs: &mut Needs,
    ) {
        let (held_bytes, budget) = (self.input.bytes().len(), &cx.buffers.budget);
        let takes_any = match halt {
            Halt::Input(len) if len > budget.receive_bytes() || self.is_mid_record => {
                self.receive_window(id, len, cx, (net, readiness), needs)
            }
            Halt::Input(_) => true,
            // Keep receiving while throttled, in order to notice a client that disconnects.
            Halt::Time => {
                held_bytes < budget.receive_bytes() && !self.rate_limit.has_paid_for_input()
            }
            Halt::Read => {
                self.steps.len() < STEPS_MAX / 2 && held_bytes < RECEIVE_BYTES && !budget.is_tight()
            }
            _ => false,
        };
        if takes_any {
            if readiness.has_low_water(id)
                && let Some(socket) = net.socket(id)
            {
                readiness.accept_any_input(id, socket);
            }
            self.reception.start();
            net.receive(id);
        }
    }

    /// Brings the input to `len` bytes in one go: once they are all in the kernel, the tenant's rate
    /// allows them, and the connection is admitted. Returns true if there was nothing to read after
    /// all, so that only an ordinary receive can tell why.
    fn receive_window(
        &mut self,
        id: usize,
        len: usize,
        cx: &mut Context<'_>,
        (net, readiness): (&mut impl Net, &mut Readiness),
        needs: &mut Needs,
    ) -> bool {
        let missing_bytes = len.saturating_sub(self.input.bytes().len()).max(1);
        let unseen_bytes = net.socket_bytes_for(id, missing_bytes);
        if unseen_bytes > 0
            && net.socket(id).is_some_and(|socket| !readiness.has_input(id, socket, unseen_bytes))
        {
            return false;
        }
        self.rate_limit.pay_for_input(&self.session, missing_bytes, cx.now_us);
        if !self.rate_limit.may_serve(cx.now_us) {
            needs.time = true;
            return false;
        }
        let Some(more_bytes) = self.admit_window(id, missing_bytes, cx.buffers) else {
            needs.memory = true;
            return false;
        };
        self.is_mid_record = false;
        let count = self.input.fill(more_bytes, cx.buffers, |into| {
            net.receive_now(id, into, more_bytes);
        });
        self.rate_limit.spend(count);
        self.count_input(count, cx.counters);
        needs.turn |= count > 0;
        count == 0
    }

    /// How much may be read now, if the connection is admitted. A little more than is missing brings
    /// the start of the next request along.
    fn admit_window(
        &mut self,
        id: usize,
        missing_bytes: usize,
        buffers: &mut BufferPool,
    ) -> Option<usize> {
        if !buffers.budget.is_admitted(id) {
            // The last window's buffer goes to those who have waited meanwhile.
            self.input.shrink(buffers);
            buffers.budget.report(id, Holding { bytes: self.held_bytes(), ..Holding::default() });
        }
        let held_bytes = self.input.bytes().len();
        // A parser that has not seen a line's end asks for one more byte.
        let is_line = missing_bytes == 1 && held_bytes >= SMALL_BYTES;
        let (need, more_bytes) = match self.input.capacity() - held_bytes {
            _ if self.is_mid_record && missing_bytes == 1 && !is_line => {
                (Need::Window, buffers.budget.receive_bytes())
            }
            _ if !is_line => (Need::Window, missing_bytes + SMALL_BYTES),
            0 if held_bytes < RECEIVE_BYTES => (Need::Line, RECEIVE_BYTES - held_bytes),
            0 => (Need::LongLine, held_bytes.min(LINE_STEP_BYTES)),
            free_bytes => (Need::Window, free_bytes.min(LINE_STEP_BYTES)),
        };
        // What a TLS record starts is unknown until it is decrypted. With room for any window, its
        // plain text will not have to wait in memory.
        let least_bytes = if self.is_mid_record && !is_line { INLINE_BYTES_MAX } else { 0 };
        buffers.grants(id, need, least_bytes.max(held_bytes + more_bytes), 0).then_some(more_bytes)
    }
}
