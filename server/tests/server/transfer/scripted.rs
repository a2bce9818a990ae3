//! A stand-in for memcached, for the moments and the faults that a real one cannot be made to have.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};

/// Serves one connection after another. `script` gives the reply to each line but `version` and
/// `mn`, with `|` for a line end. A reply that ends in `!` closes the connection.
pub fn serve(mut script: impl FnMut(&str) -> String + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                let reply = match line.as_str() {
                    "version" => "VERSION 1.6.18|".to_owned(),
                    "mn" => "MN|".to_owned(),
                    line => script(line),
                };
                let bytes = reply.trim_end_matches('!').replace('|', "\r\n");
                if (&stream).write_all(bytes.as_bytes()).is_err() || reply.ends_with('!') {
                    break;
                }
            }
        }
    });
    address
}

/// A source that lists `keys`. `script` gives the reply to an `mg`, from its key and whether it
/// wants the value, with `@` for its opaque.
pub fn source(
    keys: &str,
    mut script: impl FnMut(&str, bool) -> String + Send + 'static,
) -> SocketAddr {
    let listing: String = keys.split(' ').map(|key| format!("key={key} size=1|")).collect();
    serve(move |line| match line.split(' ').collect::<Vec<_>>()[..] {
        ["stats"] => "END|".to_owned(),
        ["lru_crawler", "metadump", "hash"] => format!("OK|{listing}END|"),
        ["mg", key, ref flags @ ..] => {
            let opaque = flags.iter().find(|flag| flag.starts_with('O')).unwrap();
            script(key, flags.contains(&"v")).replace('@', opaque)
        }
        _ => panic!("the source was sent {line}"),
    })
}
