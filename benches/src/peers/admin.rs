//! The admin port of a windrow that serves tenants.

use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::windrow::Windrow;

const TIMEOUT: Duration = Duration::from_secs(30);
const PAGE_BYTES_MAX: u64 = 16 << 20;

pub(crate) struct Admin<'a> {
    program: &'a Windrow,
    address: String,
    token_file: String,
}

impl<'a> Admin<'a> {
    /// Chooses a free loopback port, and writes a token in `folder`.
    pub fn new(program: &'a Windrow, folder: &Path) -> Result<Self> {
        let token_file = folder.join("token").to_str().context("--folder is not UTF-8")?.to_owned();
        std::fs::write(&token_file, format!("{:016x}", RandomState::new().hash_one(())))?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.to_string();
        Ok(Self { program, address, token_file })
    }

    /// What the server must be started with.
    pub fn server_flags(&self) -> Vec<&str> {
        [&["--tenants"][..], &self.flags()].concat()
    }

    fn flags(&self) -> [&str; 4] {
        ["--admin", &self.address, "--admin-token-file", &self.token_file]
    }

    /// Runs `windrow tenant`, and returns the API's answer.
    pub fn manage(&self, arguments: &[&str]) -> Result<serde_json::Value> {
        self.program.manage(&[arguments, &self.flags()].concat())
    }

    /// Creates a tenant, and returns its password.
    pub fn create(&self, name: &str, quota_bytes: u64) -> Result<String> {
        let created = self.manage(&["create", name, "--quota", &quota_bytes.to_string()])?;
        Ok(created["password"].as_str().context("a new tenant has no password")?.to_owned())
    }

    /// One of the whole server's counters or gauges, named with its labels. A tenant's `stats` has none.
    pub fn counter(&self, name: &str) -> Result<u64> {
        let fetch = || {
            let mut stream = TcpStream::connect(&self.address)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
            std::io::read_to_string(stream.take(PAGE_BYTES_MAX))
        };
        let page = fetch().with_context(|| format!("cannot get /metrics from {}", self.address))?;
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<f64>().ok();
        Ok(page.lines().find_map(value).with_context(|| format!("/metrics has no {name}"))? as u64)
    }
}
