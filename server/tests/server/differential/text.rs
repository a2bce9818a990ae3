//! Random text and meta commands.

use base64::Engine;

use super::{KEYS, Script};

/// A line, as its words, and the value that follows it.
pub(super) struct Command {
    pub words: Vec<String>,
    pub value: Option<Vec<u8>>,
}

impl Script<'_> {
    pub(super) fn text(&mut self, first: bool) {
        let (key, arithmetic) = self.target(first);
        let mut command = if self.random.bool() {
            self.classic(key, arithmetic)
        } else {
            self.meta(key, arithmetic)
        };
        if let Some(value) = &mut command.value {
            value.extend(b"\r\n");
        }
        if self.is_current && self.random.u8(..5) == 0 {
            self.mutate(&mut command);
        }
        let (gap, end) = (self.pick(&[" ", " ", "  "]), self.pick(&["\r\n", "\r\n", "\n", " \n"]));
        self.out.extend((command.words.join(gap) + end).bytes());
        self.out.extend(command.value.unwrap_or_default());
    }

    fn classic(&mut self, key: usize, arithmetic: bool) -> Command {
        let (name, exptime) = (KEYS[key], self.signed_exptime());
        let noreply = self.pick(&["", "", "", " noreply"]);
        let mut value = None;
        let line = match self.random.u8(..100) {
            _ if arithmetic => {
                format!("{} {name} {}{noreply}", self.pick(&["incr", "decr"]), self.delta())
            }
            0 => format!("flush_all{noreply}"),
            1..25 => format!("{} {name} {}", self.pick(&["get", "gets"]), self.pick(&KEYS)),
            25..30 => {
                format!("{} {exptime} {name} {}", self.pick(&["gat", "gats"]), self.pick(&KEYS))
            }
            30..35 => format!("touch {name} {exptime}{noreply}"),
            35..45 => {
                let times: &[_] = if self.is_current { &["", "", " 0", " 10"] } else { &[" 0"] };
                format!("delete {name}{}{noreply}", self.pick(times))
            }
            _ => {
                let verb =
                    self.pick(&["set", "set", "set", "add", "replace", "append", "prepend", "cas"]);
                let cas =
                    if verb == "cas" { format!(" {:020}", self.cas(key)) } else { String::new() };
                let (flags, bytes) =
                    (self.pick(&[0, 1, u32::MAX]), value.insert(self.value(key)).len());
                format!("{verb} {name} {flags} {exptime} {bytes}{cas}{noreply}")
            }
        };
        Command { words: line.split(' ').map(str::to_owned).collect(), value }
    }

    fn meta(&mut self, key: usize, arithmetic: bool) -> Command {
        let (verb, letters, newer_letters) = match self.random.u8(..10) {
            _ if arithmetic => ("ma", "CDJMNTOktcvq", "EPs"),
            0..5 => ("mg", "vvstcfkOqNRTu", "CELM"),
            5 => ("md", "CIIkOqT", "ExFv"),
            _ => ("ms", "CFIkOqTMc", "ENMst"),
        };
        let letters = [letters, if self.is_current { newer_letters } else { "" }].concat();
        let mut flags: Vec<_> =
            (0..self.random.usize(..7)).map(|_| self.pick(letters.as_bytes())).collect();
        if !self.is_current || self.random.u8(..20) != 0 {
            flags.sort_unstable();
            flags.dedup();
            self.random.shuffle(&mut flags);
        }
        // Older releases announce a number that they make, whatever `q` says.
        if !self.is_current && verb == "ma" && flags.contains(&b'N') {
            flags.retain(|&letter| letter != b'q');
        }
        // memcached loses the new expiry and CAS of a number that gains a digit.
        let must_fall = verb == "ma" && flags.iter().any(|letter| b"TE".contains(letter));
        if must_fall {
            flags.retain(|&letter| letter != b'M');
            flags.insert(0, b'M');
        }
        // In memcached, `x` keeps the CAS unless one of these gives a new one.
        if flags.contains(&b'x') {
            let renewal = self.pick(b"EI");
            flags.retain(|&letter| letter != renewal);
            flags.insert(0, renewal);
        }
        if flags.contains(&b'N') && flags.contains(&b'T') {
            flags.sort_by_key(|&letter| letter == b't');
        }
        // memcached echoes a key as it was stored, and windrow as it was asked for.
        let may_encode = verb != "ms" && (verb != "mg" || !flags.contains(&b'k'));
        let base64 = may_encode && self.random.u8(..4) == 0;
        let name = if base64 {
            base64::engine::general_purpose::STANDARD.encode(KEYS[key])
        } else {
            KEYS[key].to_owned()
        };
        let value = (verb == "ms").then(|| self.value(key));
        let mut words = vec![verb.to_owned(), name];
        words.extend(value.as_ref().map(|value| value.len().to_string()));
        for letter in flags {
            let token = match letter {
                b'C' => format!("{:020}", self.cas(key)),
                b'E' => ((1 << 61) + u64::from(self.random.u32(..))).to_string(),
                b'D' | b'J' => self.delta().to_string(),
                b'F' | b'O' => self.random.u32(..).to_string(),
                b'M' if must_fall => "D".to_owned(),
                b'M' if verb == "ma" => self.pick(&["I", "D", "+", "-", "Z"]).to_owned(),
                b'M' => self.pick(&["S", "E", "A", "P", "R", "Z"]).to_owned(),
                b'N' | b'T' => self.signed_exptime().to_string(),
                b'R' => self.pick(&["0", "500", "5000", "15000"]).to_owned(),
                _ => String::new(),
            };
            words.push(format!("{}{token}", char::from(letter)));
        }
        words.extend(base64.then(|| "b".to_owned()));
        Command { words, value }
    }

    fn signed_exptime(&mut self) -> i64 {
        if self.random.u8(..10) == 0 { -1 } else { self.exptime().into() }
    }
}
