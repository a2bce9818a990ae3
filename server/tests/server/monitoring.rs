//! The metrics that alerts need, and the rules and the Grafana dashboard in `deploy/monitoring`.

use std::fs::{self, File};
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::admin::metric;
use crate::support::{Setup, TLS, TOKEN, TREE, installed, make_certificates, output_of};

fn shipped(name: &str) -> String {
    format!("{TREE}/deploy/monitoring/{name}")
}

#[test]
fn errors_refusals_flushes_and_a_tenants_latency_are_counted() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M -c 1 --durability always");
    let mut client = admin.create("shop", "64K").connect(&server);
    client.converse("set k 0 0 1|v|incr k 1|nonsense|");
    assert!(client.store("set large 0 0", &[0; 100_000]).starts_with("SERVER_ERROR out of memory"));
    assert_eq!(server.client().line(), "ERROR Too many open connections");
    let (_, page) = admin.request("GET /metrics", Some(TOKEN), "");
    for (series, value) in [
        (r#"errors_total{cause="request"}"#, 2.0),
        (r#"errors_total{cause="server"}"#, 1.0),
        ("rejected_connections_total", 1.0),
        ("connections_limit", 1.0),
        (concat!(r#"build_info{version=""#, env!("CARGO_PKG_VERSION"), r#""}"#), 1.0),
    ] {
        assert_eq!(metric(&page, series), value, "{series}");
    }
    assert!(metric(&page, r#"tenant_request_seconds_count{tenant="shop"}"#) >= 3.0);
    assert!(metric(&page, "device_flush_seconds_count") * metric(&page, "cpu_seconds_total") > 0.0);
}

#[test]
fn promtool_accepts_the_metrics_and_the_shipped_files_use_only_those() {
    let (setup, Some(mut promtool), Some(mut curl)) =
        (Setup::new(), installed("promtool"), installed("curl"))
    else {
        return;
    };
    let Some(()) = make_certificates(&setup) else { return };
    fs::write(setup.path("list"), "127.0.0.1:1\n").unwrap();
    let flags = format!("--device store:64M {TLS} --cluster list --cluster-secret token");
    let (_server, admin) = setup.start_with_tenants(&flags);
    let url = admin.url.replace("127.0.0.1", "localhost");
    setup.run(&format!(
        "tenant create shop --quota 1M --admin {url} --admin-token-file token --ca-cert ca.pem"
    ));
    curl.args(["-sS", "--noproxy", "*", "--cacert", "ca.pem", "--oauth2-bearer", TOKEN]);
    let page = output_of(curl.arg(format!("{url}/metrics")).current_dir(setup.path("")));
    fs::write(setup.path("page"), &page).unwrap();
    output_of(promtool.args(["check", "metrics"]).stdin(File::open(setup.path("page")).unwrap()));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let days_left = (metric(&page, "certificate_expiry_timestamp_seconds") - now) / 86400.0;
    assert_eq!(days_left.round(), 2.0);

    let texts =
        ["alerts.yml", "grafana.json"].map(|name| fs::read_to_string(shipped(name)).unwrap());
    let words = texts
        .iter()
        .flat_map(|text| text.split(|char: char| !char.is_alphanumeric() && char != '_'));
    // Only a real drive has a health log.
    for name in
        words.filter(|word| word.starts_with("windrow_") && !word.starts_with("windrow_drive_"))
    {
        assert!(page.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "{name}");
    }
}

#[test]
fn each_alert_fires_when_it_should_and_each_panels_query_parses() {
    let Some(mut promtool) = installed("promtool") else { return };
    output_of(promtool.args(["test", "rules", &shipped("alerts.test.yml")]));

    let dashboard: Value =
        serde_json::from_slice(&fs::read(shipped("grafana.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let rule = |target: &Value| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        json!({ "record": "panel", "expr": query })
    };
    let rules: Value =
        panels.flat_map(|panel| panel["targets"].as_array().unwrap()).map(rule).collect();
    let (setup, groups) =
        (Setup::new(), json!({ "groups": [{ "name": "panels", "rules": rules }] }));
    fs::write(setup.path("rules"), groups.to_string()).unwrap();
    let mut promtool = installed("promtool").unwrap();
    output_of(promtool.args(["check", "rules", "--lint=none"]).arg(setup.path("rules")));
}
