/* A KL controller plugin, which sets the coefficient of the KL term in each step.
 *
 * Put your own logic in `coefficient`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>

#include "rlhf.h"

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double kl_coef;
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"kl_coef", "0.01", "the coefficient at the first step"}};

/* Validates the parameters and makes an instance. values[i] is the text of parameters[i]. */
static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    double kl_coef = strtod(values[0], &end);
    int is_number = end != values[0] && *end == '\0' && !isnan(kl_coef);
    if (!is_number || kl_coef < 0) {
        host->error(host, "`kl_coef` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    instance *params = malloc(sizeof *params);
    if (!params) {
        host->error(host, "out of memory");
        return RLHF_ERROR;
    }
    params->kl_coef = kl_coef;
    *self = params;
    return RLHF_OK;
}

/* Writes the step's coefficient to *out. Steps count from 1. To react to the measured KL, also set `observe`, and
 * checkpoint what it learns with `save` and `load`. */
static int32_t coefficient(void *self, const rlhf_host *host, const rlhf_progress *progress, double *out) {
    const instance *params = self;
    double fraction_done = (double)(progress->step - 1) / (double)progress->total_steps;
    *out = params->kl_coef * (1.0 - fraction_done);
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_KL_CONTROL,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "A KL coefficient that decays linearly",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .coefficient = coefficient,
};
