//! Reads `ssl_ciphers`, a list in OpenSSL's syntax. As there, it applies to TLS 1.2 alone.

use anyhow::{Result, ensure};
use rustls::CipherSuite;

/// OpenSSL's names for the supported cipher suites, each with the keywords that include it.
const SUITES: [(CipherSuite, &str, [&str; 2]); 6] = [
    (
        CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        "ECDHE-ECDSA-AES128-GCM-SHA256",
        [ECDSA, AES_128],
    ),
    (
        CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        "ECDHE-ECDSA-AES256-GCM-SHA384",
        [ECDSA, AES_256],
    ),
    (
        CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
        "ECDHE-ECDSA-CHACHA20-POLY1305",
        [ECDSA, CHACHA],
    ),
    (
        CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        "ECDHE-RSA-AES128-GCM-SHA256",
        [RSA, AES_128],
    ),
    (
        CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
        "ECDHE-RSA-AES256-GCM-SHA384",
        [RSA, AES_256],
    ),
    (
        CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
        "ECDHE-RSA-CHACHA20-POLY1305",
        [RSA, CHACHA],
    ),
];
const ECDSA: &str = "ECDSA aECDSA";
/// The keyword `RSA` means a key exchange by RSA, which none of the suites has.
const RSA: &str = "aRSA";
const AES_128: &str = "AES AESGCM AES128";
const AES_256: &str = "AES AESGCM AES256";
const CHACHA: &str = "CHACHA20";
/// The keywords that include every suite. The last is Red Hat's.
const EVERY: &str = "ALL DEFAULT HIGH TLSv1.2 ECDH ECDHE EECDH kECDHE kEECDH PROFILE=SYSTEM";

/// The suites that `list` allows. The client's order of preference decides among them.
pub fn allowed(list: &str) -> Result<Vec<CipherSuite>> {
    let is_allowed = |name: &str, keywords: [&str; 2]| {
        let keywords = || keywords.into_iter().chain([EVERY]).flat_map(|all| all.split(' '));
        let is_meant = |word: &str| {
            word == name || word.split('+').all(|part| keywords().any(|keyword| keyword == part))
        };
        let mut is_in = false;
        for word in list.split([':', ' ', ';']) {
            match word.split_at_checked(1) {
                Some(("!", word)) if is_meant(word) => return false,
                Some(("-", word)) if is_meant(word) => is_in = false,
                _ => is_in |= is_meant(word.split_once('@').map_or(word, |(word, _)| word)),
            }
        }
        is_in
    };
    let suites = SUITES.into_iter().filter(|&(_, name, keywords)| is_allowed(name, keywords));
    let suites: Vec<_> = suites.map(|(suite, ..)| suite).collect();
    ensure!(
        !suites.is_empty(),
        "ssl_ciphers allows no supported cipher; choose among {}",
        SUITES.map(|(_, name, _)| name).join(":")
    );
    Ok(suites)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_means_what_it_does_to_openssl() {
        for (list, numbers) in [
            ("HIGH:!aNULL:!MD5:!RSA", "012345"),
            ("DEFAULT@SECLEVEL=2", "012345"),
            ("EECDH+AESGCM:EDH+AESGCM", "0134"),
            ("ECDHE+aRSA+AES256:CHACHA20:@STRENGTH", "245"),
            ("ALL:!AES128:AES", "1245"),
            ("ALL:-AES:AES128", "0235"),
            ("ECDHE-RSA-AES128-GCM-SHA256:+CHACHA20", "3"),
        ] {
            let suites = numbers.bytes().map(|digit| SUITES[usize::from(digit - b'0')].0);
            assert_eq!(allowed(list).unwrap(), suites.collect::<Vec<_>>(), "{list}");
        }
        for list in ["", "RC4-MD5", "RSA", "HIGH:!ECDHE"] {
            assert!(allowed(list).is_err(), "{list}");
        }
    }
}
