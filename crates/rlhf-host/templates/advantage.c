#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct {
    double scale;
} state;

static const rlhf_param declared[] = {{"scale", "1.0", "multiplies the advantage"}};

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

static double score_of(const rlhf_advantage_batch *batch, size_t sequence) {
    double sum = 0;
    for (size_t t = batch->offsets[sequence]; t < batch->offsets[sequence + 1]; t++) sum += batch->rewards[t];
    return sum;
}

static int32_t estimate(void *self, const rlhf_host *host, const rlhf_advantage_batch *batch) {
    const state *params = self;
    for (size_t i = 0; i < batch->sequences; i++) {
        double sum = 0, members = 0;
        for (size_t j = 0; j < batch->sequences; j++) {
            if (batch->groups[j] != batch->groups[i]) continue;
            sum += score_of(batch, j);
            members++;
        }
        float advantage = (float)(params->scale * (score_of(batch, i) - sum / members));
        for (size_t t = batch->offsets[i]; t < batch->offsets[i + 1]; t++) {
            batch->advantages[t] = batch->returns[t] = advantage;
        }
    }
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_ADVANTAGE,
    .needs = RLHF_NEEDS_GROUPS,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "Each reward less its group's mean",
    .param_count = 1,
    .params = declared,
    .create = create,
    .destroy = free,
    .estimate = estimate,
};
