//! `windrow tenant export` and `apply`.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::support::{Admin, Login, Setup, TOKEN, output_of};

fn tool(admin: &Admin, arguments: &str) -> String {
    format!("tenant {arguments} --admin {} --admin-token-file token", admin.url)
}

#[test]
fn one_password_works_on_every_node_that_has_applied_the_export() {
    let setup = Setup::new();
    let (_first, origin) = setup.start_with_tenants("--device a:64M");
    let (second, admin) = setup.start_with_tenants("--device b:64M");
    let (shop, blog) = (origin.create("shop", "4M"), origin.create("blog", "1M"));
    origin.call("PATCH /v1/tenants/shop", json!({ "max_connections": 9 }));
    let (own_shop, own) = (admin.create("shop", "40M"), admin.create("own", "1M"));
    let (mut replaced, mut other) = (own_shop.connect(&second), own.connect(&second));
    replaced.set("k", b"kept");

    let export = setup.run(&tool(&origin, "export"));
    assert!(!export.contains(&shop.1));
    // PowerShell saves a command's output like this.
    let units =
        format!("\u{feff}{}", export.replace('\n', "\r\n")).encode_utf16().collect::<Vec<_>>();
    fs::write(
        setup.path("all"),
        units.iter().flat_map(|unit| unit.to_le_bytes()).collect::<Vec<_>>(),
    )
    .unwrap();
    assert_eq!(setup.run(&tool(&admin, "apply all")), "blog: created\nshop: changed\n");
    // The two nodes had each given the id 1 to a password.
    assert_eq!(replaced.line_unless_closed(), None);
    assert!(own_shop.attempt(&second).1.starts_with("CLIENT_ERROR"));
    let mut client = shop.connect(&second);
    assert_eq!(client.get("k").unwrap(), b"kept");
    other.set("k", b"other");

    let mut again = setup.command(&tool(&admin, "apply"));
    again.stdin(File::open(setup.path("all")).unwrap());
    assert_eq!(output_of(&mut again), "blog: unchanged\nshop: unchanged\n");
    assert_eq!(client.get("k").unwrap(), b"kept");
    second.kill();

    let (second, admin) = setup.start_with_tenants("--device b:64M");
    assert_eq!(setup.run(&tool(&admin, "export blog shop")), export);
    assert_eq!(blog.connect(&second).get("k"), None);
    assert_eq!(admin.call("POST /v1/tenants/shop/credentials", Value::Null)["id"], 2);
    assert!(setup.refusal(&tool(&admin, "export nobody")).contains("no tenant \"nobody\""));
    assert!(setup.refusal(&tool(&admin, "apply token")).contains("token is not the JSON"));
}

#[test]
fn an_export_is_applied_whole_or_not_at_all() {
    let setup = Setup::new();
    let (_server, admin) = setup.start_with_tenants("--device store:64M");
    admin.create("shop", "40M");
    let before = admin.call("GET /v1/export", Value::Null);
    let credential = |id: u32, kind: &str| json!({ "id": id, "created_at": 1, "access": "full", "kind": kind, "sha256": "ab".repeat(32) });
    let tenant = |name: &str, quota: &str, credentials: &[Value]| json!({ "name": name, "quota": quota, "credentials": credentials });
    let certificate = [credential(1, "certificate")];
    let list =
        |second| json!({ "format": 1, "tenants": [tenant("first", "1M", &certificate), second] });
    for (body, cause) in [
        (list(tenant("big", "8M", &[])), "quota: quotas may total 75%"),
        (list(tenant("first", "1M", &[])), "tenant 2 of the list: name: it is listed twice"),
        (list(tenant("a b", "1M", &[])), "tenant 2 of the list: name"),
        (list(tenant("twin", "1M", &certificate)), "a certificate is listed twice"),
        (list(tenant("x", "1M", &[credential(1, "token")])), "kind: give password"),
        (list(tenant("x", "1M", &[credential(u32::MAX, "password")])), "an id of its own"),
        (list(json!({ "name": "shop", "quota": "1M" })), "credentials"),
        (json!({ "format": 2, "tenants": [] }), "newer release"),
        (json!([]), "not what `windrow tenant export` prints"),
    ] {
        let (status, answer) = admin.request("POST /v1/apply", Some(TOKEN), &body.to_string());
        assert!(status / 100 == 4 && answer.contains(cause), "{status} {answer}");
        assert_eq!(admin.call("GET /v1/export", Value::Null), before);
    }
    // The quota that one tenant gives up is there for another, whichever comes first.
    admin.call("POST /v1/apply", json!({ "format": 1, "tenants": [tenant("big", "40M", &certificate), tenant("shop", "1M", &[])] }));
    let taken = list(tenant("x", "1M", &[])).to_string();
    assert_eq!(admin.request("POST /v1/apply", Some(TOKEN), &taken).0, 409);
}

#[test]
fn a_thousand_tenants_are_applied_at_once() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:128M");
    let login = admin.create("0", "64K");
    let mut export = admin.call("GET /v1/export", Value::Null);
    let named = |number: usize| {
        let mut tenant = export["tenants"][0].clone();
        tenant["name"] = format!("{number:04}").into();
        tenant
    };
    export["tenants"] = (1..1024).map(named).collect();
    admin.call("POST /v1/apply", export);
    Login("1023".to_owned(), login.1).connect(&server).set("k", b"v");
    assert_eq!(admin.call("GET /v1/export", Value::Null)["tenants"][1023]["name"], "1023");
    server.check_peak_memory(64);
}
