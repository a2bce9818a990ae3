/* An I/O queue pair whose commands are named by slot, so that none needs an allocation. */

#include "shim.h"

struct slot {
	struct windrow_queue *queue;
};

struct windrow_queue {
	struct spdk_nvme_ctrlr *controller;
	struct spdk_nvme_ns *ns;
	struct spdk_nvme_qpair *pair;
	uint32_t sector_bytes;
	/* One for each slot, in memory that the device can read. */
	struct spdk_nvme_dsm_range *ranges;
	struct windrow_finished *finished;
	uint32_t finished_count;
	struct slot slots[];
};

static void on_completion(void *argument, const struct spdk_nvme_cpl *completion)
{
	struct slot *slot = argument;
	struct windrow_queue *queue = slot->queue;

	queue->finished[queue->finished_count++] = (struct windrow_finished) {
		.slot = slot - queue->slots,
		.status_type = completion->status.sct,
		.status_code = completion->status.sc,
		.retry_delay = completion->status.crd,
		.do_not_retry = completion->status.dnr,
	};
}

void windrow_queue_close(struct windrow_queue *queue)
{
	spdk_nvme_ctrlr_free_io_qpair(queue->pair);
	spdk_dma_free(queue->ranges);
	free(queue->finished);
	free(queue);
}

struct windrow_queue *windrow_queue_open(struct spdk_nvme_ctrlr *controller, uint32_t namespace_id,
					 uint16_t slots, uint32_t requests)
{
	struct windrow_queue *queue = calloc(1, sizeof(*queue) + slots * sizeof(struct slot));
	struct spdk_nvme_io_qpair_opts options;

	if (queue == NULL) {
		return NULL;
	}
	for (uint16_t slot = 0; slot < slots; slot++) {
		queue->slots[slot].queue = queue;
	}
	spdk_nvme_ctrlr_get_default_io_qpair_opts(controller, &options, sizeof(options));
	/* The PCIe driver keeps a quarter of the ring free. The default is within the device's limit. */
	options.io_queue_size = spdk_min(options.io_queue_size, slots * 4u / 3 + 2);
	options.io_queue_requests = requests;
	options.delay_cmd_submit = true;

	queue->controller = controller;
	queue->ns = spdk_nvme_ctrlr_get_ns(controller, namespace_id);
	queue->ranges = spdk_dma_zmalloc(slots * sizeof(*queue->ranges), 4096, NULL);
	queue->finished = calloc(slots, sizeof(*queue->finished));
	if (queue->ns != NULL && queue->ranges != NULL && queue->finished != NULL) {
		queue->sector_bytes = spdk_nvme_ns_get_sector_size(queue->ns);
		queue->pair = spdk_nvme_ctrlr_alloc_io_qpair(controller, &options, sizeof(options));
	}
	if (queue->pair == NULL) {
		windrow_queue_close(queue);
		return NULL;
	}
	return queue;
}

/* SPDK follows a namespace that is replaced, and would size a transfer by the new one's sectors. */
static bool is_reformatted(struct windrow_queue *queue)
{
	return spdk_nvme_ns_get_sector_size(queue->ns) != queue->sector_bytes;
}

int windrow_read(struct windrow_queue *queue, uint16_t slot, void *buffer, uint64_t first,
		 uint32_t sectors)
{
	if (is_reformatted(queue)) {
		return -ENXIO;
	}
	return spdk_nvme_ns_cmd_read(queue->ns, queue->pair, buffer, first, sectors, on_completion,
				     &queue->slots[slot], 0);
}

int windrow_write(struct windrow_queue *queue, uint16_t slot, const void *buffer, uint64_t first,
		  uint32_t sectors)
{
	if (is_reformatted(queue)) {
		return -ENXIO;
	}
	return spdk_nvme_ns_cmd_write(queue->ns, queue->pair, (void *)buffer, first, sectors,
				      on_completion, &queue->slots[slot], 0);
}

int windrow_flush(struct windrow_queue *queue, uint16_t slot)
{
	return spdk_nvme_ns_cmd_flush(queue->ns, queue->pair, on_completion, &queue->slots[slot]);
}

/* SPDK's own call for this allocates a copy of the range under a lock that all cores share. */
int windrow_deallocate(struct windrow_queue *queue, uint16_t slot, uint64_t first, uint32_t sectors)
{
	struct spdk_nvme_dsm_range *range = &queue->ranges[slot];
	struct spdk_nvme_cmd command = {
		.opc = SPDK_NVME_OPC_DATASET_MANAGEMENT,
		.nsid = spdk_nvme_ns_get_id(queue->ns),
		.cdw11 = SPDK_NVME_DSM_ATTR_DEALLOCATE,
	};

	range->starting_lba = first;
	range->length = sectors;
	return spdk_nvme_ctrlr_cmd_io_raw(queue->controller, queue->pair, &command, range,
					  sizeof(*range), on_completion, &queue->slots[slot]);
}

int windrow_command(struct windrow_queue *queue, uint16_t slot, uint8_t opcode, uint32_t word_10,
		    uint32_t word_11, void *buffer, uint32_t bytes)
{
	struct spdk_nvme_cmd command = {
		.opc = opcode,
		.nsid = spdk_nvme_ns_get_id(queue->ns),
		.cdw10 = word_10,
		.cdw11 = word_11,
	};

	return spdk_nvme_ctrlr_cmd_io_raw(queue->controller, queue->pair, &command, buffer, bytes,
					  on_completion, &queue->slots[slot]);
}

int windrow_queue_poll(struct windrow_queue *queue, struct windrow_finished *out)
{
	int result = spdk_nvme_qpair_process_completions(queue->pair, 0);

	if (result < 0) {
		return result;
	}
	result = queue->finished_count;
	memcpy(out, queue->finished, result * sizeof(*out));
	queue->finished_count = 0;
	return result;
}

const char *windrow_status_text(uint8_t status_type, uint8_t status_code)
{
	struct spdk_nvme_status status = { .sct = status_type, .sc = status_code };

	return spdk_nvme_cpl_get_status_string(&status);
}
