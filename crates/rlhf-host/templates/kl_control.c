#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct {
    double kl_coef;
} state;

static const rlhf_param declared[] = {{"kl_coef", "0.01", "the coefficient at the first step"}};

static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    state params = {strtod(values[0], &end)};
    if (end == values[0] || *end || !(params.kl_coef >= 0)) {
        host->error(host, "`kl_coef` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    if (!(*self = malloc(sizeof params))) return RLHF_ERROR;
    memcpy(*self, &params, sizeof params);
    return RLHF_OK;
}

static int32_t coefficient(void *self, const rlhf_host *host, const rlhf_progress *progress, double *out) {
    const state *params = self;
    *out = params->kl_coef * (1.0 - (double)(progress->step - 1) / (double)progress->total_steps);
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_KL_CONTROL,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "A KL coefficient that falls in a straight line",
    .param_count = 1,
    .params = declared,
    .create = create,
    .destroy = free,
    .coefficient = coefficient,
};
