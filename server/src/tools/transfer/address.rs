//! Where a server is.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

const DEFAULT_PORT: u16 = 11211;
const TLS: &str = "tls://";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp { host: String, port: u16, tls: bool },
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str =
            "give HOST:PORT, [IPV6]:PORT, tls://HOST:PORT, or a socket's path with a / in it";
        let (tls, rest) = text.strip_prefix(TLS).map_or((false, text), |rest| (true, rest));
        if rest.contains('/') {
            return if text.contains("://") { Err(FORMS) } else { Ok(Self::Unix(text.into())) };
        }
        if rest.contains('@') {
            return Err("a login is no part of an address; use --from-login or --to-login");
        }
        let (host, port) = match rest.strip_prefix('[') {
            Some(rest) => rest.split_once(']').ok_or(FORMS)?,
            None => rest.split_at(rest.find(':').unwrap_or(rest.len())),
        };
        let port = match port {
            "" => Some(DEFAULT_PORT),
            _ => port.strip_prefix(':').and_then(|digits| digits.parse().ok()),
        };
        let port = port.filter(|&port| port != 0 && !host.is_empty()).ok_or(FORMS)?;
        Ok(Self::Tcp { host: host.to_owned(), port, tls })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(out),
            Self::Tcp { host, port, tls } => {
                let scheme = if *tls { TLS } else { "" };
                match host.contains(':') {
                    true => write!(out, "{scheme}[{host}]:{port}"),
                    false => write!(out, "{scheme}{host}:{port}"),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_read_and_no_other() {
        for (given, meant) in [
            ("cache", "cache:11211"),
            ("10.0.0.5:1", "10.0.0.5:1"),
            ("[::1]", "[::1]:11211"),
            ("tls://[::1]:5", "tls://[::1]:5"),
            ("./a:b@c", "./a:b@c"),
        ] {
            assert_eq!(given.parse::<Address>().unwrap().to_string(), meant);
        }
        for given in ["", ":1", "a:", "a:0", "a:65536", "::1", "[::1]5", "http://a", "u:p@a:1"] {
            assert!(given.parse::<Address>().is_err(), "{given}");
        }
    }
}
