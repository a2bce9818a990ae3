//! Random text and meta commands.

use base64::Engine;

use super::{KEYS, Script};

const EXPTIMES: [&str; 6] = ["0", "0", "10000", "20000", "-1", "2592001"];
/// memcached reports nonsense as the time left of an item that has just expired.
const LASTING: [&str; 3] = ["0", "10000", "20000"];
/// None may be an expiry that comes during the test, as the servers' seconds tick apart.
const JUNK: [&str; 8] = ["y", "-1", "1x", "99999999999999999999", "noreply", "0", "", "\t10000"];

impl Script<'_> {
    pub(super) fn text(&mut self, first: bool) {
        let arithmetic = first && self.random.bool();
        let key = self.key(arithmetic);
        let (mut words, value) = if self.random.bool() {
            self.classic(key, arithmetic)
        } else {
            self.meta(key, arithmetic)
        };
        let is_small = value.as_ref().is_none_or(|value| value.len() < 100);
        // A length that grew would swallow the end of the round, so those words are left alone.
        let length_at = value.as_ref().map(|_| if words[0] == "ms" { 2 } else { 4 });
        let mut tail: &[u8] = b"\r\n";
        match self.random.u8(..60) {
            0 if is_small && words.len() > 2 => {
                let at = self.random.usize(2..words.len());
                let junk = self.pick(&JUNK);
                if Some(at) != length_at
                    && !(junk.is_empty() && value.is_some())
                    && words[0] != "flush_all"
                {
                    words[at] = junk.to_owned();
                }
            }
            1 if is_small => words.truncate(self.random.usize(..words.len())),
            2 if is_small && words[0] != "flush_all" => words.push(self.pick(&JUNK).to_owned()),
            3 if is_small => tail = b"X\r\n",
            4 if is_small => words[0] = words[0].to_uppercase(),
            _ => {}
        }
        let (gap, end) = (self.pick(&[" ", " ", "  "]), self.pick(&["\r\n", "\r\n", "\n"]));
        self.out.extend((words.join(gap) + end).bytes());
        if let Some(value) = value {
            self.out.extend(value.iter().chain(tail));
        }
    }

    fn classic(&mut self, key: usize, arithmetic: bool) -> (Vec<String>, Option<Vec<u8>>) {
        let (name, exptime) = (KEYS[key], self.pick(&EXPTIMES));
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
            35..45 => format!("delete {name}{}{noreply}", self.pick(&["", "", " 0"])),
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
        (line.split(' ').map(str::to_owned).collect(), value)
    }

    fn meta(&mut self, key: usize, arithmetic: bool) -> (Vec<String>, Option<Vec<u8>>) {
        let (verb, letters) = match self.random.u8(..10) {
            _ if arithmetic => ("ma", "CDJMNTOktcvq"),
            0..5 => ("mg", "vvstcfkOqNRTu"),
            5 => ("md", "CIIkOqT"),
            _ => ("ms", "CFIkOqTMc"),
        };
        let mut flags: Vec<_> =
            (0..self.random.usize(..6)).map(|_| self.pick(letters.as_bytes())).collect();
        if self.random.u8(..20) != 0 {
            flags.sort_unstable();
            flags.dedup();
            self.random.shuffle(&mut flags);
        }
        // Newer releases keep quiet about a number that they make.
        if verb == "ma" && flags.contains(&b'N') {
            flags.retain(|&letter| letter != b'q');
        }
        // memcached loses the new expiry of a number that gains a digit.
        let must_fall = verb == "ma" && flags.contains(&b'T');
        if must_fall {
            flags.retain(|&letter| letter != b'M');
            flags.insert(0, b'M');
        }
        if flags.contains(&b'N') && flags.contains(&b'T') {
            flags.sort_by_key(|&letter| letter == b't');
        }
        // memcached echoes a key as it was stored, and windrow as it was asked for.
        let base64 =
            (verb == "md" || (verb == "mg" && !flags.contains(&b'k'))) && self.random.u8(..4) == 0;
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
                b'D' | b'J' => self.delta().to_string(),
                b'F' | b'O' => self.random.u32(..).to_string(),
                b'M' if must_fall => "D".to_owned(),
                b'M' if verb == "ma" => self.pick(&["I", "D", "+", "-", "Z", ""]).to_owned(),
                b'M' => self.pick(&["S", "E", "A", "P", "R", "Z"]).to_owned(),
                b'N' | b'T' => self.pick(&LASTING).to_owned(),
                b'R' => self.pick(&["0", "5000", "15000"]).to_owned(),
                _ => String::new(),
            };
            words.push(format!("{}{token}", char::from(letter)));
        }
        words.extend(base64.then(|| "b".to_owned()));
        (words, value)
    }
}
