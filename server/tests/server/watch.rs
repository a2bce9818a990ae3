//! `watch`, beside memcached's.

use crate::support::{Client, Memcached, PATHS, Server, Setup, eventually};

fn watch(mut client: Client, topics: &str) -> Client {
    assert_eq!(client.ask(&format!("watch {topics}")), "OK");
    client
}

/// The next line, without the fields that differ from run to run.
fn event(watcher: &mut Client) -> String {
    let bytes = std::iter::repeat_with(|| watcher.bytes(1)[0]).take_while(|&byte| byte != b'\n');
    let line = String::from_utf8(bytes.collect()).unwrap();
    let varies =
        |word: &&str| ["ts=", "gid=", "cfd=", "la="].iter().any(|name| word.starts_with(name));
    Vec::from_iter(line.split(' ').filter(|word| !varies(word))).join(" ")
}

#[test]
fn a_watcher_gets_the_lines_of_its_topics_from_every_core() {
    for path in PATHS {
        let server = Server::fresh(&format!("{path} -t 2"));
        let [mut fetches, mut changes] =
            ["", "mutations deletions"].map(|topics| watch(server.client(), topics));
        fetches.send("set ignored 0 0 1\r\nv\r\n");
        let mut client = server.client();
        client.converse(
            "set a/b 0 100 2|10|add a/b 0 0 1|v|incr a/b 1|get a/b ignored|delete none|md a/b|",
        );
        client.set("large", &[0; 100_000]);
        client.get("large");
        for line in [
            "key=a%2Fb status=found clsid=1 size=2",
            "key=ignored status=not_found clsid=0 size=0",
            "key=large status=found clsid=1 size=100000",
        ] {
            assert_eq!(event(&mut fetches), format!("type=item_get {line}"));
        }
        let lines: Vec<_> =
            (0..5).map(|_| event(&mut changes).replace("ttl=99", "ttl=100")).collect();
        assert_eq!(
            lines,
            [
                "type=item_store key=a%2Fb status=stored cmd=set ttl=100 clsid=1 size=2",
                "type=item_store key=a%2Fb status=not_stored cmd=add ttl=0 clsid=0 size=0",
                "type=item_store key=a%2Fb status=stored cmd=incr ttl=100 clsid=1 size=2",
                "type=deleted key=a%2Fb cmd=md clsid=1 size=2",
                "type=item_store key=large status=stored cmd=set ttl=0 clsid=1 size=100000",
            ]
        );
    }
}

#[test]
fn the_lines_are_memcacheds() {
    let Some(memcached) = Memcached::start() else { return };
    let server = Server::fresh("");
    let [theirs, ours] = [memcached.address(), server.address()].map(|address| {
        let mut watcher = watch(Client::connect(address), "fetchers mutations");
        Client::connect(address).converse("set a:b 0 0 1|v|get a:b other|");
        let mut lines: Vec<_> = (0..3).map(|_| event(&mut watcher)).collect();
        lines.retain(|line| line.contains("status=stored") || line.contains("status=found"));
        lines
    });
    assert_eq!((ours.len(), ours), (2, theirs));
}

#[test]
fn evictions_name_their_keys_in_an_encrypted_store_too() {
    for flags in ["", "--key-file key --compress"] {
        let setup = Setup::new();
        setup.write_key("key", '5');
        let server = setup.start(&format!("--device store:16M {flags}"));
        let (mut watcher, mut client) = (watch(server.client(), "evictions"), server.client());
        let value = [crate::support::noise(1, 20_000), vec![0; 10_000]].concat();
        (0..1000).for_each(|key| client.set(&format!("k{key}"), &value));
        for _ in 0..20 {
            let line = event(&mut watcher);
            let key = line.strip_prefix("type=eviction key=k");
            let key = key.and_then(|rest| rest.strip_suffix(" fetch=no ttl=-1 clsid=1 size=30000"));
            assert_eq!(client.get(&format!("k{}", key.expect(&line))), None);
        }
    }
}

#[test]
fn a_watcher_that_does_not_read_holds_nobody_up_and_is_told_what_it_missed() {
    let server = Server::fresh("");
    let (mut watcher, mut client) = (watch(server.client(), "fetchers"), server.client());
    let gets = format!("get{}|", format!(" {}", "k".repeat(250)).repeat(1000));
    (0..60).for_each(|_| assert_eq!(client.converse(&gets), "END|"));
    let (mut told, mut skipped) = (0, 0);
    while told + skipped < 60_000 {
        match event(&mut watcher).strip_prefix("skipped=") {
            Some(count) => skipped += count.parse::<u32>().unwrap(),
            None => told += 1,
        }
    }
    assert!(skipped > 0 && told + skipped == 60_000);
    server.check_peak_memory(64);
}

#[test]
fn watchers_are_limited_and_outlast_the_idle_timeout_and_an_upgrade() {
    assert_eq!(
        Server::fresh("-W").client().ask("watch"),
        "CLIENT_ERROR watch commands not allowed"
    );
    let mut server = Server::fresh("-o idle_timeout=1");
    let mut watchers: Vec<_> = (0..20).map(|_| watch(server.client(), "")).collect();
    let mut late = server.client();
    assert_eq!(
        late.converse("watch|watch all|"),
        "WATCHER_TOO_MANY log watcher limit reached|ERROR|"
    );
    assert!(late.rest().is_empty());
    watchers.truncate(1);
    eventually("the others have left", || server.client().stat("log_watchers") == 1);
    for key in ["before", "after"] {
        server.client().get(key);
        server.upgrade();
        assert!(event(&mut watchers[0]).contains(key));
    }
}

#[test]
fn a_tenant_watches_only_its_own_keys_until_its_login_is_revoked() {
    let setup = Setup::new();
    let (server, admin) = setup.start_with_tenants("--device store:64M");
    assert_eq!(server.client().ask("watch"), "CLIENT_ERROR unauthenticated");
    let [shop, blog] = ["shop", "blog"].map(|name| admin.create(name, "1M"));
    let mut watchers: Vec<_> = (0..4).map(|_| watch(shop.connect(&server), "")).collect();
    assert!(shop.connect(&server).ask("watch").starts_with("WATCHER_TOO_MANY"));
    let (mut evictions, mut client) =
        (watch(blog.connect(&server), "evictions"), blog.connect(&server));
    client.get("theirs");
    (0..50).for_each(|key| client.set(&key.to_string(), &[0; 30_000]));
    let mut untold = client.stat("evictions");
    assert!(untold > 10);
    while untold > 0 {
        untold -= event(&mut evictions)
            .strip_prefix("type=evictions count=")
            .unwrap()
            .parse::<u64>()
            .unwrap();
    }
    shop.connect(&server).get("ours");
    assert!(event(&mut watchers[0]).contains("key=ours"));
    admin.call("DELETE /v1/tenants/shop/credentials/1", serde_json::Value::Null);
    assert!(watchers[0].rest().is_empty());
}
