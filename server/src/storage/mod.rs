//! Where the store lives, how large it is by default, how its drives are, and the server's own
//! records in it.

pub mod default_path;
pub mod default_size;
mod ext_path;
pub mod health;
pub mod reserved;

use std::path::Path;

pub use ext_path::ExtPath;

/// The folder that a file is in, or would be made in.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
