//! Routes each HTTP request to its handler, and checks its token.

use std::net::SocketAddr;
use std::sync::Arc;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};
use windrow_engine::nonblocking::Status;

use super::{api, export, history, metrics};
use crate::access::audit::{Kind, quoted};
use crate::access::{Role, TokenSource};
use crate::instance::Instance;
use crate::metrics::Endpoint;

const BODY_BYTES_MAX: usize = 64 << 10;
const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard.css", "text/css", include_str!("dashboard/dashboard.css")),
    ("/dashboard.js", "text/javascript", include_str!("dashboard/dashboard.js")),
    ("/format.js", "text/javascript", include_str!("dashboard/format.js")),
    ("/plot.js", "text/javascript", include_str!("dashboard/plot.js")),
    ("/tenants.js", "text/javascript", include_str!("dashboard/tenants.js")),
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
    pub async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        from: SocketAddr,
    ) -> Response {
        self.route(request, from).await.unwrap_or_else(|Problem { status, message, field }| {
            let mut response = with_json(status, &json!({ "error": message, "field": field }));
            if status == StatusCode::UNAUTHORIZED {
                response
                    .headers_mut()
                    .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            response
        })
    }

    async fn route(
        self: Arc<Self>,
        request: Request<Incoming>,
        from: SocketAddr,
    ) -> Result<Response, Problem> {
        if request.uri().path().starts_with("/v1/") {
            return self.call_api(request, from).await;
        }
        let path = request.uri().path();
        let has_token = request.headers().contains_key(header::AUTHORIZATION);
        let role =
            || has_token.then(|| self.check_token(&request, from, Role::ReadOnly)).transpose();
        let response = match path {
            "/healthz" | "/readyz" => {
                let (is_well, words) = self.health(path == "/readyz");
                let status = if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
                with_body(status, TEXT, words + "\n")
            }
            "/metrics" => {
                let page = metrics::render(&self.instance, role()?.is_some());
                with_body(StatusCode::OK, metrics::CONTENT_TYPE, page)
            }
            "/history" => {
                let history = self.instance.history.as_ref().expect("an admin port has a history");
                let query = request.uri().query().unwrap_or_default();
                with_body(StatusCode::OK, JSON, history::render(history, query, role()?)?)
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

    async fn call_api(
        self: Arc<Self>,
        request: Request<Incoming>,
        from: SocketAddr,
    ) -> Result<Response, Problem> {
        let path = request.uri().path().trim_end_matches('/');
        let is_harmless = request.method() == Method::GET && path.starts_with("/v1/tenants");
        let bytes_max = if path == "/v1/apply" { export::BYTES_MAX } else { BODY_BYTES_MAX };
        self.check_token(&request, from, if is_harmless { Role::ReadOnly } else { Role::Admin })?;
        let caller = caller_of(&request, from);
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
        let body = Limited::new(body, bytes_max).collect().await;
        let body = body.map_err(|_| {
            Problem::in_field(
                StatusCode::PAYLOAD_TOO_LARGE,
                "body",
                format!("it is cut short, or over {} KiB", bytes_max >> 10),
            )
        })?;
        // A change waits for the drives, and health checks must not wait with it.
        let call = move || {
            api::call(&self.instance, caller, &head.method, head.uri.path(), &body.to_bytes())
        };
        Ok(match tokio::task::spawn_blocking(call).await.expect("a panic aborts")? {
            (status, Value::Null) => with_body(status, TEXT, ""),
            (status, body) => with_json(status, &body),
        })
    }

    fn check_token(
        &self,
        request: &Request<Incoming>,
        from: SocketAddr,
        needed: Role,
    ) -> Result<Role, Problem> {
        let (access, header) =
            (&self.instance.access, request.headers().get(header::AUTHORIZATION));
        let given = header.and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let role = given.and_then(|(_, token)| access.tokens.role_of(token.trim()));
        let (status, message) = match role {
            Some(role) if role == Role::Admin || role == needed => return Ok(role),
            Some(_) => {
                (StatusCode::FORBIDDEN, "this needs the admin token, not the read-only one".into())
            }
            None if access.tokens.has(Role::Admin) || access.tokens.has(needed) => (
                StatusCode::UNAUTHORIZED,
                "send the admin token, as in `Authorization: Bearer TOKEN`".into(),
            ),
            None => (
                StatusCode::UNAUTHORIZED,
                format!("the server has no token; {}", TokenSource::ADVICE),
            ),
        };
        access.audit.log(Kind::WrongToken, || {
            let mut fields = caller_of(request, from);
            fields["token"] = header.map_or("none", |_| role.map_or("wrong", Role::name)).into();
            let line = format!("{} {}", request.method(), request.uri().path());
            fields["request"] = quoted(line.as_bytes()).into();
            fields
        });
        Err(Problem::new(status, message))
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

/// The fields of an audit line that say who has sent a request. The user is only the client's word.
fn caller_of(request: &Request<Incoming>, from: SocketAddr) -> Value {
    let user = request.headers().get(header::FROM).filter(|user| !user.is_empty());
    let user = user.map(|user| quoted(user.as_bytes()));
    json!({ "user": user, "from": Endpoint::Tcp(from).to_string() })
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
