//! Reads a file like Debian's `memcached.conf`: flags, `logfile PATH`, and comments after `#`.

use std::error::Error;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::{Parser, Subcommand};

use super::Cli;
use crate::text_file::read_text;

/// The file's flags, as arguments.
pub fn read<T: Subcommand>(path: &Path) -> Result<Vec<String>> {
    let name = path.display();
    let text = read_text(path)
        .with_context(|| format!("cannot read {name} (give --config a file of flags)"))?;
    arguments::<T>(&text).with_context(|| name.to_string())
}

fn arguments<T: Subcommand>(text: &str) -> Result<Vec<String>> {
    let mut arguments = Vec::new();
    for (index, line) in text.split('\n').enumerate() {
        arguments.extend(words::<T>(line).with_context(|| format!("line {}", index + 1))?);
    }
    Ok(arguments)
}

/// One line's arguments. They are checked here, where a mistake can be given its line's number.
fn words<T: Subcommand>(line: &str) -> Result<Vec<String>> {
    let comment = line.match_indices('#').find(|&(at, _)| !line[..at].ends_with('\\'));
    let line = comment.map_or(line, |(at, _)| &line[..at]);
    ensure!(!line.contains(['\0', '\u{fffd}']), "this is not UTF-8 text; save the file as that");
    // Pasted text brings other kinds of space, and joined files a byte-order mark in the middle.
    let line = line.replace(|char: char| char.is_whitespace() || char == '\u{feff}', " ");
    let mut words = shlex::split(&line).context("a quote or a backslash is left open; close it")?;
    match words.first().map(String::as_str) {
        None => return Ok(words),
        // Debian ships this line, and skips it so that the service stays in the foreground.
        Some("-d") => drop(words.remove(0)),
        Some("logfile") => words[0].insert_str(0, "--"),
        Some(word) if word.starts_with('-') => {}
        Some(word) => bail!("{word:?} is not a flag; write one as in `-m 64`, or put # before it"),
    }
    ensure!(words.iter().all(|word| word != "--"), "`--` would hide the flags after it; remove it");
    let program = std::iter::once("windrow");
    let cli = Cli::<T>::try_parse_from(program.chain(words.iter().map(String::as_str)));
    let cli = cli.map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            anyhow!("{:?} starts no server; remove it", line.trim())
        }
        _ => anyhow!("{} (see `windrow --help`)", describe(&error)),
    })?;
    ensure!(cli.serve.config.is_none(), "one file cannot name another; put its flags here");
    Ok(words)
}

/// One line about a mistake. clap's own message ends with a usage summary for a command line.
fn describe(error: &clap::Error) -> String {
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (flag, value) = (context(ContextKind::InvalidArg), context(ContextKind::InvalidValue));
    let mistake = match error.kind() {
        ErrorKind::UnknownArgument => format!("unexpected argument '{flag}' found"),
        ErrorKind::InvalidValue if value.is_empty() => {
            format!("a value is required for '{flag}' but none was supplied")
        }
        ErrorKind::InvalidValue | ErrorKind::ValueValidation => {
            format!("invalid value '{value}' for '{flag}'")
        }
        ErrorKind::TooManyValues => format!("unexpected value '{value}' for '{flag}'"),
        ErrorKind::ArgumentConflict if !flag.is_empty() => {
            format!(
                "the argument '{flag}' cannot be used with '{}'",
                context(ContextKind::PriorArg)
            )
        }
        kind => kind.to_string(),
    };
    match (error.source(), context(ContextKind::ValidValue)) {
        (Some(cause), _) => format!("{mistake}: {cause}"),
        (None, choices) if !choices.is_empty() => format!("{mistake}: give one of {choices}"),
        (None, _) => mistake,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Subcommand)]
    enum NoTool {}

    fn arguments(bytes: &[u8]) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        super::arguments::<NoTool>(&read_text(file.path())?)
    }

    const SAMPLE: &str = "# Don't edit: café\n-d\n\nlogfile /var/log/m.log\n-m 64# RAM\n\
        -l 127.0.0.1 -M\n-P '/run/a b/m\\#'\n-e /a\\#b\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let expected = "--logfile|/var/log/m.log|-m|64|-l|127.0.0.1|-M|-P|/run/a b/m\\#|-e|/a#b";
        let marked = format!("\u{feff}{SAMPLE}");
        let forms: [Vec<u8>; 11] = [
            SAMPLE.into(),
            SAMPLE.trim_end().into(),
            SAMPLE.replace('\n', "\r\n").into(),
            SAMPLE.replace('\n', "\r").into(),
            SAMPLE.replace('\n', " \t\n  ").replace("-m ", "-m\u{a0}\t").into(),
            SAMPLE.chars().map(|char| char as u8).collect(),
            marked.clone().into(),
            format!("\u{feff}{marked}").into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).chain([b'\n']).collect(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for form in forms {
            assert_eq!(arguments(&form).unwrap().join("|"), expected);
        }
    }

    #[test]
    fn a_mistake_is_given_its_line() {
        for (line, cause) in [
            (&b"-m lots"[..], "is not a size"),
            (b"-m", "a value is required"),
            (b"-q", "unexpected argument '-q'"),
            (b"PORT=11211", "is not a flag"),
            (b"-P 'open", "left open"),
            (b"-P caf\xe9", "not UTF-8"),
            (b"--net fast", "'fast' for '--net <NET>': give one of epoll, uring"),
            (b"--compress=yes", "unexpected value 'yes' for '--compress'"),
            (b"-M --tenants", "'--disable-evictions' cannot be used with '--tenants'"),
            (b"-v --", "would hide the flags"),
            (b"-V", "starts no server"),
            (b"-h", "starts no server"),
            (b"--config other", "cannot name another"),
        ] {
            let error = arguments(&[b"-v\r\n\r\n", line].concat()).unwrap_err();
            let message = format!("{error:#}");
            assert!(message.starts_with("line 3: ") && message.contains(cause), "{message}");
        }
    }
}
