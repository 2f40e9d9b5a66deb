/* A curriculum plugin, which picks the rows of each batch and sees their scores.
 *
 * Put your own logic in `select_rows` and `record`. Build with `make`, and test the library with `rlhf plugin check`.
 * rlhf.h documents every struct and function. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rlhf.h"

#define NO_ROW UINT64_MAX

/* One instance of the plugin. `create` allocates it, and rlhf passes it to the other functions as `self`. */
typedef struct {
    double threshold;
    uint64_t failed_row; /* the most recent row that no episode solved, or NO_ROW */
} instance;

/* Each parameter's name, default and description. Users set one with `--plugin LIBRARY:name=value`. */
static const rlhf_param parameters[] = {{"threshold", "1", "the score that counts as solved"}};

/* Validates the parameters and makes an instance. values[i] is the text of parameters[i]. */
static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    char *end;
    double threshold = strtod(values[0], &end);
    if (end == values[0] || *end != '\0' || isnan(threshold)) {
        host->error(host, "`threshold` must be a number");
        return RLHF_ERROR;
    }
    instance *state = malloc(sizeof *state);
    if (!state) {
        host->error(host, "out of memory");
        return RLHF_ERROR;
    }
    state->threshold = threshold;
    state->failed_row = NO_ROW;
    *self = state;
    return RLHF_OK;
}

/* Edits the rows that the run would take without a curriculum. Take any random numbers from selection->seed. */
static int32_t select_rows(void *self, const rlhf_host *host, const rlhf_selection *selection, uint64_t *rows) {
    instance *state = self;
    int should_retry = state->failed_row != NO_ROW;
    for (size_t i = 0; i < selection->batch_size; i++) {
        should_retry = should_retry && rows[i] != state->failed_row;
    }
    if (should_retry) {
        rows[0] = state->failed_row;
    }
    state->failed_row = NO_ROW;
    return RLHF_OK;
}

/* Receives the scores of one row's episodes. */
static int32_t record(void *self, const rlhf_host *host, const rlhf_group *group) {
    instance *state = self;
    for (size_t i = 0; i < group->count; i++) {
        if (group->scores[i] >= state->threshold) {
            return RLHF_OK;
        }
    }
    state->failed_row = group->row;
    return RLHF_OK;
}

/* Passes the state to rlhf, which stores it in a checkpoint. */
static int32_t save(void *self, const rlhf_host *host) {
    const instance *state = self;
    host->write(host, (const uint8_t *)&state->failed_row, sizeof state->failed_row);
    return RLHF_OK;
}

/* Restores what `save` wrote, when a run resumes. */
static int32_t load(void *self, const rlhf_host *host, const uint8_t *bytes, size_t count) {
    instance *state = self;
    if (count != sizeof state->failed_row) {
        host->error(host, "the saved state has the wrong length");
        return RLHF_ERROR;
    }
    memcpy(&state->failed_row, bytes, count);
    return RLHF_OK;
}

/* Describes the plugin to rlhf. Fields that are left out are zero, which means that they are unused. */
static const rlhf_plugin plugin = {
    .size = sizeof plugin,
    .kind = RLHF_KIND_CURRICULUM,
    .name = "my_plugin",
    .version = "0.1.0",
    .about = "Tries a failed row again in the next batch",
    .param_count = 1,
    .params = parameters,
    .create = create,
    .destroy = free,
    .save = save,
    .load = load,
    .select = select_rows,
    .record = record,
};
