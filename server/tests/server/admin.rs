//! The admin port: its API, its metrics, and `windrow tenant`.

use serde_json::{Value, json};

use crate::support::{Admin, Server, Setup, TOKEN};

pub fn metric(page: &str, series: &str) -> f64 {
    let line = page.lines().find_map(|line| line.strip_prefix(&format!("windrow_{series} ")));
    line.unwrap_or_else(|| panic!("no {series} in:\n{page}")).parse().unwrap()
}

#[test]
fn a_server_without_tenants_has_health_and_metrics() {
    let mut server = Server::fresh("--admin 127.0.0.1:0 --hot-cache 0 --durability always");
    let (admin, mut client) = (Admin::of(&mut server), server.client());
    assert_eq!(
        client.converse("set k 0 0 1|v|get k j|delete k|stats reset|"),
        "STORED|VALUE k 0 1|v|END|DELETED|RESET|"
    );
    // A request is timed after its reply has been sent.
    client.converse("");
    for path in ["/healthz", "/readyz"] {
        assert_eq!(admin.request(&format!("GET {path}"), None, ""), (200, "ok\n".to_owned()));
    }
    let (_, page) = admin.request("GET /metrics", None, "");
    for (series, value) in [
        ("commands_total{command=\"get\"}", 2.0),
        ("commands_total{command=\"delete\"}", 1.0),
        ("hit_ratio", 0.5),
        ("request_seconds_count{command=\"get\"}", 2.0),
        ("request_seconds_count{command=\"set\"}", 1.0),
        ("stored_bytes_total", 2.0),
        ("evictions_total{cause=\"flash\"}", 0.0),
        ("checksum_errors_total", 0.0),
    ] {
        assert_eq!(metric(&page, series), value, "{series}");
    }
    for series in [
        "request_seconds_sum{command=\"set\"}",
        "write_amplification",
        "memory_bytes{use=\"index\"}",
        "device_operations_total{operation=\"flush\"}",
    ] {
        assert!(metric(&page, series) > 0.0, "{series}");
    }
    assert_eq!(admin.request("GET /v1/tenants", Some(TOKEN), "").0, 401);
}

#[test]
fn every_command_is_counted_and_a_touch_is_no_hit_from_ram() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let mut client = admin.create("shop", "8M").connect(&server);
    client.converse("set k 0 0 1|v|get k|touch k 0|touch k 0|gat 0 k j|ma n N0|md k I|incr k 1|");
    let (_, page) = admin.request("GET /metrics", Some(TOKEN), "");
    for (series, value) in [
        ("gets_total{result=\"hit\"}", 2.0),
        ("gets_total{result=\"miss\"}", 1.0),
        ("hot_cache_hits_total", 2.0),
        ("commands_total{command=\"arithmetic\"}", 2.0),
        ("commands_total{command=\"delete\"}", 1.0),
        ("tenant_requests_total{tenant=\"shop\"}", 9.0),
        ("tenant_gets_total{tenant=\"shop\"}", 3.0),
    ] {
        assert_eq!(metric(&page, series), value, "{series}");
    }
}

#[test]
fn tenant_data_needs_the_token() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M -vv");
    let login = admin.create("shop", "8M");
    login.connect(&server).set("k", b"v");
    for token in [None, Some("wrong"), Some(&TOKEN[1..]), Some(&login.1)] {
        for request in
            ["GET /v1/tenants", "GET /v1/tenants/shop", "DELETE /v1/tenants/shop", "GET /v1/other"]
        {
            assert_eq!(admin.request(request, token, "").0, 401);
        }
        assert!(!admin.request("GET /metrics", token, "").1.contains("shop"));
    }
    let (_, page) = admin.request("GET /metrics", Some(TOKEN), "");
    assert_eq!(metric(&page, "tenant_items{tenant=\"shop\"}"), 1.0);
    assert!(!admin.call("GET /v1/tenants", Value::Null).to_string().contains(&login.1));
    admin.call("DELETE /v1/tenants/shop", Value::Null);
    let (_, page) = admin.request("GET /metrics", None, "");
    assert_eq!(metric(&page, "commands_total{command=\"set\"}"), 1.0);

    let log = server.whole_log();
    assert!(!log.contains(&login.1) && !log.contains(TOKEN));
    let store = std::fs::read(setup.path("store")).unwrap();
    assert!(memchr::memmem::find(&store, login.1.as_bytes()).is_none());
}

