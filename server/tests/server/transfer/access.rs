//! Reaching servers through logins, TLS and Unix sockets.

use std::io::Write;

use super::items::{self, COUNT};
use super::{check, fails, windrow};
use crate::support::{Memcached, Server, Setup, TLS, make_certificates};

#[test]
fn each_server_has_its_own_login() {
    let (setup, mut users) = (Setup::new(), tempfile::NamedTempFile::new().unwrap());
    users.write_all(b"ann:secret\n").unwrap();
    // memcached may run as another user.
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
    users.as_file().set_permissions(readable).unwrap();
    let Some(memcached) = Memcached::with(&format!("-Y {}", users.path().display())) else {
        return;
    };
    let mut client = memcached.client();
    client.set("auth", b"ann secret");
    let stored_at = items::store(&mut client);
    let (target, admin) = setup.start_with_tenants("--device store:64M");
    let (shop, other) = (admin.create("shop", "16M"), admin.create("other", "8M"));
    std::fs::write(setup.path("login"), format!("\u{feff}{}:{}\r\n", shop.0, shop.1)).unwrap();

    let import = format!("import {} --to {}", memcached.address(), target.address());
    fails(&import, "it wants a login; give NAME:PASSWORD in WINDROW_TO_LOGIN");
    let mut command = setup.command(&format!("{import} --to-login login"));
    for (login, status, text) in [
        ("ann:wrong", 1, "refused the login"),
        ("secret", 1, "WINDROW_FROM_LOGIN must hold one line"),
        ("ann:secret", 0, &format!(" {COUNT} copied")),
    ] {
        check(command.env("WINDROW_FROM_LOGIN", login), b"", status, text);
    }
    items::verify(&mut shop.connect(&target), stored_at);
    let mut dump = windrow(&format!("dump {}", target.address()));
    check(dump.env("WINDROW_FROM_LOGIN", format!("{}:{}", other.0, other.1)), b"", 0, " 0 copied");
}

#[test]
fn a_login_that_is_not_wanted_is_not_stored() {
    let (source, target) = (Server::fresh(""), Server::fresh(""));
    let mut import = windrow(&format!("import {} --to {}", source.address(), target.address()));
    check(import.env("WINDROW_FROM_LOGIN", "a:b").env("WINDROW_TO_LOGIN", "a:b"), b"", 0, " 0 cop");
    assert_eq!([source, target].map(|server| server.client().stat("curr_items")), [0, 0]);
}

#[test]
fn items_pass_through_tls_and_a_unix_socket() {
    let setup = Setup::new();
    let Some(()) = make_certificates(&setup) else { return };
    let identity = ["alice.pem", "alice.key"].map(|name| std::fs::read(setup.path(name)).unwrap());
    std::fs::write(setup.path("identity"), identity.concat()).unwrap();
    let secure =
        setup.start(&format!("--device a:64M {TLS},ssl_ca_cert=ca.pem,ssl_verify_mode=2 -c 16"));
    let mut local = Server::launch(setup.command("--device b:64M -s socket"));
    local.await_log("ready after");
    let (first, last) = (Server::fresh(""), Server::fresh(""));
    let stored_at = items::store(&mut first.client());

    let (tls, all) = (format!("tls://{}", secure.address()), format!(" {COUNT} copied"));
    let trusted = "--ca-cert ca.pem --client-cert identity";
    for (arguments, status, text) in [
        (format!("dump {tls} --ca-cert stranger.pem"), 1, "check --ca-cert"),
        (format!("dump {tls} --ca-cert ca.pem"), 1, "--client-cert"),
        (
            format!("dump {tls} --ca-cert ca.pem --client-cert alice.pem"),
            1,
            "no unencrypted private key",
        ),
        (format!("dump {}", secure.address()), 1, "tls://"),
        ("dump ./absent".to_owned(), 1, "the source, ./absent: cannot connect"),
        (format!("import {} --to {tls} {trusted}", first.address()), 0, &all),
        (format!("import {tls} --to ./socket {trusted}"), 0, &all),
        (format!("import ./socket --to {}", last.address()), 0, &all),
    ] {
        check(&mut setup.command(&arguments), b"", status, text);
    }
    items::verify(&mut last.client(), stored_at);
}
