/* A reward and an advantage estimator that fail on request. `how` names the failure, and `at` the call, from 1. */

#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct { char how[16]; int left; } state;

static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    state *made = *self = calloc(1, sizeof(state));
    strncpy(made->how, values[0], sizeof made->how - 1);
    made->left = atoi(values[1]);
    return RLHF_OK;
}

static int deeper(volatile int depth) { return depth < 0 ? 0 : deeper(depth + 1) + depth; }

/* It keeps writing to its output, which the host must not free under it. */
static int32_t go_wrong(state *self, volatile char *output) {
    if (--self->left != 0 || getenv("MENDED")) return RLHF_OK;
    if (!strcmp(self->how, "null")) *(volatile int *)NULL = 1;
    if (!strcmp(self->how, "abort")) abort();
    if (!strcmp(self->how, "exit")) exit(0);
    if (!strcmp(self->how, "stack")) return deeper(0);
    sigset_t all;
    if (!strcmp(self->how, "deaf") && !sigfillset(&all)) sigprocmask(SIG_BLOCK, &all, NULL);
    for (;;) *output += 1;
}

static int32_t score(void *self, const rlhf_host *host, const rlhf_response *response, double *result) {
    *result = response->tokens[0] % 2;
    return go_wrong(self, (char *)result);
}

static int32_t estimate(void *self, const rlhf_host *host, const rlhf_advantage_batch *batch) {
    memcpy(batch->advantages, batch->rewards, batch->offsets[batch->sequences] * sizeof(float));
    return go_wrong(self, (char *)batch->returns);
}

static const rlhf_param params[] = {{"how", "hang", "hang, deaf, null, abort, exit or stack"}, {"at", "1", "the call"}};
#define COMMON .size = sizeof(rlhf_plugin), .param_count = 2, .params = params, .create = create, .destroy = free
static const rlhf_plugin reward = {COMMON, .kind = RLHF_KIND_REWARD, .name = "judge", .score = score};
static const rlhf_plugin estimator = {COMMON, .kind = RLHF_KIND_ADVANTAGE, .name = "guess", .estimate = estimate};

const rlhf_library *rlhf_plugin_entry(void) {
    static const rlhf_plugin *const plugins[] = {&reward, &estimator};
    static const rlhf_library library = {sizeof library, RLHF_ABI_MAJOR, RLHF_ABI_MINOR, 2, plugins};
    return &library;
}
