//! Routes each HTTP request to its handler, and checks the admin token.

use std::sync::Arc;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};
use windrow_engine::nonblocking::Status;

use super::{api, metrics};
use crate::access::TokenSource;
use crate::instance::Instance;

const BODY_BYTES_MAX: usize = 64 << 10;
const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard.css", "text/css", include_str!("dashboard/dashboard.css")),
    ("/dashboard.js", "text/javascript", include_str!("dashboard/dashboard.js")),
    ("/openapi.json", JSON, include_str!("openapi.json")),
];

type Response = hyper::Response<Full<Bytes>>;

/// Why a request was refused.
pub(super) struct Problem {
    pub status: StatusCode,
    pub message: String,
    /// The field of the request that is at fault, if any.
    pub field: Option<String>,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), field: None }
    }

    pub fn in_field(status: StatusCode, field: &str, cause: impl std::fmt::Display) -> Self {
        Self { field: Some(field.to_owned()), ..Self::new(status, format!("{field}: {cause}")) }
    }

    pub fn no_route() -> Self {
        Self::new(StatusCode::NOT_FOUND, "there is no such path; see /openapi.json")
    }

    pub fn wrong_method() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "this path has no such method; see /openapi.json")
    }
}

pub(super) struct Router {
    pub instance: Arc<Instance>,
}

impl Router {
    pub async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Response {
        self.route(request).await.unwrap_or_else(|Problem { status, message, field }| {
            let mut response = with_json(status, &json!({ "error": message, "field": field }));
            if status == StatusCode::UNAUTHORIZED {
                response
                    .headers_mut()
                    .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            response
        })
    }

    async fn route(self: Arc<Self>, request: Request<Incoming>) -> Result<Response, Problem> {
        if request.uri().path().starts_with("/v1/") {
            return self.call_api(request).await;
        }
        let path = request.uri().path();
        let response = match path {
            "/healthz" | "/readyz" => {
                let (is_well, words) = self.health(path == "/readyz");
                let status = if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
                with_body(status, TEXT, words + "\n")
            }
            "/metrics" => {
                let shown = request.headers().contains_key(header::AUTHORIZATION);
                shown.then(|| self.check_token(&request)).transpose()?;
                with_body(
                    StatusCode::OK,
                    metrics::CONTENT_TYPE,
                    metrics::render(&self.instance, shown),
                )
            }
            _ => {
                let (_, kind, text) =
                    FILES.iter().find(|file| file.0 == path).ok_or_else(Problem::no_route)?;
                with_body(StatusCode::OK, kind, *text)
            }
        };
        matches!(*request.method(), Method::GET | Method::HEAD)
            .then_some(response)
            .ok_or_else(Problem::wrong_method)
    }

    async fn call_api(self: Arc<Self>, request: Request<Incoming>) -> Result<Response, Problem> {
        self.check_token(&request)?;
        if !matches!(self.instance.store.status(), Status::Ready)
            || self.instance.cores.is_stopping()
        {
            let (_, words) = self.health(true);
            return Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("{words}; try again"),
            ));
        }
        let (head, body) = request.into_parts();
        let body = Limited::new(body, BODY_BYTES_MAX).collect().await;
        let body = body.map_err(|_| {
            Problem::in_field(
                StatusCode::PAYLOAD_TOO_LARGE,
                "body",
                "it is cut short, or over 64 KiB",
            )
        })?;
        // A change waits for the drives, and health checks must not wait with it.
        let call =
            move || api::call(&self.instance, &head.method, head.uri.path(), &body.to_bytes());
        Ok(match tokio::task::spawn_blocking(call).await.expect("a panic aborts")? {
            (status, Value::Null) => with_body(status, TEXT, ""),
            (status, body) => with_json(status, &body),
        })
    }

    fn check_token(&self, request: &Request<Incoming>) -> Result<(), Problem> {
        let refuse = |message| Problem::new(StatusCode::UNAUTHORIZED, message);
        let token = (self.instance.access.admin_token.as_ref())
            .ok_or_else(|| refuse(format!("the server has no token; {}", TokenSource::ADVICE)))?;
        let given = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let holds = |(scheme, given): (&str, &str)| {
            scheme.eq_ignore_ascii_case("bearer") && token.matches(given.trim())
        };
        given.is_some_and(holds).then_some(()).ok_or_else(|| {
            refuse("send the admin token, as in `Authorization: Bearer TOKEN`".to_owned())
        })
    }

    /// Whether the server is alive or, with `for_requests`, ready for requests, and a phrase that
    /// says why.
    fn health(&self, for_requests: bool) -> (bool, String) {
        match self.instance.store.status() {
            Status::Failed => (false, "recovery has failed, or every device has".to_owned()),
            Status::Recovering { percent } => (!for_requests, format!("recovering: {percent}%")),
            Status::Ready if self.instance.cores.is_stopping() => {
                (!for_requests, "stopping".to_owned())
            }
            Status::Ready => match self.instance.store.stats() {
                stats if stats.failed_devices + stats.disconnected_devices == stats.devices => {
                    (!for_requests, "no device is connected".to_owned())
                }
                _ => (true, "ok".to_owned()),
            },
        }
    }
}

fn with_json(status: StatusCode, body: &Value) -> Response {
    with_body(status, JSON, format!("{body}\n"))
}

fn with_body(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let response = hyper::Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::CONTENT_SECURITY_POLICY, POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    response.body(Full::new(body.into())).expect("the headers are valid")
}
