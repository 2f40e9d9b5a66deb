#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct {
    double scale;
} state;

static const rlhf_param declared[] = {{"scale", "1.0", "multiplies the estimate"}};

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

static int32_t divergence(void *self, const rlhf_host *host, const rlhf_kl_batch *batch) {
    const state *params = self;
    for (size_t t = 0; t < batch->tokens; t++) {
        double d = (double)batch->log_probs[t] - batch->ref_log_probs[t];
        batch->values[t] = (float)(params->scale * 0.5 * d * d);
        batch->derivatives[t] = (float)(params->scale * d);
    }
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_KL,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "Half the squared log-ratio to the reference",
    .param_count = 1,
    .params = declared,
    .create = create,
    .destroy = free,
    .divergence = divergence,
};
