//! Moving items between running servers and files.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(Debug, Subcommand)]
pub enum Tool {}

impl Tool {
    pub fn run(&self) -> Result<ExitCode> {
        match *self {}
    }
}
