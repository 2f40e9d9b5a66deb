#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct {
    double scale;
} state;

static const rlhf_param declared[] = {{"scale", "0.1", "multiplies the gap"}};

static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    state params = {strtod(values[0], &end)};
    if (end == values[0] || *end || !(params.scale >= 0)) {
        host->error(host, "`scale` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    if (!(*self = malloc(sizeof params))) return RLHF_ERROR;
    memcpy(*self, &params, sizeof params);
    return RLHF_OK;
}

static int32_t compare(void *self, const rlhf_host *host, const rlhf_pair_batch *batch) {
    const state *params = self;
    for (size_t pair = 0; pair < batch->pairs; pair++) {
        size_t chosen = 2 * pair, rejected = chosen + 1;
        double good = batch->scores[chosen] - batch->references[chosen];
        double bad = batch->scores[rejected] - batch->references[rejected];
        double error = params->scale * (good - bad) - 1;
        batch->losses[pair] = (float)(error * error);
        batch->derivatives[chosen] = (float)(2 * params->scale * error);
        batch->derivatives[rejected] = -batch->derivatives[chosen];
        batch->rewards[chosen] = (float)good;
        batch->rewards[rejected] = (float)bad;
    }
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_PREFERENCE_LOSS,
    .needs = RLHF_NEEDS_REFERENCE,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "The squared distance from 1 of the scaled gap between the log-ratios",
    .param_count = 1,
    .params = declared,
    .create = create,
    .destroy = free,
    .compare = compare,
};
