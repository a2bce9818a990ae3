//! `windrow doctor`: whether this host suits a server with some flags. It changes nothing.

mod device;
mod host;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::Tool;
use super::report::print;
use crate::cli::Cli;
use crate::process::numa::Nodes;

/// 1 is for a host that could not be checked, and 2 for a wrong command line.
const UNFIT: u8 = 3;

#[derive(Debug, Args)]
pub struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// The server's flags, as in `--config /etc/windrow.conf` or `--device /dev/nvme0n1 -m 4096`
    #[arg(allow_hyphen_values = true)]
    flags: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// The server would run, but could run better.
    Warn,
    /// It would not start, or not keep running.
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    found: String,
    /// What to change, unless all is well.
    advice: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, found: impl Into<String>) -> Self {
        Self { check, verdict: Verdict::Ok, found: found.into(), advice: None }
    }

    fn warn(check: &'static str, found: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warn, advice: Some(advice.into()), ..Self::ok(check, found) }
    }

    fn fail(check: &'static str, found: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fail, ..Self::warn(check, found, advice) }
    }

    fn lines(&self) -> String {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "WARN",
            Verdict::Fail => "FAIL",
        };
        let advice = self.advice.iter().map(|advice| format!("\n{:21}-> {advice}", ""));
        format!("{verdict:5}{:16}{}{}", self.check, self.found, advice.collect::<String>())
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (json, flags): (Vec<_>, Vec<_>) = options.flags.iter().partition(|flag| *flag == "--json");
    let cli =
        Cli::<Tool>::read(std::iter::once("windrow".into()).chain(flags.into_iter().cloned()));
    ensure!(cli.tool.is_none(), "give `windrow doctor` only the server's flags");
    let serve = &cli.serve;
    serve.check()?;
    let nodes = Nodes::of(&serve.devices());
    let cpus = serve.cpus(&nodes)?;
    let config = serve.config(serve.devices(), cpus.cores)?;

    let mut findings = host::examine(serve, &config, &nodes, cpus.preferred());
    findings.extend(config.devices.iter().flat_map(|spec| device::examine(spec, &config)));
    if config.devices.is_empty() {
        findings.push(Finding::ok("device", "none was named, so none was checked; add --device"));
    }
    let is_fit = findings.iter().all(|finding| finding.verdict != Verdict::Fail);
    print(&if options.json || !json.is_empty() {
        format!("{:#}", json!({"fit": is_fit, "findings": findings}))
    } else {
        findings.iter().map(Finding::lines).collect::<Vec<_>>().join("\n")
    })?;
    Ok(if is_fit { ExitCode::SUCCESS } else { ExitCode::from(UNFIT) })
}
