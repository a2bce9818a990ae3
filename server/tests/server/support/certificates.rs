//! Certificates for tests.

use super::{Setup, installed, output_of};

pub const TLS: &str = "-Z -o ssl_chain_cert=server.pem,ssl_key=server.key";

/// Makes the authority `ca`, and under it `server`, `alice` and `bob`; and `stranger`, who is
/// under none. Each has a `.pem` and a `.key`.
pub fn make_certificates(setup: &Setup) -> Option<()> {
    let leaf = "-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:localhost,IP:127.0.0.1";
    let signed = format!("{leaf} -CA ca.pem -CAkey ca.key");
    let authority = "-addext keyUsage=critical,keyCertSign";
    for (name, more) in [
        ("ca", authority),
        ("server", &signed),
        ("alice", &signed),
        ("bob", &signed),
        ("stranger", leaf),
    ] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        );
        output_of(installed("openssl")?.args(arguments.split(' ')).current_dir(setup.path("")));
    }
    Some(())
}