#[test]
fn a_bad_request_names_its_field_and_changes_nothing() {
    let setup = Setup::new();
    let (_server, admin) = setup.start_with_tenants("--device store:64M");
    admin.create("shop", "40M");
    let before = admin.call("GET /v1/tenants", Value::Null);
    let (create, update, issue) =
        ("POST /v1/tenants", "PATCH /v1/tenants/shop", "POST /v1/tenants/shop/credentials");
    for (request, body, status, field) in [
        (create, "", 400, "name"),
        (create, "{", 400, "body"),
        (create, "[]", 400, "body"),
        (create, &" ".repeat(70_000), 413, "body"),
        (create, r#"{"name": "a b", "quota": "1M"}"#, 400, "name"),
        (create, r#"{"name": "<b>", "quota": "1M"}"#, 400, "name"),
        (create, r#"{"name": 7, "quota": "1M"}"#, 400, "name"),
        (create, r#"{"name": "shop", "quota": "1M"}"#, 409, "name"),
        (create, r#"{"name": "a"}"#, 400, "quota"),
        (create, r#"{"name": "a", "quota": -1}"#, 400, "quota"),
        (create, r#"{"name": "a", "quota": "lots"}"#, 400, "quota"),
        (create, r#"{"name": "a", "quota": "9M"}"#, 409, "quota"),
        (create, r#"{"name": "a", "quota": 18446744073709551615}"#, 409, "quota"),
        (create, r#"{"name": "a", "quota": "1M", "quote": 1}"#, 400, "quote"),
        (update, r#"{"quota": "49M", "max_connections": 5}"#, 409, "quota"),
        (update, r#"{"quota": "1M", "max_connections": 0}"#, 400, "max_connections"),
        (update, r#"{"max_ops_per_second": 1.5}"#, 400, "max_ops_per_second"),
        (update, r#"{"name": "other"}"#, 400, "name"),
        (issue, r#"{"access": "root"}"#, 400, "access"),
        (issue, r#"{"certificate": "words"}"#, 400, "certificate"),
        ("PATCH /v1/tenants/absent", "{}", 404, "name"),
        ("POST /v1/tenants/absent/flush", "", 404, "name"),
        ("DELETE /v1/tenants/shop/credentials/9", "", 404, "id"),
    ] {
        let (found, answer) = admin.request(request, Some(TOKEN), body);
        let answer: Value = serde_json::from_str(&answer).unwrap();
        assert_eq!(
            (found, answer["field"].as_str()),
            (status, Some(field)),
            "{request} {body:.80}"
        );
    }
    assert_eq!(admin.call("GET /v1/tenants", Value::Null), before);
    // Exactly three quarters can be given out.
    admin.create("a", "8M");
}

#[test]
fn the_openapi_document_has_each_route_and_each_field() {
    let setup = Setup::new();
    let (_server, admin) = setup.start_with_tenants("--device store:64M");
    let document: Value =
        serde_json::from_str(&admin.request("GET /openapi.json", None, "").1).unwrap();
    let names = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    admin.create("shop", "1M");
    let (tenant, schemas) =
        (admin.call("GET /v1/tenants/shop", Value::Null), &document["components"]["schemas"]);
    assert_eq!(names(&tenant), names(&schemas["Tenant"]["properties"]));
    assert_eq!(
        names(&tenant["usage"]),
        names(&schemas["Tenant"]["properties"]["usage"]["properties"])
    );
    assert_eq!(names(&tenant["credentials"][0]), names(&schemas["Credential"]["properties"]));
    for (path, item) in document["paths"].as_object().unwrap() {
        for method in ["GET", "POST", "PATCH", "DELETE", "PUT"] {
            let path = path.replace("{name}", "absent").replace("{id}", "1");
            let (status, _) = admin.request(&format!("{method} {path}"), Some(TOKEN), "");
            assert_eq!(status == 405, item[method.to_lowercase()].is_null(), "{method} {path}");
        }
    }
}

#[test]
fn the_tenant_tool_does_what_the_api_does() {
    let setup = Setup::new();
    let (_server, admin) = setup.start_with_tenants("--device store:64M");
    let command = |arguments: &str| {
        format!("tenant {arguments} --admin {} --admin-token-file token", admin.url)
    };
    let run = |arguments: &str| setup.run(&command(arguments));
    assert!(
        run("create shop --quota 4M --max-connections 9").contains("username: shop\npassword: ")
    );
    assert!(
        run("resize shop --quota 6M --max-connections none --max-bytes-per-second 1K")
            .contains("max_bytes_per_second 1024")
    );
    let issued: Value = serde_json::from_str(&run("issue shop --access read-only --json")).unwrap();
    assert_eq!((&issued["id"], &issued["access"]), (&json!(2), &json!("read-only")));
    assert_eq!([run("revoke shop 1"), run("flush shop")], ["", ""]);
    let line = "shop: 0 B of 6.00 MiB, 0 items, 0 connections, max_bytes_per_second 1024\n";
    assert_eq!(run("show shop"), format!("{line}credential 2: read-only password\n"));
    assert_eq!(run("list"), format!("{line}quotas total 6.00 MiB of 48.00 MiB\n"));
    assert!(
        setup.refusal(&command("create big --quota 1G")).contains("quota: quotas may total 75%")
    );
    assert!(setup.refusal(&command("delete shop/credentials/2")).contains("no such tenant"));
    assert!(
        setup
            .refusal(&format!("tenant list --admin {}", admin.url))
            .contains("WINDROW_ADMIN_TOKEN")
    );
    run("delete shop");
    assert_eq!(run("list"), "quotas total 0 B of 48.00 MiB\n");
}
