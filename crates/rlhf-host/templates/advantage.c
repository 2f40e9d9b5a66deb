/* An advantage estimator plugin, which turns a batch's rewards into advantages.
 *
 * Put your own logic in `estimate`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>

#include "rlhf.h"

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double scale;
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"scale", "1.0", "multiplies the advantage"}};

/* Validates the parameters and makes an instance. values[i] is the text of parameters[i]. */
static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    double scale = strtod(values[0], &end);
    int is_number = end != values[0] && *end == '\0' && !isnan(scale);
    if (!is_number || scale < 0) {
        host->error(host, "`scale` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    instance *params = malloc(sizeof *params);
    if (!params) {
        host->error(host, "out of memory");
        return RLHF_ERROR;
    }
    params->scale = scale;
    *self = params;
    return RLHF_OK;
}

/* Returns the sum of a sequence's per-token rewards. */
static double score_of(const rlhf_advantage_batch *batch, size_t sequence) {
    double sum = 0;
    for (size_t t = batch->offsets[sequence]; t < batch->offsets[sequence + 1]; t++) {
        sum += batch->rewards[t];
    }
    return sum;
}

/* Gives every token its response's score minus the mean score of its group, which is the responses to the same
 * prompt. The batch has no padding: sequence i is the tokens from offsets[i] up to offsets[i + 1]. */
static int32_t estimate(void *self, const rlhf_host *host, const rlhf_advantage_batch *batch) {
    const instance *params = self;
    for (size_t i = 0; i < batch->sequences; i++) {
        double group_sum = 0;
        double group_size = 0;
        for (size_t j = 0; j < batch->sequences; j++) {
            if (batch->groups[j] != batch->groups[i]) continue;
            group_sum += score_of(batch, j);
            group_size++;
        }
        float advantage = (float)(params->scale * (score_of(batch, i) - group_sum / group_size));
        for (size_t t = batch->offsets[i]; t < batch->offsets[i + 1]; t++) {
            batch->advantages[t] = advantage;
            /* Returns are the critic's targets. With no critic, they are set to the advantages. */
            batch->returns[t] = advantage;
        }
    }
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_ADVANTAGE,
    /* In offline training, this keeps the responses to one prompt in the same batch. */
    .needs = RLHF_NEEDS_GROUPS,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "Each response's reward minus its group's mean",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .estimate = estimate,
};
