//! The package, unpacked into a folder and never installed.

use std::process::Command;

use super::{SOURCE, build_package};
use crate::support::{Server, Setup, installed, output_of};

#[test]
fn the_package_is_whole_and_serves_with_its_own_flags() {
    let setup = Setup::new();
    let Some(package) = build_package(&setup) else { return };
    let dpkg = |action| {
        let mut command = Command::new("dpkg-deb");
        command.arg(action).arg(&package);
        command
    };
    output_of(dpkg("--raw-extract").arg(setup.path("root")));

    let field = |name| output_of(dpkg("--field").arg(name));
    assert_eq!(field("Version").trim(), env!("CARGO_PKG_VERSION"));
    let depends = field("Depends");
    assert!(depends.contains("libc6 (>= "), "{depends}");
    assert_eq!(depends.contains("libnuma1"), cfg!(feature = "spdk"), "{depends}");
    for entry in output_of(&mut dpkg("--contents")).lines() {
        let modes = ["drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx"];
        assert!(
            modes.iter().any(|mode| entry.starts_with(&format!("{mode} root/root"))),
            "{entry}"
        );
    }
    assert_eq!(shell(&setup, "cat DEBIAN/conffiles"), "/etc/windrow.conf\n");
    shell(&setup, "md5sum --quiet --check DEBIAN/md5sums");
    shell(&setup, "grep -q '^rustls v.*: .*Apache-2.0' usr/share/doc/windrow/libraries");
    shell(&setup, "test -f usr/share/doc/windrow/deploy/monitoring/alerts.yml");

    check_manual(&setup);
    check_completions(&setup);
    check_unit(&setup);
    check_serving(&setup);
}

#[test]
fn hw_setup_explains_mistakes_in_its_arguments() {
    for (arguments, cause) in [
        ("", "name a command"),
        ("bind", "name a command"),
        ("setup -n", "name the drives"),
        ("setup -n --force", "there is no option --force"),
        ("setup -n --user", "--user needs a value"),
        ("setup -n --threads=many", "--threads takes a whole number"),
        ("setup -n --huge-pages 0", "--huge-pages takes a whole number"),
        ("setup -n --kernel --threads 2 ff:1f.7", "--kernel needs no huge pages"),
        ("undo -n --kernel", "--kernel goes only with setup"),
        ("list nvme0", "list takes no drive"),
    ] {
        let mut tool = Command::new(format!("{SOURCE}/hw-setup/windrow-hw-setup"));
        let output = tool.args(arguments.split_whitespace()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{arguments}: {message}");
        assert!(message.contains(cause) && message.contains("--help"), "{arguments}: {message}");
    }
}

/// Runs a script in the unpacked package.
fn shell(setup: &Setup, script: &str) -> String {
    output_of(Command::new("bash").args(["-ec", script]).current_dir(setup.path("root")))
}

fn check_manual(setup: &Setup) {
    let page = |name| shell(setup, &format!("zcat usr/share/man/{name}.gz")).replace(r"\-", "-");
    assert!(page("man1/windrow.1").contains("--durability"));
    assert!(page("man1/windrow-format.1").contains("--force"));
    assert!(page("man5/windrow.conf.5").contains("/etc/windrow.conf"));

    // These are written by hand, so they could fall behind the tool.
    let help = shell(setup, "usr/sbin/windrow-hw-setup --help");
    let options = help.split_whitespace().filter_map(|word| word.strip_prefix("--"));
    let options: Vec<_> = options.filter(|&option| option != "help").collect();
    assert!(options.contains(&"huge-pages"), "{help}");
    let completions = COMPLETIONS.map(|file| file.replace("windrow", "windrow-hw-setup"));
    let completions = completions.map(|file| shell(setup, &format!("cat usr/share/{file}")));
    for text in completions.iter().chain([&page("man8/windrow-hw-setup.8")]) {
        options.iter().for_each(|option| assert!(text.contains(option), "no {option} in {text}"));
    }
}

const COMPLETIONS: [&str; 3] = [
    "bash-completion/completions/windrow",
    "zsh/vendor-completions/_windrow",
    "fish/vendor_completions.d/windrow.fish",
];

fn check_completions(setup: &Setup) {
    for file in COMPLETIONS {
        shell(setup, &format!("grep -q durability usr/share/{file}"));
    }
    let complete = |program: &str, word: &str| {
        let script = format!(
            r#". usr/share/bash-completion/completions/{program}
            COMP_WORDS=({program} {word}) COMP_CWORD=1
            $(complete -p {program} | sed 's/.*-F \([^ ]*\).*/\1/') {program} {word} {program}
            echo "${{COMPREPLY[*]}}""#
        );
        shell(setup, &script)
    };
    assert_eq!(complete("windrow", "--dura"), "--durability\n");
    assert_eq!(complete("windrow-hw-setup", "un"), "undo\n");
}

fn check_unit(setup: &Setup) {
    let Some(mut analyze) = installed("systemd-analyze") else { return };
    // It looks for the program, which is not where an installed package has it.
    shell(
        setup,
        r#"sed "s|=/usr/bin/|=$PWD/usr/bin/|" lib/systemd/*/windrow.service >../w.service"#,
    );
    analyze.args(["verify", "--man=no", "--recursive-errors=no"]).arg(setup.path("w.service"));
    let output = analyze.output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !complaints.contains("w.service"), "{complaints}");
}

fn check_serving(setup: &Setup) {
    let line = shell(setup, "sed -n 's/^ExecStart=//p' lib/systemd/system/windrow.service");
    let line = line.replace(" /", " root/");
    let mut words = line.split_whitespace();
    let mut command = Command::new(setup.path(&format!("root{}", words.next().unwrap())));
    command.args(words).args(["-p", "-1", "--device", "store:32M"]).current_dir(setup.path(""));
    let server = Server::spawn(command);
    assert!(server.address().ip().is_loopback());
    let mut client = server.client();
    client.set("k", b"packaged");
    assert_eq!(client.get("k").unwrap(), b"packaged");
    assert_eq!(client.stat("memory_limit_bytes"), 256 << 20);
    server.stop();
}
