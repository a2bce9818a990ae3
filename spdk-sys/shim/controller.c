/* A controller's life: connecting, describing, watching, failing and detaching. */

#include "shim.h"

#include <linux/pci_regs.h>
#include <spdk/uuid.h>

/* How long the kernel may take to tell of a drive that has been pulled. */
#define REMOVAL_WAIT_MS 2000

/*
 * Each connection is a host of its own. SPDK hands back the same controller for the same host and
 * address, and a reservation can shut an earlier connection out only if that was another host's.
 */
static void name_host(struct spdk_nvme_ctrlr_opts *options)
{
	struct spdk_uuid uuid;
	char text[SPDK_UUID_STRING_LEN];

	spdk_uuid_generate(&uuid);
	spdk_uuid_fmt_lower(text, sizeof(text), &uuid);
	memcpy(options->extended_host_id, &uuid, sizeof(options->extended_host_id));
	snprintf(options->hostnqn, sizeof(options->hostnqn), "nqn.2014-08.org.nvmexpress:uuid:%s",
		 text);
}

/* SPDK gives the callback the address of the options. */
struct attachment {
	struct spdk_nvme_ctrlr_opts options;
	struct spdk_nvme_ctrlr *controller;
};

static void on_attach(void *argument, const struct spdk_nvme_transport_id *id,
		      struct spdk_nvme_ctrlr *controller, const struct spdk_nvme_ctrlr_opts *options)
{
	((struct attachment *)argument)->controller = controller;
}

struct spdk_nvme_ctrlr *windrow_connect(const struct windrow_address *address, uint32_t timeout_ms,
					uint32_t keep_alive_ms, bool *was_reached)
{
	struct spdk_nvme_transport_id id = { 0 };
	struct spdk_nvme_transport_opts transport;
	struct spdk_nvme_ctrlr_opts options;
	struct spdk_nvme_probe_ctx *probe;
	struct attachment attachment = { 0 };

	spdk_nvme_ctrlr_get_default_ctrlr_opts(&options, sizeof(options));
	options.admin_timeout_ms = timeout_ms;
	options.disable_error_logging = true;
	/* The driver's own retries would not wait for as long as the controller asks. */
	options.transport_retry_count = 0;
	snprintf(id.traddr, sizeof(id.traddr), "%s", address->address);
	if (address->nqn == NULL) {
		spdk_nvme_trid_populate_transport(&id, SPDK_NVME_TRANSPORT_PCIE);
		/* A drive on the bus has no connection to keep alive. */
		options.keep_alive_timeout_ms = 0;
	} else {
		spdk_nvme_trid_populate_transport(&id, SPDK_NVME_TRANSPORT_TCP);
		id.adrfam = strchr(id.traddr, ':') ? SPDK_NVMF_ADRFAM_IPV6 : SPDK_NVMF_ADRFAM_IPV4;
		snprintf(id.trsvcid, sizeof(id.trsvcid), "%u", address->port);
		snprintf(id.subnqn, sizeof(id.subnqn), "%s", address->nqn);
		options.keep_alive_timeout_ms = keep_alive_ms;
		options.fabrics_connect_timeout_us = timeout_ms * 1000ULL;
		name_host(&options);
		spdk_nvme_transport_get_opts(&transport, sizeof(transport));
		transport.tcp_connect_timeout_ms = timeout_ms;
		spdk_nvme_transport_set_opts(&transport, sizeof(transport));
	}
	attachment.options = options;
	probe = spdk_nvme_connect_async(&id, &attachment.options, on_attach);
	*was_reached = probe != NULL;
	while (probe != NULL && spdk_nvme_probe_poll_async(probe) == -EAGAIN) {
	}
	return attachment.controller;
}

/* A drive may pass over what is beyond its limits, or refuse the whole command. */
static uint32_t deallocate_sectors_max(struct spdk_nvme_ctrlr *controller, struct spdk_nvme_ns *ns)
{
	const struct spdk_nvme_nvm_ctrlr_data *limits = spdk_nvme_nvm_ctrlr_get_data(controller);
	uint64_t range = limits != NULL ? limits->dmrsl : 0;
	uint64_t command = limits != NULL ? limits->dmsl : 0;
	/* Since NVMe 2.0, stating all three limits is another way to say that it deallocates. */
	bool has_limits = range != 0 && command != 0 && limits->dmrl != 0;

	if (!has_limits && !(spdk_nvme_ns_get_flags(ns) & SPDK_NVME_NS_DEALLOCATE_SUPPORTED)) {
		return 0;
	}
	return spdk_min(range != 0 ? range : UINT32_MAX, command != 0 ? command : UINT32_MAX);
}

static uint32_t write_granularity_bytes(struct spdk_nvme_ns *ns)
{
	const struct spdk_nvme_ns_data *data = spdk_nvme_ns_get_data(ns);
	uint64_t bytes = (data->npwg + 1ULL) * spdk_nvme_ns_get_sector_size(ns);

	return data->nsfeat.optperf ? spdk_min(bytes, UINT32_MAX) : 0;
}

