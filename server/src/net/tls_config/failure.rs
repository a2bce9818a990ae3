//! Says why a TLS connection has failed, in words that lead to the remedy.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustls::{CertificateError, Error, PeerIncompatible};

/// Each cause is logged as a warning at most this often, as any client can bring it about.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// Logs the failure of a client's connection.
pub fn report(error: &io::Error) {
    match cause_of(error) {
        Some(cause) if is_due(cause) => tracing::warn!("refused a TLS client: {cause}"),
        _ => tracing::debug!("a TLS connection has failed: {}", describe(error)),
    }
}

/// The cause of an error on a connection, to a client or to a server.
pub fn describe(error: &io::Error) -> String {
    cause_of(error).map_or_else(|| error.to_string(), str::to_owned)
}

fn is_due(cause: &'static str) -> bool {
    static WARNED: Mutex<Vec<(&str, Instant)>> = Mutex::new(Vec::new());
    let Ok(mut warned) = WARNED.try_lock() else { return false };
    warned.retain(|(_, at)| at.elapsed() < WARNING_PERIOD);
    let is_due = warned.iter().all(|&(other, _)| other != cause);
    warned.extend(is_due.then(|| (cause, Instant::now())));
    is_due
}

fn cause_of(error: &io::Error) -> Option<&'static str> {
    use PeerIncompatible::*;
    Some(match error.get_ref()?.downcast_ref()? {
        Error::InvalidCertificate(fault) => fault_of(fault),
        Error::NoCertificatesPresented => "it has shown no certificate, and one is required",
        Error::PeerIncompatible(
            NoCipherSuitesInCommon | NoKxGroupsInCommon | NoSignatureSchemesInCommon,
        ) => {
            "it shares no cipher, curve or signature scheme with this side; rustls has only ECDHE with AES-GCM or ChaCha20"
        }
        Error::PeerIncompatible(
            Tls12NotOffered
            | Tls12NotOfferedOrEnabled
            | SupportedVersionsExtensionRequired
            | SignatureAlgorithmsExtensionRequired
            | ServerDoesNotSupportTls12Or13,
        ) => "its version of TLS is too old; rustls needs 1.2, and ssl_min_version=3 needs 1.3",
        _ => return None,
    })
}

fn fault_of(fault: &CertificateError) -> &'static str {
    use CertificateError::*;
    // rustls passes these on from webpki, whose type it does not export.
    let is = |name: &str| matches!(fault, Other(other) if other.to_string() == name);
    match fault {
        UnknownIssuer => "its certificate is not from an authority that this side trusts",
        Expired | ExpiredContext { .. } => "its certificate has expired",
        NotValidYet | NotValidYetContext { .. } => "its certificate is not valid yet",
        NotValidForName | NotValidForNameContext { .. } => {
            "its certificate does not have this name in subjectAltName; rustls ignores the common name"
        }
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "its certificate's extendedKeyUsage lacks clientAuth for a client, or serverAuth for a server"
        }
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "its certificate is signed in a way that rustls lacks, such as with SHA-1; issue it again"
        }
        BadSignature => {
            "a signature does not verify, or is by an RSA key of under 2048 bits, which rustls refuses"
        }
        _ if is("UnsupportedCertVersion") => {
            "its certificate is X.509 version 1, which rustls cannot verify; issue it again with an \
             extension, such as subjectAltName"
        }
        _ if is("CaUsedAsEndEntity") => {
            "its certificate is an authority's, which rustls refuses from a peer; issue one with \
             basicConstraints=CA:FALSE"
        }
        _ if is("UnsupportedCriticalExtension") => {
            "its certificate has a critical extension that rustls does not know; issue it without"
        }
        _ => "its certificate or its chain is malformed; `openssl verify -x509_strict` shows how",
    }
}
