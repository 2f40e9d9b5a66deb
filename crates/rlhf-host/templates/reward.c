/* A reward plugin, which scores each response.
 *
 * Put your own logic in `score`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double score;
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"score", "1.0", "the score of a correct answer"}};

/* Validates the parameters and makes an instance. values[i] is the text of parameters[i]. */
static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    double score = strtod(values[0], &end);
    int is_number = end != values[0] && *end == '\0' && !isnan(score);
    if (!is_number || score < 0) {
        host->error(host, "`score` must be a number, 0 or more");
        return RLHF_ERROR;
    }
    instance *params = malloc(sizeof *params);
    if (!params) {
        host->error(host, "out of memory");
        return RLHF_ERROR;
    }
    params->score = score;
    *self = params;
    return RLHF_OK;
}

/* Writes one response's score to *out. To log another number with it, such as accuracy, call host->metric. */
static int32_t score(void *self, const rlhf_host *host, const rlhf_response *response, double *out) {
    const instance *params = self;
    const char *truth = response->ground_truth.data;
    int is_correct = truth && strstr(response->text.data, truth);
    *out = is_correct ? params->score : 0.0;
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_REWARD,
    /* This makes rlhf check before training that every row of the dataset has a ground truth. */
    .needs = RLHF_NEEDS_GROUND_TRUTH,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "A fixed score if the response contains the ground truth",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .score = score,
};
