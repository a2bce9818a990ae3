//! Reads one address of `-l`: `[notls:|btls:|mtls:][proto[NAME]:][tag[NAME]:]HOST[:PORT]`.

use anyhow::{Context, Result, bail, ensure};

use crate::net::listen::{Endpoint, Service};
use crate::net::tls_config::Verify;
use crate::protocol::Protocol;

/// `usual` is what the other flags say, and `login_protocol` the only one that has a login, if any.
pub fn parse(text: &str, usual: Service, login_protocol: Option<Protocol>) -> Result<Endpoint> {
    let (mut service, mut rest) = (usual, text);
    while let Some((prefix, after)) = rest.split_once(':') {
        match prefix {
            "notls" => service.tls = None,
            "btls" | "mtls" => {
                ensure!(usual.tls.is_some(), "{prefix}: needs -Z; add it");
                service.tls = Some(if prefix == "btls" { Verify::Never } else { Verify::Always });
            }
            "proto[ascii]" => service.protocol = Some(Protocol::Text),
            "proto[binary]" => service.protocol = Some(Protocol::Binary),
            "proto[negotiating]" => service.protocol = login_protocol,
            _ if prefix.starts_with("proto[") => bail!("give proto[] ascii, binary or negotiating"),
            _ if is_tag(prefix) => {}
            _ => break,
        }
        rest = after;
    }
    ensure!(
        login_protocol.is_none() || service.protocol == login_protocol,
        "-Y logs in only on the text protocol, and -S only on the binary one; leave proto[] out"
    );
    let (host, port) = match (rest.strip_prefix('['), rest.split_once(':')) {
        (Some(bracketed), _) => match bracketed.split_once(']').context("close the bracket")? {
            (host, "") => (host, None),
            (host, after) => {
                (host, Some(after.strip_prefix(':').context("put : before the port")?))
            }
        },
        // With more colons it is an IPv6 address.
        (None, Some((host, port))) if !port.contains(':') => (host, Some(port)),
        (None, _) => (rest, None),
    };
    ensure!(!host.is_empty(), "give a host, or * for every interface");
    let port = port.map(str::parse).transpose().ok().context("give a port from 1 to 65535")?;
    Ok(Endpoint { host: Some(host.to_owned()), port: port.filter(|&port| port != 0), service })
}

/// Only memcached's proxy has a use for a listener's tag.
fn is_tag(prefix: &str) -> bool {
    let name = prefix.strip_prefix("tag").and_then(|rest| rest.strip_prefix(['[', '_']));
    name.is_some_and(|name| name.ends_with([']', '_']))
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Service = Service { tls: Some(Verify::IfShown), protocol: Some(Protocol::Text) };

    #[test]
    fn every_form_of_memcacheds_is_read() {
        let (binary, usual) = (Some(Protocol::Binary), (USUAL.tls, USUAL.protocol));
        for (text, host, port, (tls, protocol)) in [
            ("tagged.example:1", "tagged.example", Some(1), usual),
            ("*", "*", None, usual),
            ("::1", "::1", None, usual),
            ("fe80::1%eth0", "fe80::1%eth0", None, usual),
            ("[::1]", "::1", None, usual),
            ("tag[a]:[::1]:2", "::1", Some(2), usual),
            ("notls:::1", "::1", None, (None, USUAL.protocol)),
            ("btls:proto[negotiating]:h", "h", None, (Some(Verify::Never), None)),
            ("mtls:proto[binary]:tag_a_:*:3", "*", Some(3), (Some(Verify::Always), binary)),
        ] {
            let expected =
                Endpoint { host: Some(host.into()), port, service: Service { tls, protocol } };
            assert_eq!(parse(text, USUAL, None).unwrap(), expected);
        }
    }

    #[test]
    fn an_address_that_cannot_be_honoured_is_refused() {
        for text in ["h:x", "h:65536", "[::1", "[::1]2", ":1", "notls:", "proto[proxy]:h"] {
            assert!(parse(text, USUAL, None).is_err(), "{text}");
        }
        assert!(parse("mtls:h", Service::default(), None).is_err());
        assert!(parse("proto[binary]:h", USUAL, USUAL.protocol).is_err());
        assert_eq!(parse("proto[negotiating]:h", USUAL, USUAL.protocol).unwrap().service, USUAL);
    }
}
