/* Starting SPDK's environment, with its logs and DPDK's sent to the caller. */

#include "shim.h"

#include <openssl/crypto.h>
#include <rte_eal.h>
#include <rte_log.h>
#include <rte_vfio.h>
#include <spdk/log.h>

/* Above the interrupt window of x86, and low enough for an IOMMU of 39 bits. */
#define DMA_BASE_ADDRESS (1ULL << 32)

typedef void windrow_log_fn(bool is_error, const char *text, size_t bytes);

static windrow_log_fn *log_sink;

static void log_from_spdk(int level, const char *file, const int line, const char *function,
			  const char *format, va_list arguments)
{
	char text[512];

	if (level <= SPDK_LOG_NOTICE && vsnprintf(text, sizeof(text), format, arguments) > 0) {
		log_sink(level == SPDK_LOG_ERROR, text, strlen(text));
	}
}

static ssize_t log_from_dpdk(void *cookie, const char *text, size_t bytes)
{
	log_sink(rte_log_cur_msg_loglevel() <= (int)RTE_LOG_ERR, text, bytes);
	return bytes;
}

int windrow_env_start(const char *lcores, uint32_t heap_mib, windrow_log_fn *log)
{
	struct spdk_env_opts options = { .opts_size = sizeof(options) };
	sigset_t signals;
	FILE *stream;
	int result;

	/* DPDK's threads inherit this mask, so they never take a signal meant for the program. */
	sigfillset(&signals);
	pthread_sigmask(SIG_BLOCK, &signals, NULL);

	log_sink = log;
	spdk_log_open(log_from_spdk);
	stream = fopencookie(NULL, "w", (cookie_io_functions_t) { .write = log_from_dpdk });
	if (stream == NULL) {
		return -ENOMEM;
	}
	rte_openlog_stream(stream);

	/* Or SPDK insists on an openssl.cnf, which small images lack and only its TLS would use. */
	OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, NULL);

	spdk_env_opts_init(&options);
	options.name = "windrow";
	options.core_mask = NULL;
	options.lcore_map = lcores;
	if (heap_mib > 0) {
		options.no_huge = true;
		options.no_pci = true;
		options.mem_size = heap_mib;
		options.env_context = "--log-level=lib.eal:warning";
	} else {
		/*
		 * Anonymous huge pages need no hugetlbfs mount, and end with the process. Without
		 * single segments SPDK adds --huge-unlink, which DPDK refuses beside --in-memory.
		 */
		options.hugepage_single_segments = true;
		options.env_context = "--log-level=lib.eal:warning --in-memory";
		/*
		 * On an IOMMU of under 48 bits SPDK would use physical addresses, which only root may
		 * learn. Virtual ones do as well, if they are low.
		 */
		if (rte_vfio_noiommu_is_enabled() != 1) {
			options.iova_mode = "va";
			options.base_virtaddr = DMA_BASE_ADDRESS;
		}
	}
	result = spdk_env_init(&options);

	/* DPDK makes a folder for each process, and with these options puts nothing in it. */
	rmdir(rte_eal_get_runtime_dir());
	return result;
}

void *windrow_dma_allocate(size_t bytes, int node)
{
	return spdk_dma_zmalloc_socket(bytes, 4096, NULL, node);
}

void windrow_dma_free(void *memory)
{
	spdk_dma_free(memory);
}
