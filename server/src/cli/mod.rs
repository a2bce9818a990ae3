//! The command line.

mod cluster;
mod config_file;
mod extended;
mod ignored;
mod listen_address;
mod security;
mod settings;
mod storage;
mod stray_words;
mod tls_option;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args, CommandFactory, Parser, Subcommand};
use extended::Extended;
use ignored::IgnoredFlags;
use security::SecurityOptions;
pub use storage::StorageOptions;
use tls_option::TlsOption;
pub use values::mebibytes;
use values::{Port, count, duration, item_size, named, permissions, port};
use windrow_engine::{Config, DeviceSpec, Durability, parse_size};

use crate::catch_up::CatchUp;
use crate::net::NetKind;
use crate::net::listen::{Endpoint, Service};
use crate::net::tls_config::Tls;
use crate::process::cpus::CpuList;
use crate::protocol::Protocol;
use crate::storage::ExtPath;

const PORT_DEFAULT: u16 = 11211;

/// A memcached server whose data lives on flash and survives a power cut.
#[derive(Debug, Parser)]
#[command(version, args_conflicts_with_subcommands = true, args_override_self = true)]
// memcached's long flags may be cut short.
#[command(infer_long_args = true)]
// The subcommands are a parameter because they are a higher layer, which uses these flags.
pub struct Cli<T: Subcommand> {
    #[command(flatten)]
    pub serve: ServeOptions,
    #[command(subcommand)]
    pub tool: Option<T>,
}

impl<T: Subcommand> Cli<T> {
    /// Parses a command line, with the flags of its `--config` file put first so that the command
    /// line overrides them. A mistake ends the process.
    pub fn read(arguments: impl Iterator<Item = OsString>) -> Self {
        let mut arguments: Vec<_> = arguments.flat_map(split_flag).collect();
        let cli = Self::parse_from(&arguments);
        if let Some(first) = arguments.get(1) {
            stray_words::refuse_subcommands(&cli.serve.stray_words, first, Self::command());
        }
        let Some(path) = &cli.serve.config else { return cli };
        match config_file::read::<T>(path) {
            Ok(from_file) => drop(arguments.splice(1..1, from_file.into_iter().map(Into::into))),
            Err(error) => {
                eprintln!("error: {error:#}");
                std::process::exit(2);
            }
        }
        Self::parse_from(arguments)
    }
}

/// Helm charts pass a flag and its value as one argument, as in `"-m 1024"`.
fn split_flag(argument: OsString) -> Vec<OsString> {
    let is_flag = |flag: &str| match flag.strip_prefix("--") {
        Some(name) => !name.is_empty() && !name.contains('='),
        None => flag.len() == 2 && flag.starts_with('-'),
    };
    // memcached lets this flag have a value, and ignores it.
    if argument.as_encoded_bytes().starts_with(b"--verbose=") {
        return vec!["--verbose".into()];
    }
    match argument.to_str().and_then(|text| text.split_once(' ')) {
        Some((flag, value)) if is_flag(flag) => [flag, value.trim()]
            .into_iter()
            .filter(|word| !word.is_empty())
            .map(Into::into)
            .collect(),
        _ => vec![argument],
    }
}

#[derive(Debug, Args)]
pub struct ServeOptions {
    /// TCP port; 0 is none, and -1 takes any free one and logs it [default: that of -U, else 11211]
    #[arg(short, long, allow_negative_numbers = true, value_parser = port)]
    port: Option<Port>,

    /// UDP port; 0 is none, and -1 takes the TCP port's number or any free one
    #[arg(short = 'U', long, value_name = "PORT", default_value = "0", allow_negative_numbers = true, value_parser = port)]
    udp_port: Port,

    /// Unix socket to listen on, in place of TCP and UDP
    #[arg(short = 's', long, value_name = "FILE")]
    pub unix_socket: Option<PathBuf>,

    /// Permissions of the Unix socket, in octal
    #[arg(short = 'a', long, value_name = "MASK", default_value = "0700", value_parser = permissions)]
    pub unix_mask: u32,

