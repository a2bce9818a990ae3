//! Calls a running server's admin API.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Method, Request, Uri, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::client::WantsClientCert;
use rustls::{ClientConfig, ConfigBuilder};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::access::TokenSource;
use crate::net::tls_config::{failure, files};

const TIMEOUT: Duration = Duration::from_secs(30);
const ANSWER_BYTES_MAX: usize = 16 << 20;

#[derive(Debug, Args)]
#[command(mut_arg("admin_token_file", |file| file.global(true)))]
pub struct AdminClient {
    /// The server's admin port, as HOST:PORT or https://HOST:PORT
    #[arg(
        long = "admin",
        value_name = "URL",
        env = "WINDROW_ADMIN",
        global = true,
        default_value = "127.0.0.1:9150"
    )]
    url: Uri,

    #[command(flatten)]
    token: TokenSource,
}

/// Which servers a tool believes over TLS.
#[derive(Debug, Args)]
pub struct Trust {
    /// The authorities that a TLS server's certificate is checked by
    #[arg(
        long,
        value_name = "FILE",
        env = "SSL_CERT_FILE",
        global = true,
        default_value = "/etc/ssl/certs/ca-certificates.crt"
    )]
    ca_cert: PathBuf,
}

impl Trust {
    pub fn config(&self) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        Ok(ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(files::authorities(&self.ca_cert)?))
    }
}

impl AdminClient {
    /// The answer's body, which is null if it has none. A refusal is an error.
    pub fn call(&self, trust: &Trust, method: Method, path: &str, body: Value) -> Result<Value> {
        let token = self
            .token
            .read()?
            .with_context(|| format!("there is no admin token; {}", TokenSource::ADVICE))?;
        let authority = self.url.authority().context("give --admin a HOST:PORT")?;
        let user = ["SUDO_USER", "USER"].into_iter().find_map(std::env::var_os).unwrap_or_default();
        let request = Request::builder()
            .header(header::FROM, user.as_encoded_bytes().escape_ascii().to_string())
            .method(method)
            .uri(path)
            .header(header::HOST, authority.as_str())
            .header(header::AUTHORIZATION, format!("Bearer {token}"))
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::from(if body.is_null() { String::new() } else { body.to_string() }))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = runtime
            .block_on(async { tokio::time::timeout(TIMEOUT, self.send(trust, request)).await? });
        let (is_success, body) = answer.with_context(|| {
            format!(
                "no admin port answers at {} (check --admin, and whether it is https)",
                self.url
            )
        })?;
        match (is_success, body["error"].as_str()) {
            (true, _) => Ok(body),
            (false, Some(message)) => Err(anyhow!("{message}")),
            (false, None) => bail!("{} is not windrow's admin port", self.url),
        }
    }

    async fn send(&self, trust: &Trust, request: Request<Full<Bytes>>) -> Result<(bool, Value)> {
        let is_secure = self.url.scheme_str() == Some("https");
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = self.url.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        let stream = TcpStream::connect((host, port)).await?;
        if !is_secure {
            return exchange(stream, request).await;
        }
        let connector = TlsConnector::from(Arc::new(trust.config()?.with_no_client_auth()));
        let stream = connector.connect(host.to_owned().try_into()?, stream).await;
        let stream = stream.map_err(|cause| anyhow!(failure::describe(&cause)));
        exchange(stream.context("the TLS handshake failed (check --ca-cert)")?, request).await
    }
}

/// Whatever the name holds, it stays one part of the path.
pub fn tenant_path(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    format!("/v1/tenants/{}", utf8_percent_encode(name, ESCAPED))
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> Result<(bool, Value)> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, ANSWER_BYTES_MAX)
        .collect()
        .await
        .map_err(|cause| anyhow!(cause))?
        .to_bytes();
    let body = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? };
    Ok((head.status.is_success(), body))
}
