//! Where the admin API's token comes from.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::text_file::read_text;

const TOKEN_VARIABLE: &str = "WINDROW_ADMIN_TOKEN";

#[derive(Debug, Args)]
pub struct TokenSource {
    /// The file that holds the admin API's bearer token [default: $WINDROW_ADMIN_TOKEN]
    #[arg(long, value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
}

impl TokenSource {
    pub const ADVICE: &str = "set WINDROW_ADMIN_TOKEN, or give --admin-token-file";

    pub fn read(&self) -> Result<Option<String>> {
        let text = match (&self.admin_token_file, std::env::var_os(TOKEN_VARIABLE)) {
            (Some(path), _) => read_text(path)
                .with_context(|| format!("cannot read the admin token in {}", path.display()))?,
            (None, Some(text)) => text.to_string_lossy().into_owned(),
            (None, None) => return Ok(None),
        };
        let token = text.trim();
        ensure!(
            !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the admin token must be one word of ASCII; make one with `openssl rand -hex 20`"
        );
        Ok(Some(token.to_owned()))
    }
}