    /// Addresses to listen on, each HOST or HOST:PORT, where * is all; in front of one, notls:,
    /// btls: or mtls: overrides -Z, and proto[ascii]: or proto[binary]: overrides -B [default: loopback]
    #[arg(
        short,
        long,
        value_name = "ADDRESS",
        value_delimiter = ',',
        env = "WINDROW_LISTEN",
        hide_env_values = true
    )]
    listen: Vec<String>,

    /// RAM for the whole process, in MiB or with a unit
    #[arg(short, long, value_name = "MIB", default_value = "64", value_parser = mebibytes)]
    pub memory_limit: u64,

    /// Cores to serve on [default: 4, or as many as are allowed]
    #[arg(short, long, value_parser = count::<{ Config::CORES_MAX }>)]
    threads: Option<usize>,

    /// Most connections at once
    #[arg(short, long, value_name = "COUNT", default_value = "1024", value_parser = count::<{ 1 << 20 }>)]
    conn_limit: usize,

    /// Largest item, with its key and about 60 bytes of header
    #[arg(short = 'I', long, value_name = "SIZE", default_value = "1m", value_parser = item_size)]
    pub max_item_size: u64,

    /// User to run as, once the devices and ports are open; ignored unless started as root
    #[arg(short, long)]
    pub user: Option<String>,

    /// Refuse new items when full, instead of evicting old ones
    #[arg(short = 'M', long)]
    pub disable_evictions: bool,

    /// Go into the background once ready
    #[arg(short, long)]
    pub daemon: bool,

    /// With -d, append the log to this file [default: no log, or standard error with -v]
    #[arg(long, value_name = "FILE")]
    pub logfile: Option<PathBuf>,

    /// Keep the process's id in this file while it runs
    #[arg(short = 'P', long, value_name = "FILE")]
    pub pidfile: Option<PathBuf>,

    /// Connections that may wait to be accepted
    #[arg(short = 'b', long, value_name = "COUNT", default_value = "4096", value_parser = count::<{ i32::MAX as usize }>)]
    pub listen_backlog: usize,

    /// The protocol that clients must speak; auto detects it
    // The full path keeps clap from taking the flag for optional.
    #[arg(short = 'B', long, default_value = "auto", value_parser = named(&[
        ("auto", None),
        ("ascii", Some(Protocol::Text)),
        ("binary", Some(Protocol::Binary)),
    ]))]
    protocol: std::option::Option<Protocol>,

    /// Requests of one connection that are carried out before others have their turn
    #[arg(short = 'R', long, value_name = "COUNT", default_value = "256", value_parser = count::<{ i32::MAX as usize }>)]
    pub max_reqs_per_event: usize,

    /// Report every CAS as 0, and match none
    #[arg(short = 'C', long)]
    pub disable_cas: bool,

    /// Refuse flush_all
    #[arg(short = 'F', long)]
    pub disable_flush_all: bool,

    /// Allow the shutdown command
    #[arg(short = 'A', long)]
    pub enable_shutdown: bool,

    /// Refuse the commands that list or show keys
    #[arg(short = 'X', long)]
    pub disable_dumping: bool,

    /// Refuse the watch command
    #[arg(short = 'W', long)]
    pub disable_watch: bool,

    /// Count traffic by key prefix for `stats detail`, where a prefix ends at this character
    #[arg(short = 'D', value_name = "CHARACTER", value_parser = values::delimiter)]
    pub prefix_delimiter: Option<u8>,

    /// When no device is named, keep the store beside this file, as FILE.windrow
    #[arg(short = 'e', long, value_name = "FILE")]
    pub memory_file: Option<PathBuf>,

    /// ext_path=PATH:SIZE names a device, and takes over extstore's file; idle_timeout=SECONDS
    /// closes idle connections; ssl_* set -Z up; memcached's tuning options are accepted and ignored
    #[arg(short = 'o', long, value_name = "OPTIONS", value_delimiter = ',')]
    extended: Vec<Extended>,

    /// Read flags from a file like Debian's memcached.conf; the command line's come after them
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Print the licence
    #[arg(short = 'i', long)]
    pub license: bool,

    /// Log more; twice logs every connection
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,

    #[command(flatten)]
    pub storage: StorageOptions,

    /// Network path
    #[arg(long, value_enum, default_value = "epoll")]
    pub net: NetKind,

    /// What a key holds after a crash: its acknowledged value (always), that or a miss
    /// (consistent), perhaps the value of 100 ms before (periodic), or nothing (shutdown)
    /// [default: consistent, or always with -M]
    #[arg(long, value_parser = named(&[
        ("always", Durability::Always),
        ("consistent", Durability::Consistent),
        ("periodic", Durability::Periodic),
        ("shutdown", Durability::Shutdown),
    ]))]
    pub durability: Option<Durability>,

    /// Start empty after an outage longer than this, as in 90s, 15m or 2h
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub discard_after: Option<Duration>,

    /// Start empty, even without a majority of the drives
    #[arg(long)]
    pub start_empty: bool,

    /// If no device holds a store, erase them and make one, whatever else they hold
    #[arg(long)]
    pub auto_format: bool,

    /// Open a store whose start was overwritten; with -M, also go on although damage or lasting
    /// read errors cost keys
    #[arg(long)]
    pub accept_damage: bool,

    /// Cap on values cached in RAM; 0 is none [default: what -m leaves]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub hot_cache: Option<u64>,

    /// Store values with LZ4 where that saves an eighth
    #[arg(long)]
    pub compress: bool,

    /// Cap on bytes written to flash in a day; past it, new values are evicted at once
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "disable_evictions")]
    pub write_budget: Option<u64>,

    /// CPUs to pin to, as in 0,2-5 [default: -t that no other windrow has, or none]
    #[arg(long, value_name = "LIST")]
    cores: Option<CpuList>,

    /// The fleet's nodes, one HOST:PORT a line: catch up with them after an outage, and list them
    /// for `config get cluster`; SIGHUP rereads it
    #[arg(long, value_name = "FILE")]
    pub cluster: Option<PathBuf>,

    /// The file of the secret that the nodes share; catching up needs it with logins, TLS or -X
    #[arg(long, value_name = "FILE")]
    cluster_secret: Option<PathBuf>,

    #[command(flatten)]
    pub security: SecurityOptions,

    #[command(flatten)]
    ignored: IgnoredFlags,

    /// Say whether this program could take over from the server that standard input describes
    #[arg(long, hide = true)]
    pub upgrade_check: bool,

    #[arg(hide = true)]
    stray_words: Vec<OsString>,
}

