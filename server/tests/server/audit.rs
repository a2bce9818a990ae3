//! The audit lines of the log, and the read-only token.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Login, Setup, TLS, TOKEN, eventually, make_certificates, output_of};

const FLAGS: &str = "--device store:64M --read-token-file reader";

fn setup() -> Setup {
    let setup = Setup::new();
    fs::write(setup.path("reader"), "only-reads\n").unwrap();
    setup
}

fn events(log: &str) -> Vec<Value> {
    let lines = log.lines().filter_map(|line| line.split_once(" INFO audit "));
    lines.map(|(_, json)| serde_json::from_str(json).unwrap()).collect()
}

#[test]
fn the_log_says_who_did_what_to_which_tenant_and_from_where() {
    let setup = setup();
    let (server, admin) = setup.start_with_tenants(FLAGS);
    let login = admin.create("shop", "4M");
    assert_eq!(login.connect(&server).ask("flush_all 100"), "OK");
    Login("shop".to_owned(), "a-guess".to_owned()).attempt(&server);
    Login(login.1.clone(), "shop".to_owned()).attempt(&server);
    admin.request("DELETE /v1/tenants/shop", Some("a-guess"), "");
    admin.request("DELETE /v1/tenants/\u{9b}\"absent", Some(TOKEN), "");
    admin.call("PATCH /v1/tenants/shop", json!({ "suspended": true }));
    login.attempt(&server);
    admin.call("DELETE /v1/tenants/shop/credentials/1", Value::Null);
    let delete = format!("tenant delete shop --admin {} --admin-token-file token", admin.url);
    output_of(setup.command(&delete).env("SUDO_USER", "ann"));

    let log = server.whole_log();
    assert!([&*login.1, "a-guess", TOKEN].iter().all(|secret| !log.contains(secret)), "{log}");
    let expected = [
        json!({ "event": "admin", "action": "create", "tenant": "shop", "quota": 4 << 20 }),
        json!({ "event": "flush_all", "tenant": "shop", "credential": 1 }),
        json!({ "event": "login_failed", "tenant": "shop", "cause": "wrong_login" }),
        json!({ "event": "login_failed", "tenant": null }),
        json!({ "event": "token_refused", "token": "wrong", "request": "DELETE /v1/tenants/shop" }),
        json!({ "action": "refused", "status": 404 }),
        json!({ "action": "update", "tenant": "shop", "suspended": true }),
        json!({ "event": "login_failed", "cause": "suspended" }),
        json!({ "action": "revoke", "tenant": "shop", "credential": 1 }),
        json!({ "action": "delete", "tenant": "shop", "user": "ann" }),
    ];
    let found = events(&log);
    assert_eq!(found.len(), expected.len(), "{log}");
    for (found, expected) in found.iter().zip(&expected) {
        assert!(found["from"].as_str().unwrap().starts_with("tcp:127.0.0.1:"), "{found}");
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(&found[name], value, "{found}"));
    }
}

#[test]
fn a_certificate_that_logs_nobody_in_is_a_failed_login() {
    let setup = setup();
    let Some(()) = make_certificates(&setup) else { return };
    let flags = format!("{FLAGS} {TLS},ssl_ca_cert=ca.pem,ssl_verify_mode=1");
    let (mut server, admin) = setup.start_with_tenants(&flags);
    let tenant = |arguments: &str| {
        let access = format!("--admin {} --ca-cert ca.pem --admin-token-file token", admin.url);
        serde_json::from_str::<Value>(&setup.run(&format!("tenant {arguments} {access} --json")))
    };
    let login = Login::of(&tenant("create shop --quota 4M").unwrap());
    let issued = tenant("issue shop --certificate alice.pem").unwrap();
    let address = server.address();
    let dump = |name: &str, login: Option<String>| {
        let files = ["pem", "key"].map(|kind| fs::read(setup.path(&format!("{name}.{kind}"))));
        fs::write(setup.path("own"), files.map(Result::unwrap).concat()).unwrap();
        let line = format!("dump tls://{address} --ca-cert ca.pem --client-cert own");
        let login = login.map(|login| ("WINDROW_FROM_LOGIN", login));
        setup.command(&line).envs(login).output().unwrap().status.success()
    };
    assert!(dump("alice", None) && dump("bob", Some(format!("shop:{}", login.1))));
    assert!(!dump("bob", None));
    server.await_log("wrong_login");
    tenant("suspend shop").unwrap();
    assert!(!dump("alice", None));
    server.await_log(r#""cause":"suspended""#);

    let mut failures = events(&server.whole_log());
    failures.retain(|one| one["event"] == "login_failed");
    failures.dedup_by_key(|one| one["certificate"].clone());
    let [unknown, suspended] = &failures[..] else { panic!("{failures:?}") };
    assert_eq!((&unknown["tenant"], &unknown["cause"]), (&Value::Null, &json!("wrong_login")));
    assert!(unknown["from"].as_str().unwrap().starts_with("tcp:127.0.0.1:"));
    assert_eq!(suspended["tenant"], "shop");
    assert_eq!(suspended["certificate"], issued["fingerprint"]);
}

#[test]
fn a_flood_of_failed_logins_is_counted_and_hides_nothing_else() {
    let setup = setup();
    let (mut server, admin) = setup.start_with_tenants(FLAGS);
    let mut client = server.client();
    client.send("set auth 0 0 3\r\na b\r\n".repeat(1000));
    (0..1000).for_each(|_| assert_eq!(client.line(), "CLIENT_ERROR authentication failure"));
    admin.create("shop", "4M");
    server.await_log(r#""action":"create""#);
    // The thread that reloads also reports, once the flood's last second is over.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    server.signal(rustix::process::Signal::HUP);
    server.await_log("read the admin token again");
    server.await_log("left_out");
    let found = events(&server.whole_log());
    let lines = found.iter().filter(|one| one["event"] == "login_failed").count() as u64;
    let left_out: u64 = found.iter().filter_map(|one| one["count"].as_u64()).sum();
    assert!(lines < 500 && lines + left_out == 1000, "{lines} and {left_out}");
}

#[test]
fn the_read_only_token_shows_tenants_and_changes_nothing() {
    let setup = setup();
    let (server, admin) = setup.start_with_tenants(FLAGS);
    admin.create("shop", "4M");
    let ask = |request, token| admin.request(request, Some(token), "");
    assert!(ask("GET /metrics", "only-reads").1.contains(r#"tenant="shop""#));
    assert_eq!(ask("GET /v1/tenants/shop", "only-reads").0, 200);
    for request in [
        "DELETE /v1/tenants/shop",
        "PATCH /v1/tenants/shop",
        "POST /v1/tenants/shop/flush",
        "POST /v1/tenants/shop/credentials",
        "POST /v1/tenants/shop/operator-login",
        "GET /v1/export",
        "POST /v1/apply",
    ] {
        assert_eq!(ask(request, "only-reads").0, 403, "{request}");
    }
    fs::write(setup.path("reader"), "renewed").unwrap();
    server.signal(rustix::process::Signal::HUP);
    eventually("the new token is read", || ask("GET /metrics", "renewed").0 == 200);
    assert_eq!(ask("GET /metrics", "only-reads").0, 401);
    let same = "-p -1 --admin 127.0.0.1:0 --admin-token-file token --read-token-file token";
    assert!(setup.refusal(same).contains("the read-only token is the admin token"));
}
