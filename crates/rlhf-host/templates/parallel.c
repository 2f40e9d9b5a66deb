/* A parallelism strategy plugin, which assigns sequences to data-parallel workers.
 *
 * Put your own logic in `balance`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include "rlhf.h"

/* Sets owners[i] to the worker that gets sequence i. Sequences with the same prompt go to the same worker, which
 * then computes that prompt only once. To change the parallel layout instead, set `plan`. */
static int32_t balance(void *self, const rlhf_host *host, const rlhf_work *work, uint32_t *owners) {
    for (size_t i = 0; i < work->sequences; i++) {
        owners[i] = (uint32_t)(work->prompts[i] % work->workers);
    }
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_PARALLEL,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "Assigns prompts to workers round-robin",
    .balance = balance,
};
