//! Uses a store from two threads, without the server. Each run finds what the last one left.
//!
//! ```sh
//! cargo run -p windrow-engine --example embed -- example.windrow:64M
//! ```

use std::error::Error;
use std::time::Duration;

use windrow_engine::{Config, Db};

fn main() -> Result<(), Box<dyn Error>> {
    let device = std::env::args().nth(1).ok_or("name a device, as in example.windrow:64M")?;
    let mut config = Config::new(vec![device.parse()?]);
    config.cores = 2;
    config.evict = false;
    let db = Db::open(&config)?;
    let handle = db.handle();

    let runs = match handle.get(b"runs")? {
        Some(text) => String::from_utf8(text)?.parse::<u64>()? + 1,
        None => 1,
    };
    handle.put(b"runs", runs.to_string().as_bytes(), None)?;
    handle.flush()?;
    println!("this is run {runs}");

    let other = db.handle();
    let thread = std::thread::spawn(move || other.put(b"picture", &vec![7; 3 << 20], None));
    handle.put(b"token", b"good for an hour", Some(Duration::from_secs(3600)))?;
    handle.put(b"draft", b"soon gone", None)?;
    handle.delete(b"draft")?;
    thread.join().expect("the thread does not panic")?;

    let keys = ["token", "picture", "draft"];
    for (key, value) in keys.iter().zip(handle.get_many(&keys)?) {
        match value {
            Some(value) => println!("{key} has {} bytes", value.len()),
            None => println!("{key} has no value"),
        }
    }
    Ok(db.close()?)
}
