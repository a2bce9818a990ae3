//! Real client libraries. Each has a program in `tests/clients`, which checks a round of commands.

mod hosted;

use std::path::Path;
use std::process::Command;

use windrow_testkit::skip;

use crate::support::{PATHS, Server, installed};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

const SPYMEMCACHED: &str = "/usr/share/java/spymemcached.jar";

#[test]
fn pymemcache() {
    python("pymemcache");
}

#[test]
fn python_binary_memcached() {
    python("bmemcached");
}

#[test]
fn meta_memcache() {
    python("meta_memcache");
}

#[test]
fn php_in_text() {
    php("text");
}

#[test]
fn php_in_binary() {
    php("binary");
}

#[test]
fn spymemcached_in_text() {
    spymemcached("text");
}

#[test]
fn spymemcached_in_binary() {
    spymemcached("binary");
}

#[test]
fn dalli() {
    let Some(mut ruby) = installed("ruby") else { return };
    if !succeeds(ruby.args(["-e", "require 'dalli'"])) {
        return skip("ruby-dalli is not installed");
    }
    run(ruby.get_program().as_ref(), &["with_dalli.rb"], None);
}

fn python(module: &str) {
    let Some(python) = crate::support::python(module, &format!("with_{module}.py")) else { return };
    let arguments: Vec<_> = python.get_args().map(|argument| argument.to_str().unwrap()).collect();
    run(python.get_program().as_ref(), &arguments, None);
}

fn php(protocol: &str) {
    let Some(mut php) = installed("php") else { return };
    if !succeeds(php.args(["--ri", "memcached"])) {
        return skip("php-memcached is not installed");
    }
    run(php.get_program().as_ref(), &["with_memcached.php"], Some(protocol));
}

fn spymemcached(protocol: &str) {
    // Java runs a source file only where there is a compiler.
    let Some(java) = installed("javac").and_then(|_| installed("java")) else { return };
    if !Path::new(SPYMEMCACHED).exists() {
        return skip("libspymemcached-java is not installed");
    }
    let arguments = ["-cp", SPYMEMCACHED, "WithSpymemcached.java"];
    run(java.get_program().as_ref(), &arguments, Some(protocol));
}

fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

fn run(interpreter: &Path, arguments: &[&str], mode: Option<&str>) {
    for paths in PATHS {
        let server = Server::fresh(paths);
        let mut program = Command::new(interpreter);
        program.current_dir(PROGRAMS).args(arguments);
        program.arg(server.address().port().to_string()).args(mode);
        let output = program.output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "with {paths}:\n{said}");
        // Each program stores this last, which proves that it ran to its end on this server.
        assert_eq!(server.client().get("finished").as_deref(), Some(&b"yes"[..]), "{said}");
    }
}
