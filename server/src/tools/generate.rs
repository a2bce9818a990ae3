//! `windrow manual` and `windrow completions`: the command line, described for `man` and for shells.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Tool;
use super::report::print;
use crate::cli::Cli;

pub fn manual(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::<Tool>::command(), folder))
        .with_context(|| format!("cannot write the pages into {}", folder.display()))
}

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::<Tool>::command(), "windrow", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}
