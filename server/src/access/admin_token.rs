//! The admin port's tokens, and where they come from.

use std::path::{Path, PathBuf};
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
        match (&self.admin_token_file, std::env::var_os(TOKEN_VARIABLE)) {
            (Some(path), _) => read_file(path, Role::Admin).map(Some),
            (None, text) => text.map(|text| word(&text.to_string_lossy(), Role::Admin)).transpose(),
        }
    }
}

/// What a token allows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Admin,
    ReadOnly,
}

impl Role {
    pub fn name(self) -> &'static str {
        if self == Self::Admin { "admin" } else { "read-only" }
    }
}

fn read_file(path: &Path, role: Role) -> Result<String> {
    let context = || format!("cannot read the {} token in {}", role.name(), path.display());
    word(&read_text(path).with_context(context)?, role)
}

fn word(text: &str, role: Role) -> Result<String> {
    let token = text.trim();
    ensure!(
        !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the {} token must be one word of ASCII; make one with `openssl rand -hex 20`",
        role.name()
    );
    Ok(token.to_owned())
}

struct Token {
    role: Role,
    file: Option<PathBuf>,
    digest: RwLock<Digest>,
}

/// The tokens that a server accepts, which can be read again while it runs.
#[derive(Default)]
pub struct Tokens(Vec<Token>);

impl Tokens {
    pub fn load(admin: &TokenSource, read_only_file: Option<&Path>) -> Result<Self> {
        let reader = read_only_file.map(|path| read_file(path, Role::ReadOnly)).transpose()?;
        let (owner, mut tokens) = (admin.read()?, Vec::new());
        ensure!(
            reader.is_none() || reader != owner,
            "the read-only token is the admin token; make another with `openssl rand -hex 20`"
        );
        // If a reload makes the two the same, the first one counts.
        for (role, text, file) in [
            (Role::ReadOnly, reader, read_only_file),
            (Role::Admin, owner, admin.admin_token_file.as_deref()),
        ] {
            let Some(text) = text else { continue };
            // A daemon changes its working folder, so a relative path would break at a reload.
            let file = file.map(std::path::absolute).transpose()?;
            tokens.push(Token { role, file, digest: Digest::of(&[text.as_bytes()]).into() });
        }
        Ok(Self(tokens))
    }

    /// Reads their files again. A token whose file cannot be read stays as it was.
    pub fn reload(&self) {
        for Token { role, file, digest } in &self.0 {
            match file.as_deref().map(|path| read_file(path, *role)) {
                Some(Ok(text)) => {
                    *digest.write().expect("a panic aborts") = Digest::of(&[text.as_bytes()]);
                    tracing::info!("read the {} token again", role.name());
                }
                Some(Err(error)) => {
                    tracing::error!("keeping the old {} token: {error:#}", role.name())
                }
                None => {}
            }
        }
    }

    pub fn has(&self, role: Role) -> bool {
        self.0.iter().any(|token| token.role == role)
    }

    pub fn role_of(&self, given: &str) -> Option<Role> {
        let given = Digest::of(&[given.as_bytes()]);
        let matches = |token: &&Token| given == *token.digest.read().expect("a panic aborts");
        self.0.iter().find(matches).map(|token| token.role)
    }
}
