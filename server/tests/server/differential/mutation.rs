//! Spoils a text or meta command, mostly so that it is refused.
//!
//! No number is put after a value's length, and a command that has a value keeps its name.
//! Otherwise memcached runs the value as commands, and windrow does not.

use super::Script;
use super::text::Command;

/// Each is at the edge of a range or of a syntax. None is an expiry that comes during the test, as
/// the servers' seconds tick apart.
const NUMBERS: [&str; 18] = [
    "0",
    "-0",
    "-",
    "-1",
    "+10000",
    "\t10000",
    "10000\t",
    "00000010000",
    "000000010000",
    "0000000000000000010000",
    "00000000000000000010000",
    "2147483647",
    "2147483648",
    "-2147483648",
    "-2147483649",
    "4294967295",
    "4294977296",
    "18446744073709551615",
];
const NON_NUMBERS: [&str; 5] = ["y", "1x", "0x10", "18446744073709551616x", "noreply"];
/// None of these is a flag, but memcached finds that out only once it has read a value's length.
const NON_FLAGS: [&str; 4] = ["y", "noreply", "_", "1x"];
/// All are refused but the bare sign, which counts as zero.
const ODD_LENGTHS: [&str; 9] =
    ["-1", "-", "+1", "S5", "1x", "noreply", "000000000001", "2147483646", "4294967297"];
/// Each takes the place of a value's line end. What follows its first two bytes is run.
const BAD_ENDS: [&str; 7] = ["xx", "\rx", "x\n", "\n\r", "x\r\n", "\nget a\r\n", "xxdelete a\r\n"];
const ODD_LINES: &str = "|a|ab| |noreply|bogus noreply| get a| mg a|set|cas|ms|me|me a !|md|version x\
    |stats bogus|stats cachedump|stats cachedump 1 -1|stats cachedump 4294967296 0|lru_crawler\
    |lru_crawler noreply|shutdown|shutdown x|shutdown noreply|config get cluster|verbosity\
    | verbosity 0 x y|verbosity noreply|verbosity +0|verbosity 4294967296|flush_all x| flush_all\
    |flush_all -1|flush_all 0 x y|flush_all noreply x|flush_all x noreply|flush_all 2147483648\
    |mg ! b|md YQ b|ma = b|gat x|mg a N0 y O1 O1";

impl Script<'_> {
    pub(super) fn mutate(&mut self, Command { words, value }: &mut Command) {
        let verb = words[0].clone();
        let is_meta = verb.len() == 2;
        // A delay would make it come during the test.
        if verb == "flush_all" {
            return;
        }
        let at = self.random.usize(1..words.len());
        let length_at = if is_meta { 2 } else { 4 };
        // A value with no length is run, and a long line would end the connection.
        let may_run = value.as_ref().is_none_or(|value| value.len() < 100);
        match self.random.u8(..if value.is_some() { 15 } else { 12 }) {
            0 => {
                let line = self.pick(&ODD_LINES.split('|').collect::<Vec<_>>());
                (*words, *value) = (vec![line.to_owned()], None);
            }
            1 if may_run => words.truncate(at),
            1 => words.truncate(at.max(length_at + 1)),
            2 if value.is_none() => words[0] = verb.to_uppercase(),
            // In a list of keys, memcached also drops earlier replies.
            3 if !verb.starts_with('g') => words[1] = "k".repeat(self.pick(&[250, 251, 1000])),
            4 if is_meta => {
                let count = self.random.usize(19..26);
                words.resize(count, self.pick(&["P", "y"]).to_owned());
            }
            5 if verb == "ms" => words.push(self.pick(&NON_FLAGS).to_owned()),
            5 if verb != "delete" || words.len() < 5 => words.push(self.junk(false)),
            6 if verb == "md" => words.push(format!("O{}", "o".repeat(self.pick(&[31, 32])))),
            12 if may_run => words[length_at] = self.pick(&ODD_LENGTHS).to_owned(),
            12.. => {
                let value = value.as_mut().unwrap();
                value.truncate(value.len() - 2);
                value.extend(self.pick(&BAD_ENDS).bytes());
                // The command may be refused as well.
                if self.random.u8(..4) == 0 {
                    words[1] = "k".repeat(251);
                }
            }
            6.. if is_meta => {
                let Some(flag) = words.iter_mut().skip(2).nth(at / 2) else { return };
                let token = match &flag[..1] {
                    "M" if flag != "MD" => self.pick(&["", "Append", "Incr", "a"]).to_owned(),
                    "C" | "E" => self.junk(true),
                    "N" | "T" | "F" | "J" | "D" if self.random.u8(..9) > 0 => self.junk(false),
                    "N" | "T" | "F" | "J" | "D" | "R" => String::new(),
                    _ => return,
                };
                flag.replace_range(1.., &token);
            }
            6.. if verb.starts_with("gat") => words[1] = self.junk(false),
            6.. if at > 1 && (value.is_none() || at != length_at) => words[at] = self.junk(at == 5),
            _ => {}
        }
    }

    /// The servers count CAS values differently, so only 0 means the same to both.
    fn junk(&mut self, is_cas: bool) -> String {
        match self.random.u8(..4) {
            0 => self.pick(&NON_NUMBERS),
            _ if is_cas => self.pick(&["0", "-1", "+1", "18446744073709551616"]),
            _ => self.pick(&NUMBERS),
        }
        .to_owned()
    }
}
