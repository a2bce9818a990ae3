//! Fixed requests in the text and meta protocols, and memcached's replies to them. `|` stands for a
//! line end. Each transcript starts from an empty store.

use std::time::Duration;

use crate::support::{Client, Memcached, PATHS, Server};

const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format|";
const BAD_CHUNK: &str = "CLIENT_ERROR bad data chunk|";
const BAD_EXPTIME: &str = "CLIENT_ERROR invalid exptime argument|";
const BAD_DELTA: &str = "CLIENT_ERROR invalid numeric delta argument|";
const BAD_TOKEN: &str = "CLIENT_ERROR bad token in command line format|";
const BAD_MA_FLAG: &str = "CLIENT_ERROR invalid or duplicate flag|";

type Transcripts = Vec<(String, String)>;

/// These hold for older releases of memcached too.
fn lasting() -> Transcripts {
    let long_key = "k".repeat(251);
    let fixed = [
        ("set k 5 0 2|ab|get k|", "STORED|VALUE k 5 2|ab|END|"),
        (
            "set k 4294967295 0 0||get k x k|",
            "STORED|VALUE k 4294967295 0||VALUE k 4294967295 0||END|",
        ),
        ("add k 0 0 1|a|add k 0 0 1|b|get k|", "STORED|NOT_STORED|VALUE k 0 1|a|END|"),
        (
            "replace k 0 0 1|a|set k 0 0 1|b|replace k 1 0 1|c|get k|",
            "NOT_STORED|STORED|STORED|VALUE k 1 1|c|END|",
        ),
        ("append k 0 0 1|a|prepend k 0 0 1|a|get k|", "NOT_STORED|NOT_STORED|END|"),
        (
            "set k 4 0 1|b|append k 9 0 1|c|prepend k 9 -1 1|a|get k|",
            "STORED|STORED|STORED|VALUE k 4 3|abc|END|",
        ),
        ("cas k 0 0 1 0|a|set k 0 0 1|a|cas k 0 0 1 0|b|", "NOT_FOUND|STORED|EXISTS|"),
        ("incr k 1|decr k 1|touch k 1|delete k|", "NOT_FOUND|NOT_FOUND|NOT_FOUND|NOT_FOUND|"),
        ("set k 3 0 1|9|incr k 1|decr k 3|get k|decr k 99|", "STORED|10|7|VALUE k 3 2|7 |END|0|"),
        (
            "set k 0 0 2|-1|incr k 1|",
            "STORED|CLIENT_ERROR cannot increment or decrement non-numeric value|",
        ),
        (
            "set k 0 0 2|1a|incr k 1|set k 0 0 0||incr k 1|",
            "STORED|CLIENT_ERROR cannot increment or decrement non-numeric value|\
             STORED|CLIENT_ERROR cannot increment or decrement non-numeric value|",
        ),
        ("set k 0 0 1|a|delete k|delete k 0|get k|", "STORED|DELETED|NOT_FOUND|END|"),
        (
            "set k 0 0 1|a|touch k 100|gat 100 k x|touch k -1|get k|",
            "STORED|TOUCHED|VALUE k 0 1|a|END|TOUCHED|END|",
        ),
        ("set k 0 0 1|a|gat -1 k|get k|", "STORED|VALUE k 0 1|a|END|END|"),
        ("set k 0 0 1|a|set k 0 -1 1|b|get k|add k 0 0 1|c|", "STORED|STORED|END|STORED|"),
        (
            "set k 0 2592001 1|a|get k|set k 0 2592000 1|b|get k|",
            "STORED|END|STORED|VALUE k 0 1|b|END|",
        ),
        (
            "set k 0 0 1|a|flush_all|get k|set k 0 0 1|b|get k|",
            "STORED|OK|END|STORED|VALUE k 0 1|b|END|",
        ),
        ("set k 0 0 1 noreply|a|add k 0 0 1 noreply|b|get k|", "VALUE k 0 1|a|END|"),
        ("set k 0 0 1|a|incr k 1 noreply|delete k noreply|get k|", "STORED|END|"),
        (
            "set k 0 0 1|a|delete k noreply|set k 0 0 1 noreply|b|get k|",
            "STORED|VALUE k 0 1|b|END|",
        ),
        ("flush_all noreply|verbosity 0 noreply|", ""),
        ("set \x10\x7f\t 0 0 1\na|get   \x10\x7f\t  \n", "STORED|VALUE \x10\x7f\t 0 1|a|END|"),
        ("bogus|GET k|stats bogus|", &"ERROR|".repeat(3)),
        ("incr k x noreply|touch k x noreply|", ""),
        ("incr k x|decr k -1|incr k 18446744073709551616|", &BAD_DELTA.repeat(3)),
        ("touch k x|gat x k|flush_all x|", &BAD_EXPTIME.repeat(3)),
        (&format!("incr {long_key} 1|delete {long_key}|verbosity x|"), &BAD_FORMAT.repeat(3)),
        // The next command starts two bytes after a value's declared length.
        ("set k 0 0 1|abcget k|", &format!("{BAD_CHUNK}END|")),
        ("set k 0 0 1|a\nget k|get k|", &format!("{BAD_CHUNK}ERROR|END|")),
        ("set k 0 0 1|a|set k 0 0 1 noreply|bcdget k|", "STORED|VALUE k 0 1|a|END|"),
        // A classic storage command cuts its flags and its expiry to 32 bits.
        ("set k 4294967301 4294967296 1|a|mg k f t|", "STORED|HD f5 t-1|"),
        ("set k +5 +0 1|a|mg k f|set k 0 2147483648 1|a|get k|", "STORED|HD f5|STORED|END|"),
        (&format!("set {0} 0 0 1|a|delete {0}|", &long_key[1..]), "STORED|DELETED|"),
    ];
    fixed.map(|(requests, replies)| (requests.to_owned(), replies.to_owned())).into()
}