impl ServeOptions {
    /// Refuses flags that cannot be honoured, and logs those that are ignored.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.udp_port().is_none() || !self.security.excludes_udp(),
            "UDP has neither logins nor TLS; leave -U out"
        );
        ensure!(
            self.protocol
                .zip(self.security.protocol())
                .is_none_or(|(given, needed)| given == needed),
            "-Y logs in only on the text protocol, and -S only on the binary one; leave -B out"
        );
        ensure!(
            self.max_item_size <= self.memory_limit / 2,
            "-I is more than half of -m; lower -I, or raise -m"
        );
        ensure!(
            self.unix_socket.is_some() || self.tcp_port().or(self.udp_port()).is_some(),
            "-p 0 leaves nothing to listen on; give a port with -p or -U, or a socket with -s"
        );
        let options = self.extended.iter().filter_map(|option| match option {
            Extended::Ignored(name) => Some(format!("-o {name}")),
            _ => None,
        });
        let ignored: Vec<_> = self.ignored.tuning().map(String::from).chain(options).collect();
        if !ignored.is_empty() {
            tracing::info!("ignoring what tunes only memcached: {}", ignored.join(", "));
        }
        if !self.stray_words.is_empty() {
            tracing::warn!("ignoring words that are no flags: {:?}", self.stray_words);
        }
        Ok(())
    }

    /// The addresses of `-l`, or loopback if there are none.
    pub fn endpoints(&self) -> Result<Vec<Endpoint>> {
        let tls = self.security.enable_ssl.then(|| TlsOption::verify(self.tls_options()));
        let service = Service { tls, protocol: self.protocol() };
        let parse = |text| {
            listen_address::parse(text, service, self.security.protocol())
                .with_context(|| format!("cannot listen on {text:?}"))
        };
        let texts = self.listen.iter().flat_map(|list| list.split(';')).map(str::trim);
        let mut endpoints =
            texts.filter(|text| !text.is_empty()).map(parse).collect::<Result<Vec<_>>>()?;
        endpoints.extend(endpoints.is_empty().then_some(Endpoint {
            host: None,
            port: None,
            service,
        }));
        Ok(endpoints)
    }

    /// The protocol that clients must speak, or none if it is detected.
    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol.or(self.security.protocol())
    }

    pub fn tls(&self) -> Result<Option<Tls>> {
        // Starting anyway would serve plain text while the operator believes that TLS is on.
        ensure!(
            self.security.enable_ssl || self.tls_options().next().is_none(),
            "the -o ssl_ options have no effect without -Z; add it"
        );
        let mut options = TlsOption::gather(self.tls_options());
        options.verify = self.endpoints()?.iter().filter_map(|one| one.service.tls).collect();
        self.security.enable_ssl.then(|| Tls::load(options)).transpose()
    }

    fn tls_options(&self) -> impl Iterator<Item = &TlsOption> {
        self.extended.iter().filter_map(|option| match option {
            Extended::Tls(option) => Some(option),
            _ => None,
        })
    }

    /// The TCP port to bind, where 0 is any.
    pub fn tcp_port(&self) -> Option<u16> {
        let implied = || self.udp_port().or(Some(PORT_DEFAULT));
        self.port.map_or_else(implied, Port::to_bind).filter(|_| self.unix_socket.is_none())
    }

    /// The UDP port to bind, where 0 is any.
    pub fn udp_port(&self) -> Option<u16> {
        self.udp_port.to_bind().filter(|_| self.unix_socket.is_none())
    }

    /// The devices that `--device` and `-o ext_path` name.
    pub fn devices(&self) -> Vec<DeviceSpec> {
        self.storage.device.iter().cloned().chain(self.ext_paths().map(ExtPath::device)).collect()
    }

    /// How many files may have to be open at once.
    pub fn descriptors(&self, cores: usize) -> u64 {
        let links = if self.catches_up() { CatchUp::DESCRIPTORS_MAX } else { 0 };
        (self.conn_limit + links + 16 * cores + 160) as u64
    }

    fn ext_paths(&self) -> impl Iterator<Item = &ExtPath> + Clone {
        self.extended.iter().filter_map(|option| match option {
            Extended::Path(path) => Some(path),
            _ => None,
        })
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        let last = self.extended.iter().rev().find_map(|option| match option {
            Extended::IdleTimeout(timeout) => Some(*timeout),
            _ => None,
        });
        last.filter(|timeout| !timeout.is_zero())
    }
}
