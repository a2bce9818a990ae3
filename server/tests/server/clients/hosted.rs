//! Each way in which `docs/clients.md` says that a client reaches a tenant over TLS.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use windrow_testkit::skip;

use super::{PROGRAMS, SPYMEMCACHED, succeeds};
use crate::support::{
    Server, Setup, TLS, TREE, eventually, installed, make_certificates, output_of, python,
};

/// A stunnel that runs the shipped file. It is killed when dropped.
struct Tunnel(Child, String);

impl Tunnel {
    fn start(setup: &Setup, server: &Server, has_certificate: bool) -> Option<Self> {
        // The kernel never hands these ports out.
        let port =
            (23_000 + std::process::id() % 4000 * 2 + u32::from(has_certificate)).to_string();
        let text = (fs::read_to_string(format!("{TREE}/deploy/stunnel.conf")).unwrap())
            .replace("11212", &port)
            .replace("cache.example.com:11211", &server.address().to_string())
            .replace("cache.example.com", "localhost")
            .replace("= client.", "= alice.");
        let end = if has_certificate { text.len() } else { text.find("cert =").unwrap() };
        fs::write(setup.path(&port), &text[..end]).unwrap();
        let mut stunnel = installed("stunnel")?;
        stunnel.arg(&port).current_dir(setup.path("")).stderr(Stdio::null());
        let tunnel = Self(stunnel.spawn().unwrap(), port);
        eventually("stunnel listens", || {
            TcpStream::connect(format!("127.0.0.1:{}", tunnel.1)).is_ok()
        });
        Some(tunnel)
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn each_client_reaches_a_tenant_as_the_manual_says() {
    reach_with_each();
}

/// Returns none if a tool is missing.
fn reach_with_each() -> Option<()> {
    let setup = Setup::new();
    make_certificates(&setup)?;
    let flags = format!("--device store:64M {TLS},ssl_ca_cert=ca.pem,ssl_verify_mode=1");
    let (server, admin) = setup.start_with_tenants(&flags);
    let tool = |arguments: &str| {
        let admin = format!("--admin {} --admin-token-file token --ca-cert ca.pem", admin.url);
        setup.run(&format!("tenant {arguments} {admin}"))
    };
    let created = tool("create shop --quota 32M");
    let (password, port) =
        (created.split_whitespace().last()?, server.address().port().to_string());
    tool("issue shop --certificate alice.pem");
    let (certified, anonymous) =
        (Tunnel::start(&setup, &server, true)?, Tunnel::start(&setup, &server, false)?);
    let run = |command: &mut Command| {
        tool("flush shop");
        output_of(command.current_dir(setup.path("")))
    };

    run(python("django, pylibmc", "hosted.py")?.args([
        &port,
        &certified.1,
        &anonymous.1,
        password,
    ]));
    let has_libraries = succeeds(installed("ruby")?.args(["-e", "require 'dalli'"]))
        && succeeds(installed("php")?.args(["--ri", "memcached"]))
        && Path::new(SPYMEMCACHED).exists();
    if !has_libraries {
        skip("ruby-dalli, php-memcached or libspymemcached-java is not installed");
        return None;
    }
    run(installed("ruby")?.arg(format!("{PROGRAMS}/hosted.rb")).args([&port, password]));
    let program = format!("{PROGRAMS}/WithSpymemcached.java");
    // The program checks its tenant's counters, so each run has a tenant of its own.
    let created = tool("create blog --quota 8M");
    let by_sasl = [&anonymous.1, "binary", "blog", created.split_whitespace().last()?];
    for arguments in [&[&certified.1, "text"][..], &by_sasl] {
        installed("javac")?;
        run(installed("java")?.args(["-cp", SPYMEMCACHED, &program]).args(arguments));
    }
    run(python("meta_memcache", "with_meta_memcache.py")?.arg(&certified.1));
    let login =
        format!("memcached.sess_sasl_username=shop memcached.sess_sasl_password={password}");
    for (visits, port, login) in [("1", &certified.1, ""), ("2", &anonymous.1, &login)] {
        let settings =
            format!("session.save_handler=memcached session.save_path=127.0.0.1:{port} {login}");
        let mut php = installed("php")?;
        php.args(settings.split_whitespace().flat_map(|setting| ["-d", setting]));
        assert_eq!(output_of(php.arg(format!("{PROGRAMS}/session.php"))), visits);
    }
    Some(())
}
