//! A small memcached that misbehaves to order.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// What the mock does wrong, besides keeping what it is told to delete.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    /// Sends hits a byte at a time, which is allowed.
    Dribbles,
    Forgets,
    KeepsFirstValue,
    FlipsABit,
    ShortensValue,
    GivesAnotherKeysValue,
    NamesAnotherKey,
    HangsUpMidReply,
    StallsMidReply,
    TalksNonsense,
    AnswersGetWithStored,
    RefusesSets,
}

type Items = Mutex<HashMap<String, Vec<u8>>>;

/// Serves on loopback until the test process ends.
pub fn mock(fault: Fault) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let items = Arc::new(Items::default());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let items = items.clone();
            thread::spawn(move || serve(&stream, &items, fault));
        }
    });
    address
}

fn serve(mut stream: &TcpStream, items: &Items, fault: Fault) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = String::new();
        reader.read_line(&mut line)?;
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["set", key, "0", "0", bytes] => {
                let mut value = vec![0; bytes.parse().unwrap()];
                reader.read_exact(&mut value)?;
                reader.read_exact(&mut [0; 2])?;
                stream.write_all(set(items, key, value, fault))?;
            }
            ["delete", _] => stream.write_all(b"DELETED\r\n")?,
            ["get", key] => {
                let reply = get(items, key, fault);
                let half = &reply[..reply.len() / 2];
                match fault {
                    Fault::Dribbles => reply.chunks(1).try_for_each(|b| stream.write_all(b))?,
                    Fault::HangsUpMidReply => return stream.write_all(half),
                    Fault::StallsMidReply => stream.write_all(half)?,
                    _ => stream.write_all(&reply)?,
                }
            }
            _ => return Ok(()),
        }
    }
}

fn set(items: &Items, key: &str, value: Vec<u8>, fault: Fault) -> &'static [u8] {
    let mut items = items.lock().unwrap();
    match fault {
        Fault::RefusesSets => return b"SERVER_ERROR out of memory storing object\r\n",
        Fault::Forgets => {}
        Fault::KeepsFirstValue if items.contains_key(key) => {}
        _ => drop(items.insert(key.to_owned(), value)),
    }
    b"STORED\r\n"
}

fn get(items: &Items, mut key: &str, fault: Fault) -> Vec<u8> {
    let items = items.lock().unwrap();
    let Some(mut value) = items.get(key).cloned() else { return b"END\r\n".into() };
    let another = || items.iter().find(|(name, _)| *name != key).unwrap();
    match fault {
        Fault::FlipsABit => *value.last_mut().unwrap() ^= 1,
        Fault::ShortensValue => value.truncate(value.len() - 1),
        Fault::GivesAnotherKeysValue => value = another().1.clone(),
        Fault::NamesAnotherKey => key = "other",
        Fault::TalksNonsense => return b"HTTP/1.1 400 Bad Request\r\n".into(),
        Fault::AnswersGetWithStored => return b"STORED\r\n".into(),
        _ => {}
    }
    [format!("VALUE {key} 0 {}\r\n", value.len()).as_bytes(), &value, b"\r\nEND\r\n"].concat()
}
