/* A policy loss plugin, which is the objective that the actor minimises.
 *
 * Put your own logic in `loss`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>

#include "rlhf.h"

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double cap;
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"cap", "2.0", "the upper bound on the probability ratio"}};

/* Validates the parameters and makes an instance. values[i] is the text of parameters[i]. */
static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    double cap = strtod(values[0], &end);
    int is_number = end != values[0] && *end == '\0' && !isnan(cap);
    if (!is_number || cap < 0) {
        host->error(host, "`cap` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    instance *params = malloc(sizeof *params);
    if (!params) {
        host->error(host, "out of memory");
        return RLHF_ERROR;
    }
    params->cap = cap;
    *self = params;
    return RLHF_OK;
}

/* Writes one micro-batch's loss to *total, and its derivative with respect to log_probs[t] to gradient[t]. Both
 * start at zero. rlhf sums the results over the mini-batch, so do not divide by the size of this micro-batch. */
static int32_t loss(void *self, const rlhf_host *host, const rlhf_loss_batch *batch, double *total, float *gradient) {
    const instance *params = self;
    size_t tokens = batch->offsets[batch->sequences];
    for (size_t t = 0; t < tokens; t++) {
        /* The gradient must stay zero on masked tokens, such as a tool's output. */
        if (!batch->mask[t]) continue;
        double ratio = exp((double)batch->log_probs[t] - batch->old_log_probs[t]);
        /* `weights` does the averaging over the mini-batch, and `importance` corrects for off-policy data. */
        double weight = (double)batch->weights[t] * batch->importance[t] * batch->advantages[t];
        *total -= weight * fmin(ratio, params->cap);
        /* The ratio is its own derivative with respect to log_probs[t]. Above the cap, the loss is constant. */
        gradient[t] = ratio < params->cap ? (float)(-weight * ratio) : 0;
    }
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_POLICY_LOSS,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "The advantage times the probability ratio, with a cap on the ratio",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .loss = loss,
};
