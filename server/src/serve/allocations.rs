//! Counts what the cores allocate while they serve gets.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};

use clap::Parser;

use crate::cli::Cli;
use crate::tools::Tool;

static BY_CORES: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut name = [0u8; 16];
        // SAFETY: the call writes a thread's name, which is at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        BY_CORES.fetch_add(name.starts_with(b"core-").into(), Ordering::Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Sends requests, and reads to the end of their replies.
fn exchange(socket: &mut UnixStream, requests: &str) -> usize {
    socket.write_all(format!("{requests}mn\r\n").as_bytes()).unwrap();
    let (mut replies, mut piece) = (Vec::new(), [0; 65_536]);
    while !replies.ends_with(b"MN\r\n") {
        let count = socket.read(&mut piece).unwrap();
        assert!(count > 0, "the server has gone");
        replies.extend_from_slice(&piece[..count]);
    }
    replies.len()
}

#[test]
fn a_get_allocates_nothing() {
    for flags in
        ["--net uring --backend uring", "--net epoll --backend aio --hot-cache 0 --compress"]
    {
        let folder = tempfile::tempdir().unwrap();
        let (path, store) = (folder.path().join("socket"), folder.path().join("store:64M"));
        let line = format!(
            "windrow -t 1 -A --durability always -s {} --device {} {flags}",
            path.display(),
            store.display()
        );
        let server =
            std::thread::spawn(move || super::run(&Cli::<Tool>::parse_from(line.split(' ')).serve));
        let mut socket = loop {
            assert!(!server.is_finished());
            match UnixStream::connect(&path) {
                Ok(socket) => break socket,
                Err(_) => std::thread::yield_now(),
            }
        };
        let sizes = [10, 1000, 8000, 60_000];
        for size in sizes {
            exchange(&mut socket, &format!("set k{size} 0 0 {size}\r\n{}\r\n", "v".repeat(size)));
        }
        let gets =
            sizes.map(|size| format!("get k{size} absent k{size}\r\nmg k{size} v c\r\n")).concat();
        let mut count = |rounds| {
            let before = BY_CORES.load(Ordering::Relaxed);
            (0..rounds).for_each(|_| assert!(exchange(&mut socket, &gets) > 3 * 69_010));
            BY_CORES.load(Ordering::Relaxed) - before
        };
        // Buffers grow at first, and the superblock is written once a second.
        assert!(count(50) > 0);
        let allocations = count(500);
        assert!(allocations < 50, "{allocations} allocations for 8,000 gets with {flags}");
        socket.write_all(b"shutdown\r\n").unwrap();
        server.join().unwrap().unwrap();
    }
}
