//! The busiest keys, the largest values, prefixes, the causes of misses, and other sizes of flash.

use serde_json::Value;

use crate::admin::metric;
use crate::support::{Admin, Client, Server, Setup, eventually, noise, packet};

fn causes(client: &mut Client) -> [u64; 5] {
    ["never_stored", "expired", "evicted", "deleted", "flushed"]
        .map(|cause| client.stat(&format!("get_{cause}")))
}

#[test]
fn the_busiest_keys_and_the_largest_values_come_first_as_text() {
    let server = Server::fresh("");
    let mut client = server.client();
    client.set("small", b"1");
    client.set("large", &noise(1, 300_000));
    client.converse(
        "get small small small|incr small 1|touch small 0|delete gone|gat 0 gone|mg gone|",
    );
    // The key is `a b`, a line end, and `%é`.
    client.converse("ms YSBiDQolw6k= 2 b|vv|mg YSBiDQolw6k= b|");
    assert_eq!(
        client.converse("stats hotkeys|stats bigkeys|"),
        "STAT small 6|STAT gone 3|STAT a%20b%0D%0A%25%C3%A9 2|STAT large 1|END|\
         STAT large 300000|STAT a%20b%0D%0A%25%C3%A9 2|STAT small 1|END|"
    );
    let mut binary = server.client();
    binary.send(packet(0x10, 0, 0, [b"", b"hotkeys", b""]));
    assert_eq!(&binary.packet()[24..], b"small6");
    client.converse("set large 0 0 3|vvv|add large 0 0 1|v|delete small|md YSBiDQolw6k= b|");
    assert_eq!(
        client.converse("stats bigkeys|flush_all|stats bigkeys|"),
        "STAT large 3|END|OK|END|"
    );
    assert_eq!(client.converse("stats reset|stats hotkeys|"), "RESET|END|");
}

#[test]
fn a_busy_key_and_one_large_value_stand_out_in_a_flood() {
    let server = Server::fresh("");
    let mut client = server.client();
    for round in 0..300 {
        let keys =
            (0..1000).map(|n| if n % 50 == 0 { " busy".into() } else { format!(" {round}:{n}") });
        let sets = (0..10).map(|n| format!("set {round}:{n} 0 0 1 noreply|v|"));
        let large = if round == 250 { "set large 0 0 2|vv|" } else { "" };
        client.converse(&format!(
            "get{}|{}{large}",
            String::from_iter(keys),
            String::from_iter(sets)
        ));
    }
    let listing = client.converse("stats hotkeys|");
    let count =
        listing.strip_prefix("STAT busy ").and_then(|rest| rest.split('|').next()?.parse().ok());
    assert!(count.is_some_and(|count| (1000..20_000).contains(&count)), "{listing}");
    assert_eq!(listing.matches("STAT").count(), 100);
    assert!(client.converse("stats bigkeys|").starts_with("STAT large 2|"));
}

#[test]
fn prefixes_are_counted_while_detail_is_on() {
    let server = Server::fresh("");
    let mut client = server.client();
    assert_eq!(client.converse("get a:0|stats detail on|"), "END|OK|");
    client
        .converse("set a:1:x 0 0 1|v|get a:1:x a:2 b:1 plain|delete b:1|stats detail off|get b:1|");
    let lines = "PREFIX a get 2 hit 1 set 1 del 0|PREFIX b get 1 hit 0 set 0 del 1|END|";
    assert_eq!(client.converse("stats detail dump|"), lines);
    assert_eq!(client.ask("stats detail"), "CLIENT_ERROR usage: stats detail on|off|dump");
    let mut binary = server.client();
    binary.send(packet(0x10, 0, 0, [b"", b"detail dump", b""]));
    assert_eq!(
        binary.packet()[24..],
        *format!("detailed{}", lines.replace('|', "\r\n")).as_bytes()
    );

    let server = Server::fresh("-D /");
    let replies = server.client().converse("get a:b/c|stats detail dump|stats settings|");
    assert!(replies.starts_with("END|PREFIX a:b get 1 hit 0 set 0 del 0|END|"), "{replies}");
    assert!(replies.contains("STAT stat_key_prefix /|STAT detail_enabled yes|"));
}

