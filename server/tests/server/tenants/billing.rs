//! Suspension, totals that survive a restart, and an operator's backup.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Admin, Login, Setup, eventually};

const STORE: &str = "--device store:64M";

fn totals(admin: &Admin) -> Value {
    admin.call("GET /v1/tenants/shop", Value::Null)["totals"].take()
}

#[test]
fn a_suspended_tenant_keeps_its_items_and_cannot_log_in() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants(STORE);
    let tool = |admin: &Admin, action: &str| {
        setup.run(&format!("tenant {action} shop --admin {} --admin-token-file token", admin.url))
    };
    let login = admin.create("shop", "4M");
    let mut client = login.connect(&server);
    client.set("k", b"kept");
    assert!(tool(&admin, "suspend").contains(", suspended\n"));
    assert_eq!(client.line_unless_closed(), None);
    assert!(!tool(&admin, "resume").contains("suspended"));
    assert_eq!(login.connect(&server).get("k").unwrap(), b"kept");
    tool(&admin, "suspend");
    server.stop();

    let (server, admin) = setup.start_with_tenants(STORE);
    admin.call("PATCH /v1/tenants/shop", json!({ "quota": "5M" }));
    assert_eq!(login.attempt(&server).1, "SERVER_ERROR this tenant is suspended");
    let guess = Login(login.0.clone(), "guess".to_owned());
    assert!(guess.attempt(&server).1.starts_with("CLIENT_ERROR"));
    tool(&admin, "resume");
    assert_eq!(login.connect(&server).get("k").unwrap(), b"kept");
}

#[test]
fn totals_survive_an_upgrade_a_restart_and_a_crash() {
    let setup = Setup::new();
    let (mut server, admin) = setup.start_with_tenants(STORE);
    let login = admin.create("shop", "4M");
    let mut client = login.connect(&server);
    let work = "set k 0 0 1|1|get k absent|incr k 1|touch k 0|delete k|";
    client.converse(work);
    server.upgrade();
    client.converse(work);
    // A reply is counted after it has been sent, but before its connection is closed.
    client.send("quit\r\n");
    assert_eq!(client.line_unless_closed(), None);
    let twice = totals(&admin);
    let counts = ["gets", "hits", "sets", "others"].map(|name| twice[name].as_u64().unwrap());
    assert_eq!(counts, [4, 2, 2, 6]);
    assert!(twice["received_bytes"].as_u64() > Some(2 * work.len() as u64));
    server.stop();

    let (server, admin) = setup.start_with_tenants(STORE);
    assert_eq!(totals(&admin), twice);
    let mut running = Some(server);
    eventually("totals are saved while the server runs", || {
        let server = running.take().unwrap();
        login.connect(&server).converse(work);
        std::thread::sleep(Duration::from_millis(3500));
        server.kill();
        let (server, admin) = setup.start_with_tenants(STORE);
        running = Some(server);
        totals(&admin)["gets"] == 6
    });
}

#[test]
fn an_operator_backs_up_and_restores_without_a_login_a_limit_or_a_bill() {
    let setup = Setup::new();
    let (mut server, admin) = setup.start_with_tenants(STORE);
    let (shop, other) = (admin.create("shop", "4M"), admin.create("other", "4M"));
    shop.connect(&server).set("k", b"value");
    other.connect(&server).set("foreign", b"value");
    admin.call("PATCH /v1/tenants/shop", json!({ "suspended": true, "max_bytes_per_second": 1 }));
    let (before, address) = (totals(&admin), server.address());
    let flags = format!("--tenant shop --admin {} --admin-token-file token", admin.url);
    setup.run(&format!("dump {address} -o backup {flags}"));
    admin.call("POST /v1/tenants/shop/flush", Value::Null);
    setup.run(&format!("load backup --to {address} {flags}"));
    assert_eq!(totals(&admin), before);
    let plain = setup.start("--device plain:16M");
    let refusal = setup.refusal(&format!("dump {} -o wrong {flags}", plain.address()));
    assert!(refusal.contains("it asks for no login"), "{refusal}");

    let pass = admin.call("POST /v1/tenants/shop/operator-login", json!({ "access": "read-only" }));
    let pass = Login::of(&pass);
    assert!(Login(other.0, pass.1.clone()).attempt(&server).1.starts_with("CLIENT_ERROR"));
    let mut operator = pass.connect(&server);
    assert!(pass.attempt(&server).1.starts_with("CLIENT_ERROR"), "a pass admits one connection");
    server.upgrade();
    assert_eq!(operator.converse("get k foreign|"), "VALUE k 0 5|value|END|");
    assert_eq!(operator.ask("delete k"), "CLIENT_ERROR permission denied");
    admin.call("DELETE /v1/tenants/shop", Value::Null);
    assert_eq!(operator.line_unless_closed(), None);
}
