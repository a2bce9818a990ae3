//! `-Z`, through Python's OpenSSL. The programs are in `tests/clients`.

use std::fs;

use rustix::process::Signal;

use crate::support::{
    Admin, PATHS, Server, Setup, TLS, installed, make_certificates, output_of, python,
};

/// Runs one part of a program in the folder of the certificates. Returns none if it is skipped.
fn run(setup: &Setup, server: &Server, program: &str, arguments: &[&str]) -> Option<String> {
    let mut python = python("pymemcache, bmemcached, meta_memcache", program)?;
    python.arg(server.address().port().to_string()).args(arguments).current_dir(setup.path(""));
    Some(output_of(&mut python))
}

fn with_certificates() -> Option<Setup> {
    let setup = Setup::new();
    make_certificates(&setup).map(|()| setup)
}

#[test]
fn values_of_every_size_pass_through_both_versions() {
    let Some(setup) = with_certificates() else { return };
    for paths in PATHS {
        let server = setup.start(&format!("--device store:64M {TLS} {paths}"));
        run(&setup, &server, "tls.py", &["traffic"]);
        run(&setup, &server, "tls.py", &["awkward"]);
    }
}

#[test]
fn the_options_decide_who_may_connect() {
    let Some(setup) = with_certificates() else { return };
    // Without a certificate, with a good one and with a stranger's; then in TLS 1.2, and there
    // with only AES-128.
    for (options, outcomes) in [
        ("ssl_session_cache", "yes yes yes yes yes"),
        ("ssl_ca_cert=ca.pem,ssl_verify_mode=1", "yes yes no yes yes"),
        ("ssl_ca_cert=ca.pem,ssl_verify_mode=2", "no yes no yes yes"),
        ("ssl_verify_mode=1", "yes yes yes yes yes"),
        ("ssl_ca_cert=ca.pem -l mtls:127.0.0.1", "no yes no yes yes"),
        ("ssl_ca_cert=ca.pem,ssl_verify_mode=2 -l btls:127.0.0.1", "yes yes yes yes yes"),
        ("ssl_ciphers=EECDH+AESGCM:!AES128", "yes yes yes yes no"),
        ("ssl_min_version=3", "yes yes yes no no"),
        ("ssl_ciphers=ECDHE-ECDSA-AES256-GCM-SHA384", "yes yes yes yes no"),
    ] {
        let server = setup.start(&format!("--device store:64M {TLS},{options}"));
        let Some(found) = run(&setup, &server, "tls.py", &["handshakes"]) else { return };
        assert_eq!(found.trim(), outcomes, "{options}");
    }
    for (options, advice) in [
        ("ssl_key=alice.key", "does not match"),
        ("ssl_key=ca.pem", "no unencrypted private key"),
        ("ssl_chain_cert=ca.key", "no certificate"),
        ("ssl_verify_mode=2", "ssl_ca_cert"),
        ("ssl_ciphers=RC4-MD5", "choose among"),
    ] {
        assert!(setup.refusal(&format!("-p -1 {TLS},{options}")).contains(advice), "{options}");
    }
}

#[test]
fn more_connections_than_the_memory_holds_are_lowered_to_half_of_it() {
    let Some(setup) = with_certificates() else { return };
    for (asked, allowed) in [(1800, 1800), (8192, 1638)] {
        let server =
            setup.start(&format!("--device store:64M {TLS} -l notls:127.0.0.1 -t 1 -c {asked}"));
        assert_eq!(server.client().stat("max_connections"), allowed);
        assert_eq!(server.whole_log().contains("lowering -c"), allowed < asked);
    }
}

fn openssl(setup: &Setup, arguments: &str) {
    output_of(installed("openssl").unwrap().args(arguments.split(' ')).current_dir(setup.path("")));
}

/// Makes `old.pem`, which is in X.509 version 1, and `old.key`. OpenSSL does that by default before
/// its release 3.2.
fn make_version_1(setup: &Setup) {
    let request = "req -new -newkey rsa:2048 -nodes -subj /CN=localhost -keyout old.key";
    let help = output_of_either(installed("openssl").unwrap().args(["req", "-help"]));
    if help.contains("-x509v1") {
        return openssl(
            setup,
            &format!("{request} -x509v1 -config /dev/null -CA ca.pem -CAkey ca.key -out old.pem"),
        );
    }
    openssl(setup, &format!("{request} -out old.csr"));
    openssl(setup, "x509 -req -in old.csr -CA ca.pem -CAkey ca.key -CAcreateserial -out old.pem");
}

