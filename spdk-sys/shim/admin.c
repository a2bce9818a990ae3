/* Admin commands that their caller waits for. */

#include "shim.h"

#include <stdatomic.h>

/* The command and its caller each hold this, since either may end first. */
struct query {
	union {
		struct spdk_nvme_health_information_page health;
		struct spdk_nvme_host_behavior behavior;
	};
	bool succeeded;
	atomic_int holders;
};

static struct query *new_query(void)
{
	struct query *query = calloc(1, sizeof(*query));

	if (query != NULL) {
		atomic_init(&query->holders, 2);
	}
	return query;
}

static void release(struct query *query)
{
	if (atomic_fetch_sub(&query->holders, 1) == 1) {
		free(query);
	}
}

static void on_answer(void *argument, const struct spdk_nvme_cpl *completion)
{
	struct query *query = argument;

	query->succeeded = !spdk_nvme_cpl_is_error(completion);
	release(query);
}

/* `submitted` is the result of submitting the command. The caller still holds the query. */
static bool succeeds(struct spdk_nvme_ctrlr *controller, struct query *query, int submitted,
		     uint32_t timeout_ms)
{
	uint64_t deadline = spdk_get_ticks() + spdk_get_ticks_hz() / 1000 * timeout_ms;

	if (submitted != 0) {
		atomic_store(&query->holders, 1);
		return false;
	}
	while (atomic_load(&query->holders) == 2 && spdk_get_ticks() < deadline &&
	       spdk_nvme_ctrlr_process_admin_completions(controller) >= 0) {
		usleep(200);
	}
	return atomic_load(&query->holders) == 1 && query->succeeded;
}

bool windrow_health(struct spdk_nvme_ctrlr *controller, uint32_t timeout_ms, void *page)
{
	struct query *query = new_query();
	bool succeeded;
	int submitted;

	if (query == NULL) {
		return false;
	}
	submitted = spdk_nvme_ctrlr_cmd_get_log_page(controller, SPDK_NVME_LOG_HEALTH_INFORMATION,
						     SPDK_NVME_GLOBAL_NS_TAG, &query->health,
						     sizeof(query->health), 0, on_answer, query);
	succeeded = succeeds(controller, query, submitted, timeout_ms);
	if (succeeded) {
		memcpy(page, &query->health, sizeof(query->health));
	}
	release(query);
	return succeeded;
}

bool windrow_accept_retry_delays(struct spdk_nvme_ctrlr *controller, uint32_t timeout_ms)
{
	struct query *query = new_query();
	bool succeeded;
	int submitted;

	if (query == NULL) {
		return false;
	}
	query->behavior.acre = 1;
	/* The feature is set as a whole, and this is what the driver has put in it. */
	query->behavior.lbafee = spdk_nvme_ctrlr_get_data(controller)->ctratt.elbas;
	submitted = spdk_nvme_ctrlr_cmd_set_feature(controller, SPDK_NVME_FEAT_HOST_BEHAVIOR_SUPPORT,
						    0, 0, &query->behavior, sizeof(query->behavior),
						    on_answer, query);
	succeeded = succeeds(controller, query, submitted, timeout_ms);
	release(query);
	return succeeded;
}
