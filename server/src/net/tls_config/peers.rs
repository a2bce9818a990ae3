//! TLS towards the other nodes of a fleet.
//!
//! No authority vouches for their certificates. The proofs of the shared secret name the certificate
//! that was shown instead, so a node in the middle is found out by those.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::sign::SingleCertAndKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, PeerIncompatible, RootCertStore,
    SignatureScheme,
};

use super::{Tls, Verify};
use crate::access::Digest;

impl Tls {
    /// The digest of the certificate that new clients are shown.
    pub fn certificate(&self) -> Digest {
        Digest::of(&[&self.configs.read().expect("a panic aborts").identity.cert[0]])
    }

    /// For a peer whose listener is of this kind. One that needs a certificate gets this server's.
    pub fn client_config(&self, verify: Verify) -> Arc<ClientConfig> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let identity = Arc::clone(&self.configs.read().expect("a panic aborts").identity);
        let mut config = match verify {
            Verify::Always => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            _ => builder.with_no_client_auth(),
        };
        config.resumption = rustls::client::Resumption::disabled();
        Arc::new(config)
    }
}

/// Checks only that the peer has the key of the certificate that it shows.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// rustls reads a certificate of X.509 version 1 only as an authority, and gives the key of that
/// without the header of its DER sequence.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let mut parsed = RootCertStore::empty();
    parsed.add(certificate.clone())?;
    let key = &parsed.roots[0].subject_public_key_info;
    let len = u16::try_from(key.len()).map_err(|_| CertificateError::BadEncoding)?;
    let header: &[u8] = match len.to_be_bytes() {
        [0, low @ ..0x80] => &[0x30, low],
        [0, low] => &[0x30, 0x81, low],
        [high, low] => &[0x30, 0x82, high, low],
    };
    Ok([header, key].concat().into())
}