/// All that a command prints, whatever its status.
fn output_of_either(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

#[test]
fn a_certificate_of_version_1_serves_however_its_files_were_saved() {
    let Some(setup) = with_certificates() else { return };
    make_version_1(&setup);
    openssl(&setup, "pkey -in old.key -outform DER -out old.der");
    let both = ["old.key", "old.pem"].map(|name| fs::read_to_string(setup.path(name)).unwrap());
    let windows = format!("\u{feff}{}", both.concat().replace('\n', "\r\n"));
    fs::write(setup.path("marked"), &windows).unwrap();
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(setup.path("wide"), wide).unwrap();
    for files in
        ["old.pem,ssl_key=old.key", "old.pem,ssl_key=old.der,ssl_keyformat=2", "marked", "wide"]
    {
        let server = setup.start(&format!("--device store:16M -Z -o ssl_chain_cert={files}"));
        let mut client = installed("openssl").unwrap();
        client.args(["s_client", "-CAfile", "ca.pem", "-connect", &server.address().to_string()]);
        let said = output_of_either(client.current_dir(setup.path("")));
        assert!(said.contains("CN") && said.contains("Verification: OK"), "{said}");
        let dump = setup.refusal(&format!("dump tls://{} --ca-cert ca.pem", server.address()));
        assert!(dump.contains("X.509 version 1"), "{dump}");
    }
}

#[test]
fn a_key_that_cannot_be_used_is_refused_for_its_real_cause() {
    let Some(setup) = with_certificates() else { return };
    make_version_1(&setup);
    openssl(&setup, "pkey -in server.key -outform DER -out der");
    openssl(&setup, "pkey -in server.key -aes128 -passout pass:secret -out locked");
    openssl(&setup, "rsa -in old.key -traditional -aes128 -passout pass:secret -out locked-rsa");
    openssl(&setup, "genrsa -out short 1024");
    fs::write(setup.path("cut"), &fs::read(setup.path("server.key")).unwrap()[..99]).unwrap();
    for (options, cause) in [
        ("ssl_key=der", "is in DER"),
        ("ssl_keyformat=2", "is in PEM"),
        ("ssl_key=locked", "is encrypted"),
        ("ssl_key=locked-rsa", "is encrypted"),
        ("ssl_key=short", "RSA of 2048"),
        ("ssl_key=cut", "cut short"),
        ("ssl_chain_cert=old.pem", "does not match"),
    ] {
        let message = setup.refusal(&format!("-p -1 {TLS},{options}"));
        assert!(message.contains(cause), "{options}: {message}");
    }
}

#[test]
fn the_log_says_why_a_clients_certificate_is_refused() {
    let Some(setup) = with_certificates() else { return };
    make_version_1(&setup);
    let mut server =
        setup.start(&format!("--device store:16M {TLS},ssl_ca_cert=ca.pem,ssl_verify_mode=2"));
    let dump = format!("dump tls://{} --ca-cert ca.pem", server.address());
    for (name, cause) in
        [("old", "X.509 version 1"), ("stranger", "not from an authority"), ("ca", "CA:FALSE")]
    {
        let files =
            ["pem", "key"].map(|kind| fs::read(setup.path(&format!("{name}.{kind}"))).unwrap());
        fs::write(setup.path("own"), files.concat()).unwrap();
        setup.refusal(&format!("{dump} --client-cert own"));
        assert!(server.await_log(cause).contains("refused a TLS client"));
    }
    setup.refusal(&dump);
    server.await_log("shown no certificate");
}

#[test]
fn certificates_are_refreshed_and_a_listener_can_be_exempt() {
    let Some(setup) = with_certificates() else { return };
    let mut server = setup.start(&format!("--device store:64M {TLS} -l 127.0.0.1,notls:127.0.0.2"));
    let mut plain =
        crate::support::Client::connect(([127, 0, 0, 2], server.address().port()).into());
    let name = |server: &Server| run(&setup, server, "tls.py", &["name"]);
    let replace = |name: &str, kinds: &[&str]| {
        for kind in kinds {
            fs::copy(setup.path(&format!("{name}.{kind}")), setup.path(&format!("server.{kind}")))
                .unwrap();
        }
    };
    replace("alice", &["pem"]);
    assert!(plain.ask("refresh_certs").starts_with("SERVER_ERROR"));
    let Some(first) = name(&server) else { return };
    replace("alice", &["key"]);
    assert_eq!(plain.ask("refresh_certs"), "OK");
    assert_eq!([first, name(&server).unwrap()], ["server\n", "alice\n"]);

    let mut unencrypted = server.client();
    unencrypted.send("get k\r\n");
    assert!(!unencrypted.rest().ends_with(b"END\r\n"));
    assert_eq!(plain.stat("ssl_handshake_errors"), 1);
    fs::remove_file(setup.path("server.key")).unwrap();
    server.signal(Signal::HUP);
    server.await_log("server.key: No such file");
}

#[test]
fn real_clients_of_one_tenant_cannot_reach_another_across_a_kill() {
    let Some(setup) = with_certificates() else { return };
    let flags = format!(
        "--device store:64M --durability always {TLS},ssl_ca_cert=ca.pem,ssl_verify_mode=1"
    );
    let tool = |admin: &Admin, arguments: &str| {
        setup.run(&format!(
            "tenant {arguments} --admin {} --ca-cert ca.pem --admin-token-file token",
            admin.url
        ))
    };
    let (server, admin) = setup.start_with_tenants(&flags);
    let passwords = ["victim", "intruder"].map(|name| {
        let printed = tool(&admin, &format!("create {name} --quota 8M"));
        printed.trim().rsplit_once("password: ").unwrap().1.to_owned()
    });
    assert!(
        tool(&admin, "issue victim --certificate alice.pem")
            .starts_with("credential 2: full certificate")
    );
    let play = |server: &Server, part| {
        run(&setup, server, "isolation.py", &[part, &passwords[0], &passwords[1]])
    };
    play(&server, "fill");
    play(&server, "intrude");
    server.kill();
    let (server, admin) = setup.start_with_tenants(&flags);
    play(&server, "intrude");
    tool(&admin, "revoke victim 2");
    play(&server, "revoked");
}
