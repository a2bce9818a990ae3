//! `windrow doctor`.

use std::process::Command;

use serde_json::Value;

use crate::support::{Setup, WINDROW};

/// The exit status, and each finding as `check verdict found advice`.
fn consult(mut command: Command) -> (i32, Vec<String>) {
    let output = command.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["fit"], output.status.success());
    let line = |finding: &Value| {
        assert_eq!(finding["advice"].is_null(), finding["verdict"] == "ok");
        ["check", "verdict", "found", "advice"]
            .map(|field| finding[field].as_str().unwrap_or(""))
            .join(" ")
    };
    (
        output.status.code().unwrap(),
        report["findings"].as_array().unwrap().iter().map(line).collect(),
    )
}

#[track_caller]
fn expect(findings: &[String], start: &str, words: &str) {
    assert!(
        findings.iter().any(|line| line.starts_with(start) && line.contains(words)),
        "{findings:#?}"
    );
}

#[test]
fn a_host_that_can_serve_is_fit_and_is_left_as_it_was() {
    let setup = Setup::new();
    std::fs::write(setup.path("flags"), "--device store:64M\n").unwrap();
    let (status, findings) = consult(setup.command("doctor --config flags"));
    assert_eq!(status, 0, "{findings:#?}");
    for check in ["io_uring ok", "direct_io ok", "huge_pages", "iommu", "open_files", "governor"] {
        expect(&findings, check, "");
    }
    assert_eq!(std::fs::read_dir(setup.path("")).unwrap().count(), 1);

    let server = setup.start("--config flags");
    server.client().set("k", b"v");
    assert!(setup.run("doctor --config flags").contains("store can be written"));
    assert_eq!(server.client().get("k").unwrap(), b"v");
}

#[test]
fn what_would_stop_a_server_fails_with_the_way_out() {
    let devices = "--device no/folder --device /dev/nothing --device spdk:ffff:ff:1f.7";
    let (status, findings) = consult(Setup::new().command(&format!("doctor -m 900G {devices}")));
    assert_eq!(status, 3);
    expect(&findings, "memory fail", "lower -m");
    expect(&findings, "device fail cannot use no/folder", "make its folder");
    expect(&findings, "device fail there is no /dev/nothing", "check its name");
    expect(
        &findings,
        "device fail spdk:ffff",
        if cfg!(feature = "spdk") { "PCI bus" } else { "--features spdk" },
    );
    let setup = Setup::new();
    expect(
        &consult(setup.command("doctor --device huge:100T")).1,
        "device fail huge",
        "smaller size",
    );
    assert!(setup.refusal("doctor --bogus").contains("--bogus"));
}

#[test]
fn a_low_limit_on_files_is_advice() {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -n 500 && exec "$0" doctor -c 5000 "$@""#, WINDROW]);
    let (status, findings) = consult(shell);
    assert_eq!(status, 0);
    expect(&findings, "open_files warn", "500 are allowed");
}
