//! A client for the admin port, in plain HTTP.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{Client, Server};

pub const TOKEN: &str = "a-token-for-tests";
pub const TENANTS: &str = "--tenants --admin 127.0.0.1:0 --admin-token-file token";

pub struct Admin {
    pub url: String,
}

/// A name and a password.
#[derive(Clone)]
pub struct Login(pub String, pub String);

impl Login {
    pub fn of(answer: &Value) -> Self {
        let field =
            |name: &str| answer[name].as_str().unwrap_or_else(|| panic!("{answer}")).to_owned();
        Self(field("username"), field("password"))
    }

    /// A new connection, and the reply to its login.
    pub fn attempt(&self, server: &Server) -> (Client, String) {
        let mut client = server.client();
        let reply = client.store("set auth 0 0", format!("{} {}", self.0, self.1).as_bytes());
        (client, reply)
    }

    pub fn connect(&self, server: &Server) -> Client {
        let (client, reply) = self.attempt(server);
        assert_eq!(reply, "STORED");
        client
    }
}

impl Admin {
    /// Returns once the server is ready.
    pub fn of(server: &mut Server) -> Self {
        let url = server.await_log("the admin port is ").rsplit(' ').next().unwrap().to_owned();
        server.await_log("ready after");
        Self { url }
    }

    /// The status and the body of the answer to a request such as `GET /metrics`.
    pub fn request(&self, request: &str, token: Option<&str>, body: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(self.url.strip_prefix("http://").unwrap()).unwrap();
        let proof =
            token.map(|token| format!("Authorization: Bearer {token}\r\n")).unwrap_or_default();
        let whole = format!(
            "{request} HTTP/1.1\r\nHost: x\r\n{proof}Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(whole.as_bytes()).unwrap();
        // A refusal that leaves the body unread ends in a reset, after the answer.
        let mut answer = Vec::new();
        let _ = stream.read_to_end(&mut answer);
        let answer = String::from_utf8(answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    /// A call that must succeed.
    pub fn call(&self, request: &str, body: Value) -> Value {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, answer) = self.request(request, Some(TOKEN), &body);
        assert_eq!(status / 100, 2, "{request}: {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }

    pub fn create(&self, name: &str, quota: &str) -> Login {
        Login::of(&self.call("POST /v1/tenants", json!({ "name": name, "quota": quota })))
    }
}
