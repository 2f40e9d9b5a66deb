/* A reward shaper plugin, which adjusts a response's per-token rewards after scoring.
 *
 * Put your own logic in `shape`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>

#include "rlhf.h"

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double bonus;
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"bonus", "0.1", "added to the reward"}};

/* Validates the parameters and makes an instance. values[i] is the text of parameters[i]. */
static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    double bonus = strtod(values[0], &end);
    int is_number = end != values[0] && *end == '\0' && !isnan(bonus);
    if (!is_number || bonus < 0) {
        host->error(host, "`bonus` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    instance *params = malloc(sizeof *params);
    if (!params) {
        host->error(host, "out of memory");
        return RLHF_ERROR;
    }
    params->bonus = bonus;
    *self = params;
    return RLHF_OK;
}

/* Edits `rewards`, which has one element for each token of the response. On entry it holds the score, as changed by
 * earlier shapers. */
static int32_t shape(void *self, const rlhf_host *host, const rlhf_response *response, float *rewards) {
    const instance *params = self;
    /* A reward for the whole response belongs on its last unmasked token. */
    size_t last = response->token_count - 1;
    while (last > 0 && !response->mask[last]) last--;
    if (!response->truncated) rewards[last] += (float)params->bonus;
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_SHAPER,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "A bonus for ending before the length limit",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .shape = shape,
};
