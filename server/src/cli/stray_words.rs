//! Words on the command line that are neither flags nor their values.
//!
//! memcached ignores them, so start-up files have them: systemd passes a shell's `>> LOG 2>&1` on
//! as it is. But a mistyped subcommand must not start a server.

use std::ffi::{OsStr, OsString};

use clap::Command;
use clap::error::ErrorKind;

/// Charts repeat the program's name among its arguments.
const PROGRAMS: [&str; 2] = ["memcached", "windrow"];

/// Ends the process if one of `words` was meant as a subcommand. `first` is the first argument.
pub fn refuse_subcommands(words: &[OsString], first: &OsStr, mut command: Command) {
    for word in words.iter().filter_map(|word| word.to_str()) {
        // This adds the subcommand `help`.
        command.build();
        let distance = |name: &&str| strsim::damerau_levenshtein(name, word);
        let nearest = command.get_subcommands().map(Command::get_name).min_by_key(distance);
        let is_name = word.starts_with(char::is_alphabetic) && !word.contains(['/', '=']);
        let advice = match nearest.filter(|name| distance(name) <= 1) {
            Some(name) => format!("for `windrow {name}`, put `{name}` before the flags"),
            None if word == first && is_name && !PROGRAMS.contains(&word) => {
                "`windrow --help` lists the subcommands".to_owned()
            }
            None => continue,
        };
        let message = format!("unrecognized subcommand '{word}'; {advice}");
        command.error(ErrorKind::InvalidSubcommand, message).exit();
    }
}
