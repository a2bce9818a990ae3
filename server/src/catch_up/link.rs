//! One connection to a peer: making it, proving the secret, and asking.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::entry::Entry;
use super::messages::{Answer, Question, REPLY_BYTES_MAX, REPLY_START, Reply, Request};
use super::peer::Node;
use super::peers::Loss;
use super::secret::{Handshake, Role};
use super::{CatchUp, random};
use crate::access::Digest;
use crate::protocol::text::SERVER_FULL;

/// A peer that has not answered for this long is out of contact.
pub(super) const TIMEOUT: Duration = Duration::from_millis(750);
const LINE_BYTES_MAX: usize = 256;
/// A longer reply is read only with a permit.
const SMALL_REPLY_BYTES: usize = 1 << 10;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub(super) struct Failure {
    pub loss: Loss,
    pub cause: String,
}

impl Failure {
    pub fn silence() -> Self {
        Self { loss: Loss::Silence, cause: "it does not answer".to_owned() }
    }

    fn refusal(cause: &str) -> Self {
        Self { loss: Loss::Refusal, cause: cause.to_owned() }
    }

    fn garbled() -> Self {
        Self::refusal("its reply makes no sense; check that the list names a windrow's port")
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        let is_silence = matches!(
            cause.kind(),
            ErrorKind::TimedOut
                | ErrorKind::HostUnreachable
                | ErrorKind::NetworkUnreachable
                | ErrorKind::NetworkDown
        );
        Self {
            loss: if is_silence { Loss::Silence } else { Loss::Refusal },
            cause: cause.to_string(),
        }
    }
}

/// A reply, with the entries that follow it and the permit for their memory.
pub(super) struct Received<'a, T> {
    pub reply: T,
    pub entries: Vec<u8>,
    pub _permit: Option<SemaphorePermit<'a>>,
}

pub(super) struct Link {
    stream: BufReader<Box<dyn Stream>>,
    pub process: u64,
}

impl Link {
    /// Tries each address in turn. This waits for as long as the peer makes it.
    pub async fn open(
        catch_up: &CatchUp,
        (node, addresses): (&Node, &[SocketAddr]),
        tls: Option<Arc<ClientConfig>>,
        permits: &Semaphore,
    ) -> Result<Self, Failure> {
        let socket = TcpStream::connect(addresses).await?;
        socket.set_nodelay(true)?;
        let (stream, certificate): (Box<dyn Stream>, _) = match tls {
            None => (Box::new(socket), None),
            Some(config) => {
                let name = ServerName::try_from(node.host.clone());
                let name = name.unwrap_or(ServerName::from(Ipv4Addr::UNSPECIFIED));
                let secure = TlsConnector::from(config).connect(name, socket).await?;
                let shown = secure.get_ref().1.peer_certificates().and_then(<[_]>::first);
                let certificate = Digest::of(&[shown.ok_or_else(Failure::garbled)?]);
                (Box::new(secure), Some(certificate))
            }
        };
        let mut link =
            Self { stream: BufReader::with_capacity(LINE_BYTES_MAX, stream), process: 0 };
        link.greet(catch_up, certificate, permits).await?;
        Ok(link)
    }

    async fn greet(
        &mut self,
        catch_up: &CatchUp,
        certificate: Option<Digest>,
        permits: &Semaphore,
    ) -> Result<(), Failure> {
        let len = self.send(&Request::Hello).await?;
        let Reply::Challenge { process, nonce } = self.receive(len, permits).await?.reply else {
            return Err(Failure::garbled());
        };
        if process == catch_up.process {
            return Err(Failure {
                loss: Loss::Myself,
                cause: "it leads to this node itself".to_owned(),
            });
        }
        self.process = process;
        let askers_nonce = [random(), random()];
        let handshake = Handshake { answerers_nonce: nonce, askers_nonce, certificate };
        let proof = catch_up.secret.prove(Role::Asker, &handshake);
        let len = self.send(&Request::Prove { nonce: askers_nonce, certificate, proof }).await?;
        match self.receive(len, permits).await?.reply {
            Reply::Welcome { proof }
                if catch_up.secret.verifies(Role::Answerer, &handshake, &proof) =>
            {
                Ok(())
            }
            _ => Err(Failure::refusal(
                "it has another secret; give every node the same --cluster-secret",
            )),
        }
    }

    pub async fn ask<'a>(
        &mut self,
        question: Question,
        permits: &'a Semaphore,
    ) -> Result<Received<'a, Answer>, Failure> {
        let sent = timeout(TIMEOUT, self.send(&Request::Ask(question))).await;
        // Having proved the secret, it is a windrow whatever it says.
        let len = sent.map_err(|_| Failure::silence())?.map_err(|failure| match failure.loss {
            Loss::NoRecord => Failure::garbled(),
            _ => failure,
        })?;
        match self.receive(len, permits).await? {
            Received { reply: Reply::Answer(reply), entries, _permit }
                if Entry::are_whole(&entries) =>
            {
                Ok(Received { reply, entries, _permit })
            }
            _ => Err(Failure::garbled()),
        }
    }

    /// Returns the length of the reply.
    async fn send(&mut self, request: &Request) -> Result<usize, Failure> {
        self.stream.write_all(request.encode().as_bytes()).await?;
        self.stream.flush().await?;
        let mut line = Vec::new();
        (&mut self.stream).take(LINE_BYTES_MAX as u64).read_until(b'\n', &mut line).await?;
        let text = String::from_utf8_lossy(line.trim_ascii_end());
        match text.strip_prefix(REPLY_START) {
            Some(len) => {
                len.parse().ok().filter(|&len| len <= REPLY_BYTES_MAX).ok_or_else(Failure::garbled)
            }
            None if text.is_empty() => Err(Failure::refusal("it has closed the connection")),
            None if text == SERVER_FULL => Err(Failure::refusal("it has too many connections")),
            None if text.contains("ERROR") => {
                Err(Failure { loss: Loss::NoRecord, cause: format!("it answers {text:?}") })
            }
            None => Err(Failure::garbled()),
        }
    }

    async fn receive<'a>(
        &mut self,
        len: usize,
        permits: &'a Semaphore,
    ) -> Result<Received<'a, Reply>, Failure> {
        let _permit = if len > SMALL_REPLY_BYTES { permits.acquire().await.ok() } else { None };
        let mut bytes = vec![0; len];
        timeout(TIMEOUT, self.stream.read_exact(&mut bytes))
            .await
            .map_err(|_| Failure::silence())??;
        let (reply, rest) = postcard::take_from_bytes(&bytes).map_err(|_| Failure::garbled())?;
        bytes.drain(..len - rest.len());
        Ok(Received { reply, entries: bytes, _permit })
    }
}
