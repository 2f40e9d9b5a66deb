/* An example of a parallelism strategy: a load balancer for long sequences, where the quadratic cost of attention
 * makes the token count a poor measure of work. It repeatedly gives the most expensive unassigned sequence to the least
 * loaded worker. Try it with
 *
 *     rlhf train --ranks 2 --plugin fsdp --plugin ./libattention_balance.so
 */
#include <stdlib.h>

#include "rlhf.h"

/* The length at which attention costs as much as the rest of the forward pass, for a hidden size of 1024. */
#define BREAK_EVEN 12288.0

static double cost(const rlhf_work *work, size_t i) {
    double length = (double)(work->prompt_lengths[i] + work->response_lengths[i]);
    return length * (1 + length / BREAK_EVEN);
}

static int32_t balance(void *self, const rlhf_host *host, const rlhf_work *work, uint32_t *owners) {
    (void)self;
    double *loads = calloc(work->workers, sizeof *loads);
    if (!loads) {
        host->error(host, "out of memory");
        return RLHF_ERROR;
    }
    /* UINT32_MAX marks a sequence that has not been assigned yet. */
    for (size_t i = 0; i < work->sequences; i++) owners[i] = UINT32_MAX;
    for (size_t assigned = 0; assigned < work->sequences; assigned++) {
        size_t next = SIZE_MAX;
        size_t idlest = 0;
        for (size_t i = 0; i < work->sequences; i++)
            if (owners[i] == UINT32_MAX && (next == SIZE_MAX || cost(work, i) > cost(work, next))) next = i;
        for (size_t worker = 1; worker < work->workers; worker++)
            if (loads[worker] < loads[idlest]) idlest = worker;
        owners[next] = (uint32_t)idlest;
        loads[idlest] += cost(work, next);
    }
    free(loads);
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_PARALLEL,
    .name = "attention_balance",
    .version = "1.0.0",
    .about = "Balances work by its cost with attention, not by its tokens",
    .balance = balance,
};

static const rlhf_plugin *const plugins[] = {&plugin};
static const rlhf_library library = {sizeof library, RLHF_ABI_MAJOR, RLHF_ABI_MINOR, 1, plugins};

const rlhf_library *rlhf_plugin_entry(void) { return &library; }
