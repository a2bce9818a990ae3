//! `-Z`, through Python's OpenSSL. The programs are in `tests/clients`.

use rustix::process::Signal;

use crate::support::{Admin, PATHS, Server, Setup, TLS, make_certificates, output_of, python};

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
    assert!(setup.refusal(&format!("-p -1 {TLS} -c 10000")).contains("raise it to"));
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
            std::fs::copy(
                setup.path(&format!("{name}.{kind}")),
                setup.path(&format!("server.{kind}")),
            )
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
    std::fs::remove_file(setup.path("server.key")).unwrap();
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
