//! The requests of the fleet's other nodes: proving the shared secret, and asking for the record of
//! changes.

use super::{Call, Halt, Stop};
use crate::access::Session;
use crate::catch_up::{Answering, CatchUp, Handshake, Reply, Request, Role, Wait, random};
use crate::net::tls_config::Tls;
use crate::protocol::{Fault, Span};

impl Call<'_, '_> {
    pub(super) fn answer_peer(&mut self, argument: Span) -> Result<(), Stop> {
        let instance = self.cx.instance;
        let catch_up = instance.catch_up.as_deref().ok_or(Stop::Fault(Fault::Unknown))?;
        let request = Request::decode(argument.of(self.input.bytes()));
        let reply = match (request.ok_or(Stop::Fault(Fault::BadFormat))?, self.cx.session) {
            (Request::Hello, Session::Anonymous | Session::Trusted | Session::Surplus) => {
                let nonce = random();
                self.new_session = Some(Session::Challenged(nonce));
                Reply::Challenge { process: catch_up.process, nonce }.encode(&[])
            }
            (
                Request::Prove { nonce, certificate, proof },
                &Session::Challenged(answerers_nonce),
            ) => {
                let handshake = Handshake { answerers_nonce, askers_nonce: nonce, certificate };
                let own = instance.tls.as_ref().map(Tls::certificate);
                if certificate.is_some_and(|shown| Some(shown) != own)
                    || !catch_up.secret.verifies(Role::Asker, &handshake, &proof)
                {
                    self.cx.counters.auth_errors.add(1);
                    self.send(&Reply::WrongSecret.encode(&[]));
                    return Err(Halt::Quit.into());
                }
                self.new_session = Some(Session::Peer);
                catch_up.note_link();
                Reply::Welcome { proof: catch_up.secret.prove(Role::Answerer, &handshake) }
                    .encode(&[])
            }
            (Request::Ask(question), Session::Peer) => {
                let (core, now_us) = (self.cx.core, self.cx.now_us);
                self.answer(catch_up, || Answering::new(catch_up, question, core, now_us))?
            }
            _ => return Err(Stop::Fault(Fault::Forbidden)),
        };
        self.send(&reply);
        Ok(())
    }

    fn answer(
        &mut self,
        catch_up: &CatchUp,
        new: impl FnOnce() -> Answering,
    ) -> Result<Vec<u8>, Halt> {
        let begun = self.transfer.get_or_insert_default().answering.take();
        let mut answering = begun.unwrap_or_else(|| Box::new(new()));
        let (reading, now_us) = ((self.cx.worker, self.token), self.cx.now_us);
        let reply =
            answering.poll(catch_up, reading, now_us, || self.grants(Answering::MEMORY_BYTES));
        self.transfer.get_or_insert_default().answering = Some(answering);
        reply.map_err(|wait| match wait {
            Wait::Record => Halt::Peers,
            Wait::Memory => Halt::Memory,
            Wait::Read => Halt::Read,
        })
    }

    fn send(&mut self, reply: &[u8]) {
        self.output.reserve(reply.len(), self.cx.buffers);
        self.output.filling.extend_from_slice(reply);
    }
}
