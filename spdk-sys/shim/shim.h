/*
 * The structures that cross into Rust. SPDK's own stay on this side, where the compiler checks
 * them against the installed headers. src/lib.rs documents every field and function.
 */

#pragma once

#include <spdk/stdinc.h>

#include <spdk/env.h>
#include <spdk/nvme.h>
#include <spdk/version.h>

#if SPDK_VERSION_MAJOR < 26
#error "this SPDK is too old; install 26.05 (https://spdk.io/doc/getting_started.html)"
#endif

struct windrow_address {
	const char *address;
	const char *nqn;
	uint16_t port;
};

struct windrow_namespace {
	uint64_t sectors;
	uint32_t id;
	uint32_t sector_bytes;
	uint32_t metadata_bytes;
	uint32_t unsplit_bytes;
	uint32_t write_granularity_bytes;
	uint32_t deallocate_sectors_max;
	uint32_t retry_delays_ms[3];
	uint8_t unique_id[16];
	bool conventional;
	bool volatile_cache;
	bool reservable;
};

struct windrow_finished {
	uint16_t slot;
	uint8_t status_type;
	uint8_t status_code;
	uint8_t retry_delay;
	bool do_not_retry;
};
