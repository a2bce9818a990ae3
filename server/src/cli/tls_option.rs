//! The `-o ssl_*` options.

use std::path::PathBuf;

use crate::net::tls_config::{Options, Verify};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TlsOption {
    Chain(PathBuf),
    Key(PathBuf),
    KeyIsDer(bool),
    Verify(Verify),
    Authorities(PathBuf),
    Ciphers(String),
    SessionCache,
    OnlyTls13(bool),
}

impl TlsOption {
    /// Combines the options. If one is repeated, the last value wins.
    pub(super) fn gather<'a>(given: impl Iterator<Item = &'a Self>) -> Options {
        let mut options = Options::default();
        for option in given {
            match option.clone() {
                Self::Chain(path) => options.chain = Some(path),
                Self::Key(path) => options.key = Some(path),
                Self::KeyIsDer(is) => options.key_is_der = is,
                Self::Verify(_) => {}
                Self::Authorities(path) => options.authorities = Some(path),
                Self::Ciphers(list) => options.ciphers = Some(list),
                Self::SessionCache => options.resumes_sessions = true,
                Self::OnlyTls13(only) => options.only_tls13 = only,
            }
        }
        options
    }

    /// What a listener asks of its clients, unless its address says otherwise.
    pub(super) fn verify<'a>(given: impl Iterator<Item = &'a Self>) -> Verify {
        given.fold(Verify::Never, |last, option| match option {
            Self::Verify(verify) => *verify,
            _ => last,
        })
    }

    /// Returns none if `name` is not a TLS option.
    pub(super) fn parse(name: &str, value: &str) -> Option<Result<Self, String>> {
        let advise = |advice: &str| Err(advice.to_owned());
        Some(match (name, value.to_ascii_lowercase().as_str()) {
            ("ssl_chain_cert" | "ssl_key" | "ssl_ca_cert", "") => advise("give it a file"),
            ("ssl_chain_cert", _) => Ok(Self::Chain(value.into())),
            ("ssl_key", _) => Ok(Self::Key(value.into())),
            ("ssl_ca_cert", _) => Ok(Self::Authorities(value.into())),
            ("ssl_keyformat", format @ ("1" | "pem" | "2" | "der")) => {
                Ok(Self::KeyIsDer(matches!(format, "2" | "der")))
            }
            ("ssl_keyformat", _) => advise("give PEM or DER"),
            ("ssl_verify_mode", "0") => Ok(Self::Verify(Verify::Never)),
            ("ssl_verify_mode", "1") => Ok(Self::Verify(Verify::IfShown)),
            ("ssl_verify_mode", "2" | "3") => Ok(Self::Verify(Verify::Always)),
            ("ssl_verify_mode", _) => advise("give 0 (none), 1 (request) or 2 (require)"),
            ("ssl_ciphers", _) => Ok(Self::Ciphers(value.to_owned())),
            ("ssl_session_cache", _) => Ok(Self::SessionCache),
            ("ssl_min_version", "0" | "1" | "2" | "tlsv1.0" | "tlsv1.1" | "tlsv1.2") => {
                Ok(Self::OnlyTls13(false))
            }
            ("ssl_min_version", "3" | "tlsv1.3") => Ok(Self::OnlyTls13(true)),
            ("ssl_min_version", _) => advise("give 2 (TLS 1.2) or 3 (TLS 1.3)"),
            _ => return None,
        })
    }
}
