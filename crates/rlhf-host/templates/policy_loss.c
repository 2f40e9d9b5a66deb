#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct {
    double cap;
} state;

static const rlhf_param declared[] = {{"cap", "2.0", "the largest ratio that counts"}};

static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    state params = {strtod(values[0], &end)};
    if (end == values[0] || *end || !(params.cap >= 0)) {
        host->error(host, "`cap` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    if (!(*self = malloc(sizeof params))) return RLHF_ERROR;
    memcpy(*self, &params, sizeof params);
    return RLHF_OK;
}

static int32_t loss(void *self, const rlhf_host *host, const rlhf_loss_batch *batch, double *total, float *gradient) {
    const state *params = self;
    for (size_t t = 0; t < batch->offsets[batch->sequences]; t++) {
        if (!batch->mask[t]) continue;
        double ratio = exp((double)batch->log_probs[t] - batch->old_log_probs[t]);
        double weight = (double)batch->weights[t] * batch->importance[t] * batch->advantages[t];
        *total -= weight * fmin(ratio, params->cap);
        gradient[t] = ratio < params->cap ? (float)(-weight * ratio) : 0;
    }
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_POLICY_LOSS,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "The advantage times the ratio, which is capped",
    .param_count = 1,
    .params = declared,
    .create = create,
    .destroy = free,
    .loss = loss,
};
