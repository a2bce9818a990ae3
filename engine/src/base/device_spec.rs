//! How operators name devices and sizes.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::base::error::{Error, Result};

/// The longest NVMe qualified name, from the NVMe base specification.
const NQN_BYTES_MAX: usize = 223;

/// A device: `PATH[:SIZE]`, `spdk:0000:5e:00.0` or `spdk:tcp://HOST:PORT/NQN`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    pub(crate) place: Place,
    pub(crate) size_bytes: Option<u64>,
    pub(crate) is_disposable: bool,
    /// The size that it is about to be given, if that is not `size_bytes`. A resize chooses its
    /// layout and its share of the keys for this one.
    pub(crate) final_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Path(PathBuf),
    Spdk(SpdkTarget),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SpdkTarget {
    /// `address` is in full and in lower case, as `0000:5e:00.0`.
    Pcie { address: String },
    /// An IPv6 `host` has no brackets.
    Tcp { host: String, port: u16, nqn: String },
}

/// The kernel I/O interface for a file or block device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KernelBackend {
    /// io_uring, or AIO where that is denied.
    #[default]
    Auto,
    /// io_uring only.
    Uring,
    /// Kernel AIO only.
    Aio,
}

impl DeviceSpec {
    /// A file or block device, whatever its path looks like.
    pub fn path(path: impl Into<PathBuf>, size_bytes: Option<u64>) -> Self {
        Self {
            place: Place::Path(path.into()),
            size_bytes,
            is_disposable: false,
            final_bytes: None,
        }
    }

    /// The same device, marked so that its contents may be erased to make a new store. A device
    /// that holds a store is never erased, even if that store is damaged.
    pub fn disposable(self) -> Self {
        Self { is_disposable: true, ..self }
    }

    /// The size that it was given, if any.
    pub fn size_bytes(&self) -> Option<u64> {
        self.size_bytes
    }

    /// Its path, unless SPDK drives it.
    pub fn as_path(&self) -> Option<&Path> {
        if let Place::Path(path) = &self.place { Some(path) } else { None }
    }

    /// Its PCI address in full, if SPDK drives it over PCIe.
    pub fn pci_address(&self) -> Option<&str> {
        if let Place::Spdk(SpdkTarget::Pcie { address }) = &self.place {
            Some(address)
        } else {
            None
        }
    }
}

impl FromStr for DeviceSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(target) = text.strip_prefix("spdk:") {
            let target = parse_spdk(target).ok_or_else(|| {
                Error::Invalid(format!(
                    "{text:?} is not an SPDK device; write spdk:0000:5e:00.0 for PCIe, or \
                     spdk:tcp://HOST:PORT/NQN"
                ))
            })?;
            return Ok(Self { place: Place::Spdk(target), ..Self::path("", None) });
        }
        // Paths under /dev/disk hold colons, so the text after the last colon is a size only if the
        // whole text is not an existing path. A dead drive's path does not exist, so under
        // /dev/disk the part before the colon must exist too.
        let exists = |path| std::fs::symlink_metadata(path).is_ok();
        let (path, size_bytes) = match text.rsplit_once(':') {
            Some((path, _)) if text.starts_with("/dev/disk/") && !exists(path) => (text, None),
            Some((path, size)) if !size.contains('/') && !exists(text) => {
                (path, Some(parse_size(size)?))
            }
            _ => (text, None),
        };
        if path.is_empty() {
            return Err(Error::Invalid(format!("{text:?} has no path; write PATH or PATH:SIZE")));
        }
        Ok(Self::path(path, size_bytes))
    }
}

fn parse_spdk(text: &str) -> Option<SpdkTarget> {
    let Some(url) = text.strip_prefix("tcp://") else {
        return parse_pci(text).map(|address| SpdkTarget::Pcie { address });
    };
    let (authority, nqn) = url.split_once('/')?;
    let (host, port) = authority.rsplit_once(':')?;
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let plain = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    let port = port.parse().ok().filter(|&port| port != 0)?;
    (plain(host) && plain(nqn) && nqn.starts_with("nqn.") && nqn.len() <= NQN_BYTES_MAX)
        .then(|| SpdkTarget::Tcp { host: host.to_owned(), port, nqn: nqn.to_owned() })
}

