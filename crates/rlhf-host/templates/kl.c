/* A KL estimator plugin, which measures for each token how far the policy is from the reference policy.
 *
 * Put your own logic in `divergence`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>

#include "rlhf.h"

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double scale;
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"scale", "1.0", "multiplies the estimate"}};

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

/* Writes each token's KL estimate, and its derivative with respect to the policy's log-probability. rlhf
 * backpropagates that derivative through the model. */
static int32_t divergence(void *self, const rlhf_host *host, const rlhf_kl_batch *batch) {
    const instance *params = self;
    for (size_t t = 0; t < batch->tokens; t++) {
        double log_ratio = (double)batch->log_probs[t] - batch->ref_log_probs[t];
        batch->values[t] = (float)(params->scale * 0.5 * log_ratio * log_ratio);
        batch->derivatives[t] = (float)(params->scale * log_ratio);
    }
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_KL,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "Half the squared log-ratio to the reference",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .divergence = divergence,
};