bool windrow_namespace(struct spdk_nvme_ctrlr *controller, uint32_t wanted,
		       struct windrow_namespace *out)
{
	uint32_t id = wanted != 0 ? wanted : spdk_nvme_ctrlr_get_first_active_ns(controller);
	bool is_active = id != 0 && spdk_nvme_ctrlr_is_active_ns(controller, id);
	struct spdk_nvme_ns *ns = is_active ? spdk_nvme_ctrlr_get_ns(controller, id) : NULL;
	const struct spdk_nvme_ctrlr_data *data = spdk_nvme_ctrlr_get_data(controller);
	const void *unique_id;
	uint64_t stripe_bytes;

	if (ns == NULL) {
		return false;
	}
	*out = (struct windrow_namespace) {
		.sectors = spdk_nvme_ns_get_num_sectors(ns),
		.id = id,
		.sector_bytes = spdk_nvme_ns_get_sector_size(ns),
		.metadata_bytes = spdk_nvme_ns_get_md_size(ns),
		.unsplit_bytes = spdk_nvme_ns_get_max_io_xfer_size(ns),
		.write_granularity_bytes = write_granularity_bytes(ns),
		.conventional = spdk_nvme_ns_get_csi(ns) == SPDK_NVME_CSI_NVM,
		.volatile_cache = spdk_nvme_ns_get_flags(ns) & SPDK_NVME_NS_FLUSH_SUPPORTED,
		.deallocate_sectors_max = deallocate_sectors_max(controller, ns),
		.retry_delays_ms = { data->crdt[0] * 100, data->crdt[1] * 100, data->crdt[2] * 100 },
		.reservable = data->oncs.reservs && spdk_nvme_ns_get_data(ns)->nsrescap.rescap.wes,
	};
	stripe_bytes = (uint64_t)spdk_nvme_ns_get_optimal_io_boundary(ns) * out->sector_bytes;
	if (stripe_bytes != 0 && stripe_bytes < out->unsplit_bytes) {
		out->unsplit_bytes = stripe_bytes;
	}
	unique_id = spdk_nvme_ns_get_uuid(ns);
	if (unique_id == NULL) {
		unique_id = spdk_nvme_ns_get_nguid(ns);
	}
	if (unique_id != NULL) {
		memcpy(out->unique_id, unique_id, sizeof(out->unique_id));
	}
	return true;
}

uint32_t windrow_queue_count(struct spdk_nvme_ctrlr *controller)
{
	return spdk_nvme_ctrlr_get_opts(controller)->num_io_queues;
}

bool windrow_is_removed(struct spdk_nvme_ctrlr *controller)
{
	struct spdk_pci_device *device = spdk_nvme_ctrlr_get_pci_device(controller);

	return device != NULL && spdk_pci_device_is_removed(device);
}

bool windrow_poll_admin(struct spdk_nvme_ctrlr *controller)
{
	/* A lost connection shows in the reason at once, and in the result only some calls later. */
	if (spdk_nvme_ctrlr_process_admin_completions(controller) < 0 ||
	    spdk_nvme_ctrlr_get_admin_qp_failure_reason(controller) != SPDK_NVME_QPAIR_FAILURE_NONE) {
		return false;
	}
	/*
	 * A drive that was pulled reads as all ones, which sets the fatal bit too. Over a fabric,
	 * reading a register would block.
	 */
	return spdk_nvme_ctrlr_is_fabrics(controller) ||
	       !spdk_nvme_ctrlr_get_regs_csts(controller).bits.cfs;
}

bool windrow_fail(struct spdk_nvme_ctrlr *controller)
{
	struct spdk_pci_device *device = spdk_nvme_ctrlr_get_pci_device(controller);
	uint16_t command;

	spdk_nvme_ctrlr_fail(controller);
	if (device == NULL) {
		return true;
	}
	/*
	 * A reset would need the drive's firmware to answer; taking away bus mastering does not.
	 * The last read cannot overtake the writes that the drive has already posted.
	 */
	if (spdk_pci_device_cfg_read16(device, &command, PCI_COMMAND) != 0 ||
	    spdk_pci_device_cfg_write16(device, command & ~PCI_COMMAND_MASTER, PCI_COMMAND) != 0 ||
	    spdk_pci_device_cfg_read16(device, &command, PCI_COMMAND) != 0) {
		/* A drive that has been pulled has no configuration space, and reaches nothing. */
		for (int ms = 0; ms < REMOVAL_WAIT_MS && !windrow_is_removed(controller); ms++) {
			usleep(1000);
		}
		return windrow_is_removed(controller);
	}
	return command == UINT16_MAX || !(command & PCI_COMMAND_MASTER);
}

void windrow_detach(struct spdk_nvme_ctrlr *controller, uint32_t timeout_ms)
{
	uint64_t deadline = spdk_get_ticks() + spdk_get_ticks_hz() / 1000 * timeout_ms;
	struct spdk_nvme_detach_ctx *detach = NULL;

	if (spdk_nvme_detach_async(controller, &detach) != 0 || detach == NULL) {
		return;
	}
	while (spdk_nvme_detach_poll_async(detach) == -EAGAIN) {
		/* SPDK would wait for ever on a silent target. Failing aborts what it waits for. */
		if (spdk_get_ticks() > deadline) {
			spdk_nvme_ctrlr_fail(controller);
			deadline = UINT64_MAX;
		}
		usleep(100);
	}
}