/// Takes `lspci`'s short form too, which leaves out domain 0.
fn parse_pci(text: &str) -> Option<String> {
    let hex = |text: &str, max: u32| {
        let digits = text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u32::from_str_radix(text, 16).ok().filter(|&number| digits && number <= max)
    };
    let (rest, function) = text.rsplit_once('.')?;
    let (rest, slot) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let (domain, bus) = (hex(domain, u32::MAX)?, hex(bus, 0xff)?);
    Some(format!("{domain:04x}:{bus:02x}:{:02x}.{:x}", hex(slot, 0x1f)?, hex(function, 7)?))
}

/// Reads a count of bytes, with an optional `K`, `M`, `G` or `T` (powers of two, in either case,
/// and `MB` or `MiB` alike).
pub fn parse_size(text: &str) -> Result<u64> {
    let is_whole = text.chars().all(|one| one.is_ascii_alphanumeric() || one.is_whitespace());
    let bytes =
        parse_size::Config::new().with_binary().parse_size(text.trim()).ok().filter(|_| is_whole);
    bytes.ok_or_else(|| {
        Error::Invalid(format!(
            "{text:?} is not a size; write a whole number with K, M, G or T, as in 2200M"
        ))
    })
}

/// Prints the device without its size.
impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Path(path) => path.display().fmt(f),
            Place::Spdk(target) => target.fmt(f),
        }
    }
}

impl fmt::Display for SpdkTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pcie { address } => write!(f, "spdk:{address}"),
            Self::Tcp { host, port, nqn } if host.contains(':') => {
                write!(f, "spdk:tcp://[{host}]:{port}/{nqn}")
            }
            Self::Tcp { host, port, nqn } => write!(f, "spdk:tcp://{host}:{port}/{nqn}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_take_an_optional_size() {
        let parse = |text: &str| text.parse::<DeviceSpec>().unwrap();
        assert_eq!(parse("a/b"), DeviceSpec::path("a/b", None));
        assert_eq!(parse("a/b:2200M"), DeviceSpec::path("a/b", Some(2200 << 20)));
        assert_eq!(parse("a:b/c"), DeviceSpec::path("a:b/c", None));
        assert_eq!(parse("a:b:1gib"), DeviceSpec::path("a:b", Some(1 << 30)));
        let absent = "/dev/disk/by-path/pci-ffff:ff:1f.7-nvme-1";
        assert_eq!(parse(absent), DeviceSpec::path(absent, None));
    }

    #[test]
    fn an_existing_path_keeps_its_colons() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pci-0000:00:1");
        std::fs::write(&path, "").unwrap();
        let spec: DeviceSpec = path.to_str().unwrap().parse().unwrap();
        assert_eq!(spec, DeviceSpec::path(path, None));
    }

    #[test]
    fn spdk_targets_come_back_in_full() {
        for (text, full) in [
            ("spdk:0000:5E:00.0", "spdk:0000:5e:00.0"),
            ("spdk:5e:00.1", "spdk:0000:5e:00.1"),
            (
                "spdk:tcp://10.0.0.1:4420/nqn.2026-01.a:b",
                "spdk:tcp://10.0.0.1:4420/nqn.2026-01.a:b",
            ),
            ("spdk:tcp://[::1]:4420/nqn.a", "spdk:tcp://[::1]:4420/nqn.a"),
        ] {
            let Place::Spdk(target) = text.parse::<DeviceSpec>().unwrap().place else {
                panic!("{text} was taken for a path");
            };
            assert_eq!(target.to_string(), full);
        }
    }

    #[test]
    fn malformed_devices_are_refused() {
        for text in [
            "",
            ":1G",
            "file:",
            "file:1.5G",
            "file:-1G",
            "file:10X",
            "file:99999999999T",
            "spdk:",
            "spdk:0000:5e:20.0",
            "spdk:tcp://host/nqn.a",
            "spdk:tcp://host:0/nqn.a",
            "spdk:tcp://host:4420/",
            "spdk:tcp://host:4420/nqn.a b",
        ] {
            assert!(text.parse::<DeviceSpec>().is_err(), "{text:?} was accepted");
        }
    }
}
