#include "rlhf.h"

static int32_t balance(void *self, const rlhf_host *host, const rlhf_work *work, uint32_t *owners) {
    for (size_t i = 0; i < work->sequences; i++) owners[i] = (uint32_t)(work->prompts[i] % work->workers);
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_PARALLEL,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "Deals the prompts out to the workers in turn",
    .balance = balance,
};
