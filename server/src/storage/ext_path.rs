//! The value of `-o ext_path`.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use windrow_engine::{DeviceSpec, parse_size};

/// The kinds of item that extstore can assign to a file. They are accepted and ignored, as every
/// device here holds every kind.
const BUCKETS: [&str; 6] = ["default", "compact", "lowttl", "chunked", "coldcompact", "old"];

/// A device in extstore's syntax: `PATH:SIZE[:BUCKET]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExtPath {
    path: PathBuf,
    size_bytes: Option<u64>,
}

impl ExtPath {
    /// A regular file that holds no store may be erased: memcached empties it at every start, so
    /// nothing in it was meant to last. The file of a running memcached is refused for its lock.
    pub fn device(&self) -> DeviceSpec {
        let spec = DeviceSpec::path(&self.path, self.size_bytes);
        let is_to_be_made = !self.path.exists() && super::folder_of(&self.path).is_dir();
        if self.path.is_file() || is_to_be_made { spec.disposable() } else { spec }
    }
}

impl FromStr for ExtPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A store knows its own size, so one that has been resized need not be given it.
        if Path::new(text).exists() {
            return Ok(Self { path: text.into(), size_bytes: None });
        }
        let bucket = text.rsplit_once(':').filter(|(_, last)| BUCKETS.contains(last));
        let sized = bucket
            .map_or(text, |(rest, _)| rest)
            .rsplit_once(':')
            .filter(|(path, size)| !path.is_empty() && size.ends_with(char::is_alphabetic))
            .and_then(|(path, size)| Some((path, parse_size(size).ok()?)));
        match sized {
            Some((path, size_bytes)) => {
                Ok(Self { path: path.into(), size_bytes: Some(size_bytes) })
            }
            // Only the user of `-u` may be able to see whether it exists.
            None if Path::new(text).try_exists().is_err() => {
                Ok(Self { path: text.into(), size_bytes: None })
            }
            None => {
                Err("give a path and a size with its unit, as in ext_path=/data/file:64G".into())
            }
        }
    }
}
