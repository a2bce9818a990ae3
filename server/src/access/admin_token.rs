//! The admin API's token, and where it comes from.

use std::path::PathBuf;
use std::sync::RwLock;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::Digest;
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

/// The token that a server accepts, which can be read again while it runs.
pub struct AdminToken {
    source: TokenSource,
    digest: RwLock<Digest>,
}

impl AdminToken {
    pub fn load(source: &TokenSource) -> Result<Option<Self>> {
        let Some(token) = source.read()? else { return Ok(None) };
        // A daemon changes its working folder, so a relative path would break at a reload.
        let admin_token_file =
            source.admin_token_file.as_ref().map(std::path::absolute).transpose()?;
        let digest = RwLock::new(Digest::of(&[token.as_bytes()]));
        Ok(Some(Self { source: TokenSource { admin_token_file }, digest }))
    }

    /// Reads its file again. If that fails it logs why, and changes nothing.
    pub fn reload(&self) {
        match self.source.read() {
            Ok(Some(token)) if self.source.admin_token_file.is_some() => {
                *self.digest.write().expect("a panic aborts") = Digest::of(&[token.as_bytes()]);
                tracing::info!("read the admin token again");
            }
            Ok(_) => {}
            Err(error) => tracing::error!("keeping the old admin token: {error:#}"),
        }
    }

    pub fn matches(&self, given: &str) -> bool {
        Digest::of(&[given.as_bytes()]) == *self.digest.read().expect("a panic aborts")
    }
}
