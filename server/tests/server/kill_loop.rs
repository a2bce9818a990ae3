//! SIGKILL, again and again, under load on a log that wraps. Under half of the device is live, so
//! nothing is evicted.

mod writer;

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;

use fastrand::Rng;
use rustix::process::Signal;

use crate::support::{PATHS, Server, Setup};
use writer::{Promise, Writer};

const DEVICE_BYTES: u64 = 32 << 20;
const WRITERS: u64 = 4;

/// Kills the server in mid-load. Returns the segments it had reclaimed, and the records it had copied.
fn load_and_kill(server: Server, writers: &mut [Writer], random: &mut Rng) -> [u64; 2] {
    let is_before_commit = &AtomicBool::new(true);
    std::thread::scope(|scope| {
        let (replied, replies) = channel();
        for writer in writers {
            let (client, random, replied) = (server.client(), random.fork(), replied.clone());
            scope.spawn(move || writer.write(client.stream(), random, is_before_commit, &replied));
        }
        drop(replied);
        let await_replies = |count| {
            assert_eq!(replies.iter().take(count).count(), count, "the load ended early");
        };
        await_replies(random.usize(100..1500));
        // Otherwise a server that lost every key that had changed would pass.
        is_before_commit.store(false, Ordering::SeqCst);
        server.client().make_durable();
        replies.try_iter().for_each(drop);
        await_replies(random.usize(100..2500));
        let stats = server.client().stats();
        let stat = |name: &str| stats[name].parse::<u64>().unwrap();
        assert!(stat("bytes") < DEVICE_BYTES / 2, "so much is live that misses would be allowed");
        assert_eq!(["evictions", "badcrc_from_extstore"].map(stat), [0, 0]);
        await_replies(random.usize(0..50));
        let status = server.stop_with(Signal::KILL);
        assert_eq!(status.signal(), Some(Signal::KILL.as_raw()), "the server ended by itself");
        ["extstore_page_reclaims", "extstore_compact_rescues"].map(stat)
    })
}

fn survives_kills(flags: &str, promise: Promise, kills: usize, seed: u64) {
    let (setup, mut random) = (Setup::new(), Rng::with_seed(seed));
    let start = |number: usize| {
        let (cores, paths) = (1 + number % 2, PATHS[number / 2 % 2]);
        setup.start(&format!("--device store:{DEVICE_BYTES} {flags} -t {cores} {paths}"))
    };
    let mut writers: Vec<_> = (0..WRITERS).map(|number| Writer::new(number, promise)).collect();
    let (mut reclaims, mut copies) = (0, 0);
    let mut server = start(0);
    for kill in 1..=kills {
        let [reclaimed, copied] = load_and_kill(server, &mut writers, &mut random);
        (reclaims, copies) = (reclaims + reclaimed, copies + copied);
        if random.u8(0..4) == 0 {
            // The server listens before it recovers, so this kill tends to land in recovery.
            start(random.usize(0..4)).kill();
        }
        server = start(kill);
        let (mut client, context) = (server.client(), format!("seed {seed}, kill {kill}"));
        let present: u64 =
            writers.iter_mut().map(|writer| writer.verify(&mut client, &context)).sum();
        assert_eq!(client.stat("curr_items"), present, "{context}");
    }
    let segments = DEVICE_BYTES / (256 << 10);
    assert!(reclaims > 5 * segments, "only {reclaims} segments were reclaimed");
    assert!(copies > 50 * kills as u64, "only {copies} records were copied");
}

#[test]
fn by_default_a_key_has_its_acknowledged_value_or_is_a_miss() {
    survives_kills("", Promise::ValueOrMiss, 20, 3);
}

#[test]
fn a_store_that_evicts_nothing_keeps_every_acknowledged_change() {
    survives_kills("-M", Promise::Value, 12, 1);
}

#[test]
fn periodic_keeps_every_acknowledged_invalidation_and_gives_no_wrong_bytes() {
    survives_kills("--durability periodic", Promise::Invalidations, 12, 2);
}
