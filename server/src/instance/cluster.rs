//! The list of nodes: the peers to catch up with, and what `config get cluster` gives to
//! ElastiCache's clients.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::RwLock;

use anyhow::{Context, Result, bail, ensure};

use crate::catch_up::Node;
use crate::text_file::read_text;

const NODES_MAX: usize = 256;
/// The longest name that the DNS allows.
const HOST_BYTES_MAX: usize = 253;

pub struct Cluster {
    path: PathBuf,
    list: RwLock<List>,
}

struct List {
    /// When the file was last changed. Clients ignore a list whose version is below one that they
    /// have seen, so it must rise across restarts too.
    version: i64,
    /// The nodes as `host|ip|port`, separated by spaces.
    nodes: String,
}

impl Cluster {
    pub fn load(path: &Path) -> Result<Self> {
        // A daemon changes its working folder, so a relative path would break at a reload.
        let path = std::path::absolute(path).context("give --cluster a file")?;
        Ok(Self { list: RwLock::new(List::read(&path)?), path })
    }

    /// Reads the file again. If it is invalid, the old list stays in use.
    pub fn reload(&self) {
        match List::read(&self.path) {
            Ok(new) => {
                let mut list = self.list.write().expect("a panic aborts");
                if new.nodes != list.nodes {
                    *list = List { version: new.version.max(list.version + 1), ..new };
                    tracing::info!("the list of nodes is now at version {}", list.version);
                }
            }
            Err(error) => tracing::error!("{error:#}; keeping the list of nodes as it was"),
        }
    }

    pub fn nodes(&self) -> Vec<Node> {
        let node = |text: &str| {
            let [host, address, port] = text.split('|').collect::<Vec<_>>().try_into().ok()?;
            let name = if host.contains(':') {
                format!("[{host}]:{port}")
            } else {
                format!("{host}:{port}")
            };
            let host = if address.is_empty() { host } else { address };
            Some(Node { name, host: host.to_owned(), port: port.parse().ok()? })
        };
        self.list.read().expect("a panic aborts").nodes.split(' ').filter_map(node).collect()
    }

    /// The value of the configuration `cluster`.
    pub fn describe(&self) -> String {
        let list = self.list.read().expect("a panic aborts");
        format!("{}\n{}\n", list.version, list.nodes)
    }
}

impl List {
    fn read(path: &Path) -> Result<Self> {
        let unreadable = || format!("cannot read the list of nodes in {}", path.display());
        let text = read_text(path).with_context(unreadable)?;
        // The change time is used because, unlike the modification time, it also rises when an
        // older file is moved into place.
        let version = path.metadata().with_context(unreadable)?.ctime();
        Ok(Self { version, nodes: nodes(&text).with_context(|| path.display().to_string())? })
    }
}

fn nodes(text: &str) -> Result<String> {
    let mut nodes = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let line = line.split('#').next().unwrap_or_default().trim();
        if !line.is_empty() {
            let node = node(line).with_context(|| format!("line {}", index + 1))?;
            ensure!(!nodes.contains(&node), "line {}: {line:?} is there twice", index + 1);
            ensure!(nodes.len() < NODES_MAX, "it has over {NODES_MAX} nodes; split the pool");
            nodes.push(node);
        }
    }
    ensure!(!nodes.is_empty(), "it names no node; write one HOST:PORT a line");
    Ok(nodes.join(" "))
}

/// Parses one node. Host names are not resolved here, because a client does that itself when the
/// address is empty.
fn node(line: &str) -> Result<String> {
    let parts: Vec<_> = line.split('|').map(str::trim).collect();
    let (host, address, port) = match (&parts[..], line.rsplit_once(':')) {
        (&[host, address, port], _) => (host, address, port),
        ([_], Some((host, port))) => {
            let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            ensure!(bare.is_some() || !host.contains(':'), "write {line:?} as [ADDRESS]:PORT");
            (bare.unwrap_or(host), "", port)
        }
        _ => bail!("{line:?} is neither HOST:PORT nor HOST|IP|PORT"),
    };
    let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
    let is_name = (1..=HOST_BYTES_MAX).contains(&host.len())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    ensure!(is_name || is_address(host), "{host:?} is not a host's name or address");
    ensure!(address.is_empty() || is_address(address), "{address:?} is not an IP address");
    let number = port.parse::<u16>().ok().filter(|&number| number != 0);
    let port = number.with_context(|| format!("{port:?} is not a port from 1 to 65535"))?;
    let address = if address.is_empty() && is_address(host) { host } else { address };
    Ok(format!("{host}|{address}|{port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_may_be_written_either_way() {
        let text = "# pool\na.example:1\n\n 10.0.0.2:2 # b\nc | 10.0.0.3 | 3\nd||4\n[fd00::5]:5";
        assert_eq!(
            nodes(text).unwrap(),
            "a.example||1 10.0.0.2|10.0.0.2|2 c|10.0.0.3|3 d||4 fd00::5|fd00::5|5"
        );
    }

    #[test]
    fn a_mistake_is_given_its_line() {
        for line in ["b", "b:0", "b:x", ":1", "b c:1", "b|c|1", "b|1", "fd00::5", "b:1 c:2", "a:1"]
        {
            let message = format!("{:#}", nodes(&format!("a:1\n{line}\n")).unwrap_err());
            assert!(message.starts_with("line 2: "), "{line}: {message}");
        }
        assert!(nodes("# none\n").is_err());
        assert!(nodes(&(1..=257).map(|port| format!("a:{port}\n")).collect::<String>()).is_err());
    }
}
