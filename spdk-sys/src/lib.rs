//! A thin binding to an installed SPDK's environment and NVMe driver. Without the feature `spdk`
//! it is empty.
//!
//! The functions are those of the C shim in `shim/`, which keeps SPDK's structures to itself: their
//! layouts change between releases. Every `int` that reports a failure is a negated error number.

#![cfg(feature = "spdk")]
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};

/// A connected NVMe controller, known only by pointer.
#[repr(C)]
pub struct Controller([u8; 0]);

/// An I/O queue pair, known only by pointer. One thread at a time may use it.
#[repr(C)]
pub struct Queue([u8; 0]);

/// Where a controller is.
#[repr(C)]
pub struct Address {
    /// A PCI address, or a numeric IP address.
    pub address: *const c_char,
    /// The subsystem's name over TCP, and null for PCIe.
    pub nqn: *const c_char,
    /// The TCP port.
    pub port: u16,
}

/// A namespace's format and abilities.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Namespace {
    /// Its size.
    pub sectors: u64,
    /// Its number on the controller.
    pub id: u32,
    /// The data in a sector.
    pub sector_bytes: u32,
    /// The metadata that goes with each sector.
    pub metadata_bytes: u32,
    /// The driver splits a transfer into commands of at most this size.
    pub unsplit_bytes: u32,
    /// Its preferred write granularity (NPWG), or 0 if it states none.
    pub write_granularity_bytes: u32,
    /// The most that [`windrow_deallocate`] takes, which is 0 if the drive has no such command.
    pub deallocate_sectors_max: u32,
    /// The delays that a status can ask for before its command is sent again.
    pub retry_delays_ms: [u32; 3],
    /// Its UUID or NGUID, or zeros if it has neither.
    pub unique_id: [u8; 16],
    /// Whether it has the plain NVM command set, and not zones or keys.
    pub conventional: bool,
    /// Whether a finished write can be lost until a flush.
    pub volatile_cache: bool,
    /// Whether one host can reserve it for writing.
    pub reservable: bool,
}

/// A command that has ended. It succeeded if both parts of its status are zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Finished {
    /// The slot that it was submitted in, which is now free.
    pub slot: u16,
    /// NVMe's status code type.
    pub status_type: u8,
    /// NVMe's status code.
    pub status_code: u8,
    /// Which of [`Namespace::retry_delays_ms`] applies, from 1, or 0 for none.
    pub retry_delay: u8,
    /// Whether the same command would fail again.
    pub do_not_retry: bool,
}

/// Takes a line of SPDK's or DPDK's log, on any thread. `text` is valid during the call.
pub type Log = unsafe extern "C" fn(is_error: bool, text: *const u8, bytes: usize);

unsafe extern "C" {
    /// Starts the environment: once in a process, and before any other call. With a `heap_mib` it
    /// has that much ordinary memory and no PCIe; with 0 it takes huge pages as it needs them.
    /// `lcores` is DPDK's `--lcores`. The calling thread is left pinned, with its signals blocked.
    pub fn windrow_env_start(lcores: *const c_char, heap_mib: u32, log: Log) -> c_int;

    /// Zeroed, page-aligned memory that a PCIe controller can reach, or null. It is on the NUMA
    /// `node` if that has room, and -1 is any.
    pub fn windrow_dma_allocate(bytes: usize, node: c_int) -> *mut c_void;

    /// Frees what [`windrow_dma_allocate`] returned.
    pub fn windrow_dma_free(memory: *mut c_void);

    /// Connects to a controller, or returns null. `timeout_ms` bounds each step, and later admin
    /// commands too. No other thread may connect or detach meanwhile. `was_reached` tells whether the
    /// host got as far as starting the controller.
    pub fn windrow_connect(
        address: &Address,
        timeout_ms: u32,
        keep_alive_ms: u32,
        was_reached: &mut bool,
    ) -> *mut Controller;

    /// Describes a namespace, or for an `id` of 0 the first active one. False means that there is
    /// none. Serving the admin queue can change it.
    pub fn windrow_namespace(controller: *mut Controller, id: u32, out: &mut Namespace) -> bool;

    /// Reads the health log page, and serves the admin queue meanwhile. False means that it did not
    /// come in time.
    pub fn windrow_health(
        controller: *mut Controller,
        timeout_ms: u32,
        page: &mut [u8; 512],
    ) -> bool;

    /// Tells the controller that it may ask for a delay before a retry. False means that it has not
    /// agreed.
    pub fn windrow_accept_retry_delays(controller: *mut Controller, timeout_ms: u32) -> bool;

    /// Whether the kernel wants a PCIe controller back, because it is being removed or has been.
    pub fn windrow_is_removed(controller: *mut Controller) -> bool;

    /// How many I/O queue pairs the controller grants.
    pub fn windrow_queue_count(controller: *mut Controller) -> u32;

    /// Serves the admin queue and the keep-alive. False means that the controller is dead.
    pub fn windrow_poll_admin(controller: *mut Controller) -> bool;

    /// Gives up on a controller, and cuts a PCIe one off from memory. False means that it may
    /// still reach memory.
    pub fn windrow_fail(controller: *mut Controller) -> bool;

    /// Shuts down and frees a controller whose queues are closed. No other thread may connect or
    /// detach meanwhile.
    pub fn windrow_detach(controller: *mut Controller, timeout_ms: u32);

    /// Makes a queue pair, or returns null. A command in flight holds one of `slots`, and one of
    /// the driver's `requests`, plus one for each piece if it is split.
    pub fn windrow_queue_open(
        controller: *mut Controller,
        namespace_id: u32,
        slots: u16,
        requests: u32,
    ) -> *mut Queue;

    /// Frees a queue pair and forgets its commands. A PCIe controller may go on with them, unless
    /// [`windrow_fail`] has cut it off.
    pub fn windrow_queue_close(queue: *mut Queue);

    /// Queues a read in a free slot. `-ENOMEM` means that the driver's requests have run out.
    pub fn windrow_read(
        queue: *mut Queue,
        slot: u16,
        buffer: *mut u8,
        first: u64,
        sectors: u32,
    ) -> c_int;

    /// Queues a write, like [`windrow_read`].
    pub fn windrow_write(
        queue: *mut Queue,
        slot: u16,
        buffer: *const u8,
        first: u64,
        sectors: u32,
    ) -> c_int;

    /// Queues a flush, like [`windrow_read`].
    pub fn windrow_flush(queue: *mut Queue, slot: u16) -> c_int;

    /// Queues the deallocation of one range, like [`windrow_read`].
    pub fn windrow_deallocate(queue: *mut Queue, slot: u16, first: u64, sectors: u32) -> c_int;

    /// Queues any other command of the namespace's, with its dwords 10 and 11, like [`windrow_read`].
    pub fn windrow_command(
        queue: *mut Queue,
        slot: u16,
        opcode: u8,
        word_10: u32,
        word_11: u32,
        buffer: *mut u8,
        bytes: u32,
    ) -> c_int;

    /// Sends the queued commands, writes those that have ended to `out`, which has room for every
    /// slot, and returns their count. A failure means that the queue is dead.
    pub fn windrow_queue_poll(queue: *mut Queue, out: *mut Finished) -> c_int;

    /// A status in words, as a static string.
    pub safe fn windrow_status_text(status_type: u8, status_code: u8) -> *const c_char;
}