/// Only the release that windrow follows can confirm these.
fn current() -> Transcripts {
    let (long_key, opaque) = ("k".repeat(251), "o".repeat(31));
    let flags = |count| " P".repeat(count);
    let fixed = [
        // Before 1.6.22, memcached refuses so large a number by chance.
        ("set k 0 0 20|18446744073709551615|incr k 2|", "STORED|1|"),
        // A refused value is skipped.
        (
            &format!("set k 0 0 1|a|set {long_key} 0 0 8|delete k|mg k|")[..],
            &format!("STORED|{BAD_FORMAT}HD|")[..],
        ),
        ("set k x 0 2|mn|add k 0 x 2|mn|set k -1 0 2|mn|cas k 0 0 2 x|mn|", &BAD_FORMAT.repeat(4)),
        (&format!("cas k 0 0 2|mn|ms {long_key} 2|mn|ms k 2 F-1|mn|"), &BAD_FORMAT.repeat(3)),
        ("set k x 0 2 noreply|mn|cas k 0 0 2 noreply|mn|", ""),
        ("set k x 0 2|mnxxget k|ms k 2 F-1|mn\n\rget k|", &format!("{BAD_FORMAT}END|").repeat(2)),
        // What is left of a value that is longer than declared is the next line.
        ("set k 0 0 1|abc|get k|", &format!("{BAD_CHUNK}{BAD_FORMAT}END|")),
        ("ms k 1 q|abcmn|mg k|", &format!("{BAD_CHUNK}MN|EN|")),
        // A command with no valid length has no value.
        (
            "set k 0 0 -1|mn|set k 0 0|mn|set k|mn|cas k 0 0 x 1|mn|ms k S5|mn|ms k|mn|",
            &format!("{BAD_FORMAT}MN|").repeat(6),
        ),
        (
            "set k 0 0 +2|mn|set k 0 0 2147483646|mn|set k 0 0 4294967298 noreply|mn|",
            &format!("{BAD_FORMAT}MN|").repeat(3),
        ),
        // Numbers are plain digits, and in range.
        (
            "set k 0 0 1|a|touch k 2147483648|gat 4294967296 k|flush_all -2147483649|mg k t|",
            &format!("STORED|{}HD t-1|", BAD_EXPTIME.repeat(3)),
        ),
        ("touch k +1|touch k \t1|touch k 000000000001|", &BAD_EXPTIME.repeat(3)),
        ("touch k 2147483647|touch k -2147483648|touch k 00000000001|", &"NOT_FOUND|".repeat(3)),
        ("incr k +1|incr k -0|incr k 00000000000000000000001|", &BAD_DELTA.repeat(3)),
        ("mg k T2147483648|mg k N+1|mg k R|md k C-1|ms k 1 E+1|a|", &BAD_TOKEN.repeat(5)),
        (
            "ms k 1 F4294967296|a|cas k 0 0 1 +1|a|verbosity 4294967296|stats cachedump 1 +1|",
            &BAD_FORMAT.repeat(4),
        ),
        // Words that a command has no use for are ignored.
        ("set k 0 0 1|a|delete k 10|delete k x y|get k|", "STORED|DELETED|NOT_FOUND|END|"),
        ("set k 0 0 1|a|delete k 10 noreply|get k|", "STORED|END|"),
        (
            "set k 0 0 1 x y|1|incr k 1 x y|touch k 0 x y|verbosity 0 x y|flush_all 0 x y|get k|",
            "STORED|2|TOUCHED|OK|OK|END|",
        ),
        ("ms k 1 MSet|1|ms k 1 MAppend|0|ma k MDecr v|mg k M|", "HD|HD|VA 1|9|HD|"),
        // A last word of `noreply` counts, whatever else it is.
        ("set noreply 0 0 1|a|delete noreply|get noreply|", "STORED|END|"),
        ("incr k noreply|verbosity noreply|bogus noreply|noreply|lru_crawler noreply|", ""),
        // A line that is too short is malformed, and not unknown.
        ("|a|mn\nget|gat 1|set|incr k|touch k|delete|verbosity|", &BAD_FORMAT.repeat(10)),
        ("mg|ms|md|ma|me|incr noreply|", &BAD_FORMAT.repeat(6)),
        ("ab|  | get k| mg k| verbosity 0| flush_all|", "ERROR|ERROR|ERROR|ERROR|OK|OK|"),
        // The wording of errors, and which comes first.
        ("shutdown|shutdown now|", &"SERVER_ERROR: shutdown not enabled|".repeat(2)),
        ("mg k y !|md k -|ma k é|me k ~|", &BAD_FORMAT.repeat(4)),
        (
            "md k y|md k q q|md ! b|",
            "CLIENT_ERROR invalid flag|CLIENT_ERROR duplicate flag|CLIENT_ERROR error decoding key|",
        ),
        (&format!("ma k y|ma k Dx|ma {long_key}|ma k{}|", flags(19)), &BAD_MA_FLAG.repeat(4)),
        (
            &format!("mg k{0}|md k{0}|ms k 1{1}|a|mg k{1}|", flags(19), flags(18)),
            &("CLIENT_ERROR options flags are too long|".repeat(3)
                + "CLIENT_ERROR duplicate flag|"),
        ),
        (
            "ms k 1 M|a|ma k M|",
            "CLIENT_ERROR invalid mode for ms M token|CLIENT_ERROR invalid mode for ma M token|",
        ),
        (
            &format!("md k O{opaque}|md k O{opaque}o|"),
            &format!("NF O{opaque}|CLIENT_ERROR opaque token too long|"),
        ),
        // Newer features.
        ("set a\0b 0 0 1|a|get a a\0b|", "STORED|VALUE a\0b 0 1|a|END|"),
        ("ms k 1 E7 c|a|mg k c|mg k C7 v|mg k C8 v|", "HD c7|HD c7|HD|VA 1|a|"),
        ("ms k 1 E0|a|mg k C0 v|mg n N0 E5 C5 v|", "HD|VA 1|a|HD W|"),
        (
            "mg k N30 E9 c|ma n N0 E3 c|ma n E4 c v|md n I E5|mg n c|",
            "HD c9 W|HD c3|VA 1 c4|1|HD|HD c5 X W|",
        ),
        ("ms k 1 MA|a|ms k 1 MA N0 s|a|ms k 2 MP N0 s|bc|mg k v|", "NS|HD s1|HD s3|VA 3|bca|"),
        (
            "ms k 1 F5|a|md k x F6|mg k v f|md k x I|mg k s|md y x|",
            "HD|HD|VA 0 f6||HD|HD s0 X W|NF|",
        ),
        ("ma n N0 J5 q|mn|mg n v|", "MN|VA 1|5|"),
    ];
    fixed.map(|(requests, replies)| (requests.to_owned(), replies.to_owned())).into()
}

fn check(transcripts: &Transcripts, mut client: Client, send: impl Fn(&mut Client, &[u8])) {
    for (requests, replies) in transcripts {
        assert_eq!(client.ask("flush_all"), "OK");
        send(&mut client, format!("{requests}version|").replace('|', "\r\n").as_bytes());
        assert_eq!(client.replies(), *replies, "in reply to {requests:?}");
    }
}

#[test]
fn transcripts_hold_whole_and_in_pieces() {
    let all = [lasting(), current()].concat();
    for paths in PATHS {
        let server = Server::fresh(paths);
        check(&all, server.client(), |client, bytes| client.send(bytes));
        check(&all, server.client(), |client, bytes| {
            for piece in bytes.chunks(1 + bytes.len() / 100) {
                client.send(piece);
                std::thread::sleep(Duration::from_micros(100));
            }
        });
    }
}

#[test]
fn memcached_agrees_with_the_transcripts() {
    let Some(memcached) = Memcached::start() else { return };
    let judged = if memcached.is_current() { [lasting(), current()].concat() } else { lasting() };
    check(&judged, memcached.client(), |client, bytes| client.send(bytes));
}
