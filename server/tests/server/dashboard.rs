//! The dashboard in a browser, and the history behind it.

use serde_json::{Value, json};

use crate::support::{Admin, Setup, TOKEN, WINDROW, eventually, installed, output_of, python};

fn browse(group: &str) {
    let (Some(_), Some(mut python)) =
        (installed("chromedriver"), python("selenium", "dashboard.py"))
    else {
        return;
    };
    output_of(python.arg(WINDROW).arg(Setup::new().path("")).arg(group));
}

#[test]
fn a_browser_shows_the_traffic() {
    browse("traffic");
}

#[test]
fn a_browser_shows_outages() {
    browse("outages");
}

fn history(admin: &Admin, seconds: u32, token: Option<&str>) -> Value {
    let (status, body) = admin.request(&format!("GET /history?seconds={seconds}"), token, "");
    assert_eq!(status, 200, "{body}");
    serde_json::from_str(&body).unwrap()
}

/// The sum over all periods of what `pointer` names in each.
fn sum(history: &Value, pointer: &str) -> u64 {
    let periods = history["periods"].as_array().unwrap();
    periods.iter().filter_map(|period| period.pointer(pointer)?.as_u64()).sum()
}

#[test]
fn the_history_names_tenants_and_keys_only_to_their_tokens() {
    let setup = Setup::new();
    std::fs::write(setup.path("reader"), "a-token-that-reads").unwrap();
    let (server, admin) = setup.start_with_tenants("--device store:64M --read-token-file reader");
    admin.create("shop", "8M").connect(&server).converse(&"get secret-key|".repeat(40));
    eventually("the gets are there", || {
        sum(&history(&admin, 300, Some(TOKEN)), "/keys/0/requests") == 40
    });
    let shown = |token| {
        let text = history(&admin, 3600, token).to_string();
        (text.contains("shop"), text.contains("secret-key"))
    };
    let tokens = [None, Some("a-token-that-reads"), Some(TOKEN)];
    assert_eq!(tokens.map(shown), [(false, false), (true, false), (true, true)]);
    assert_eq!(tokens.map(|token| admin.request("GET /v1/keys", token, "").0), [401, 403, 200]);
    let keys = admin.call("GET /v1/keys", Value::Null);
    assert_eq!(keys["busiest"], json!([{ "tenant": "shop", "key": "secret-key", "requests": 40 }]));
    assert_eq!(admin.request("GET /history", Some("wrong"), "").0, 401);
    for seconds in ["0", "86401", "day"] {
        assert_eq!(admin.request(&format!("GET /history?seconds={seconds}"), None, "").0, 400);
    }
    let document: Value =
        serde_json::from_str(&admin.request("GET /openapi.json", None, "").1).unwrap();
    let names = |object: &Value| Vec::from_iter(object.as_object().unwrap().keys().cloned());
    let all = history(&admin, 300, None);
    for (schema, object) in [("History", &all), ("Period", &all["periods"][0]), ("Keys", &keys)] {
        assert_eq!(names(object), names(&document["components"]["schemas"][schema]["properties"]));
    }
    server.stop();
    assert!(!setup.holds("store", "secret-key"));
}

#[test]
fn the_history_outlasts_a_flush_a_stop_an_upgrade_and_a_crash() {
    let (setup, flags) = (Setup::new(), "--device store:64M --admin 127.0.0.1:0");
    let await_totals = |admin: &Admin, starts, gets| {
        eventually("each range has the starts and the gets", || {
            [300, 3600, 86_400].into_iter().all(|seconds| {
                let history = history(admin, seconds, None);
                (sum(&history, "/starts"), sum(&history, "/counts/1")) == (starts, gets)
            })
        })
    };
    let mut server = setup.start(flags);
    server.client().converse("get a b c|");
    await_totals(&Admin::of(&mut server), 1, 3);
    assert_eq!(server.client().ask("flush_all"), "OK");
    server.stop();

    let mut server = setup.start(flags);
    let admin = Admin::of(&mut server);
    server.client().converse("get a b|");
    await_totals(&admin, 2, 5);
    server.upgrade();
    await_totals(&admin, 3, 5);
    let mut client = server.client();
    assert_eq!(
        (client.stat("curr_items"), client.converse("lru_crawler mgdump all|")),
        (0, "EN|".into())
    );
    server.kill();

    let mut server = setup.start(flags);
    let admin = Admin::of(&mut server);
    eventually("the history is back", || sum(&history(&admin, 300, None), "/counts/1") == 5);
}
