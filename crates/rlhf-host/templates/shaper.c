#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct {
    double bonus;
} state;

static const rlhf_param declared[] = {{"bonus", "0.1", "added to the reward"}};

static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    state params = {strtod(values[0], &end)};
    if (end == values[0] || *end || !(params.bonus >= 0)) {
        host->error(host, "`bonus` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    if (!(*self = malloc(sizeof params))) return RLHF_ERROR;
    memcpy(*self, &params, sizeof params);
    return RLHF_OK;
}

static int32_t shape(void *self, const rlhf_host *host, const rlhf_response *response, float *rewards) {
    const state *params = self;
    size_t last = response->token_count - 1;
    while (last > 0 && !response->mask[last]) last--;
    if (!response->truncated) rewards[last] += (float)params->bonus;
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_SHAPER,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "A bonus for ending before the limit",
    .param_count = 1,
    .params = declared,
    .create = create,
    .destroy = free,
    .shape = shape,
};
