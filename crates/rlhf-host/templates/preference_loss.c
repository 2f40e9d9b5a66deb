/* A preference loss plugin for `rlhf dpo`, which learns from pairs of a chosen and a rejected response.
 *
 * Put your own logic in `compare`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>

#include "rlhf.h"

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double scale;
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"scale", "0.1", "multiplies the gap between the log-ratios"}};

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

/* Writes each pair's loss, and its derivative with respect to each response's score. A score is the policy's
 * log-probability of the whole response. rlhf averages the losses over the mini-batch. */
static int32_t compare(void *self, const rlhf_host *host, const rlhf_pair_batch *batch) {
    const instance *params = self;
    for (size_t pair = 0; pair < batch->pairs; pair++) {
        size_t chosen = 2 * pair;
        size_t rejected = 2 * pair + 1;
        double chosen_log_ratio = batch->scores[chosen] - batch->references[chosen];
        double rejected_log_ratio = batch->scores[rejected] - batch->references[rejected];
        double error = params->scale * (chosen_log_ratio - rejected_log_ratio) - 1;
        batch->losses[pair] = (float)(error * error);
        batch->derivatives[chosen] = (float)(2 * params->scale * error);
        batch->derivatives[rejected] = -batch->derivatives[chosen];
        /* These implicit rewards are used only for metrics, such as accuracy. */
        batch->rewards[chosen] = (float)chosen_log_ratio;
        batch->rewards[rejected] = (float)rejected_log_ratio;
    }
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_PREFERENCE_LOSS,
    /* This makes rlhf run the reference policy, and fill in batch->references. */
    .needs = RLHF_NEEDS_REFERENCE,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "The squared distance from 1 of the scaled gap between the log-ratios",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .compare = compare,
};
