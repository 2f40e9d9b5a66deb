#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

typedef struct {
    double score;
} state;

static const rlhf_param declared[] = {{"score", "1.0", "for a right answer"}};

static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    state params = {strtod(values[0], &end)};
    if (end == values[0] || *end || !(params.score >= 0)) {
        host->error(host, "`score` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    if (!(*self = malloc(sizeof params))) return RLHF_ERROR;
    memcpy(*self, &params, sizeof params);
    return RLHF_OK;
}

static int32_t score(void *self, const rlhf_host *host, const rlhf_response *response, double *out) {
    const state *params = self;
    const char *truth = response->ground_truth.data;
    *out = truth && strstr(response->text.data, truth) ? params->score : 0.0;
    return RLHF_OK;
}

static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_REWARD,
    .needs = RLHF_NEEDS_GROUND_TRUTH,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "A fixed score if the response holds the ground truth",
    .param_count = 1,
    .params = declared,
    .create = create,
    .destroy = free,
    .score = score,
};