#[test]
fn no_key_is_shown_under_dash_x() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M -X -D :");
    let mut client = admin.create("shop", "8M").connect(&server);
    client.set("secret:key", b"v");
    for (request, name) in [
        ("stats hotkeys", "stats hotkeys"),
        ("stats bigkeys", "stats bigkeys"),
        ("stats detail dump", "stats detail"),
        ("watch", "watch commands"),
    ] {
        assert_eq!(client.ask(request), format!("CLIENT_ERROR {name} not allowed"));
    }
    assert_eq!(admin.request("GET /v1/keys", Some(crate::support::TOKEN), "").0, 403);
    let history = || admin.call("GET /history", Value::Null).to_string();
    eventually("the set is in the history", || history().contains("shop"));
    assert!(!history().contains("secret"));
}

#[test]
fn a_tenant_sees_only_its_own_traffic_and_none_of_a_deleted_ones() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    let [mut shop, mut blog] =
        ["shop", "blog"].map(|name| admin.create(name, "1M").connect(&server));
    let all = "stats hotkeys|stats bigkeys|stats detail dump|";
    shop.converse("stats detail on|set a:1 0 0 1|v|");
    blog.converse("get b:1|stats reset|get b:2|");
    assert_eq!(
        shop.converse(all),
        "STAT a:1 1|END|STAT a:1 1|END|PREFIX a get 0 hit 0 set 1 del 0|END|"
    );
    assert_eq!(blog.converse(all), "STAT b:2 1|END|END|END|");

    let mut keys = 0..;
    eventually("the first item is evicted at an age", || {
        keys.by_ref().take(10).for_each(|key| blog.set(&key.to_string(), &[0; 30_000]));
        std::thread::sleep(std::time::Duration::from_millis(500));
        blog.stat("evicted_age") > 0
    });
    admin.call("POST /v1/tenants/shop/flush", Value::Null);
    assert_eq!((blog.get("0"), shop.get("a:1")), (None, None));
    assert_eq!([causes(&mut blog), causes(&mut shop)], [[1, 0, 1, 0, 0], [0, 0, 0, 0, 1]]);

    admin.call("DELETE /v1/tenants/shop", Value::Null);
    assert!(!admin.call("GET /v1/keys", Value::Null).to_string().contains("a:1"));
    let mut heir = admin.create("shop", "1M").connect(&server);
    assert_eq!(heir.converse(&format!("{all}get a:1|")), "END|END|END|END|");
    assert_eq!(causes(&mut heir), [1, 0, 0, 0, 0]);
}

#[test]
fn each_miss_has_its_cause() {
    let setup = Setup::new();
    let mut server = setup.start("--device store:16M --admin 127.0.0.1:0");
    let (admin, mut client) = (Admin::of(&mut server), server.client());
    client.converse("set flushed 0 0 1|v|flush_all|set deleted 0 0 1|v|delete deleted|");
    client
        .converse("set evicted 0 0 1|v|set expired 0 -1 1|v|set touched 0 0 1|v|touch touched -1|");
    client.converse("set timed 0 1 1|v|");
    eventually("it expires", || client.get("timed").is_none());
    (0..1000).for_each(|key| client.set(&key.to_string(), &[0; 30_000]));
    client.converse("get never expired touched|mg evicted v|gat 0 deleted flushed|touch other 0|");
    assert_eq!(causes(&mut client), [1, 3, 1, 1, 1]);
    let (_, page) = admin.request("GET /metrics", None, "");
    assert_eq!(metric(&page, "misses_total{cause=\"expired\"}"), 3.0);
    assert!(metric(&page, "evicted_age_seconds_count") > 400.0);
    assert!(metric(&page, "evicted_age_seconds_sum") > 0.0);
}

#[test]
fn the_estimates_are_near_the_hit_ratios_of_other_sizes() {
    let run = |mib: u32| {
        let setup = Setup::new();
        let server = setup.start(&format!("--device store:{mib}M --durability shutdown"));
        let (mut client, mut random) = (server.client(), fastrand::Rng::with_seed(1));
        for _ in 0..12_000 {
            let key = ((random.f64().powi(3) * 6000.0) as u32).to_string();
            if client.get(&key).is_none() {
                client.set(&key, &[0; 20_000]);
            }
        }
        let stats = client.stats();
        let number = |name: &str| stats[name].parse::<f64>().unwrap();
        (
            number("get_hits") / number("cmd_get"),
            ["half", "2x"].map(|size| number(&format!("hit_ratio_{size}"))),
        )
    };
    let [(small, [_, doubled]), (large, [halved, _])] = [24, 48].map(run);
    assert!(large > small + 0.06, "{small} {large}");
    assert!(
        (doubled - large).abs() < 0.03 && (halved - small).abs() < 0.03,
        "{small} {large} {halved} {doubled}"
    );
}
