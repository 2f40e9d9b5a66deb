/* Plugins with one planted fault each, chosen by -DFAULT=..., built against the frozen version 1 header. */

#include <math.h>
#include <stdlib.h>

#include "rlhf.h"

enum {
    NONE, NAN_OUTPUT, NAN_ON_EDGE, WRITES_PAST, WRITES_BEFORE, WRITES_INPUT, BY_POSITION, FORGETS_STATE, FAILS, CRASHES,
    WRONG_SLOPE, OWN_MEAN, MASKED_SLOPE, OTHER_MAJOR, NEWER_MINOR, UNKNOWN_NEED, NO_FUNCTION, SHORTER, CUT_FUNCTION,
    CUT_LIBRARY,
};

static int32_t create(const rlhf_host *host, const char *const *values, void **self) {
    return (*self = calloc(1, sizeof(float))) ? RLHF_OK : RLHF_ERROR;
}

static int32_t estimate(void *self, const rlhf_host *host, const rlhf_advantage_batch *batch) {
    size_t tokens = batch->offsets[batch->sequences];
    float *calls = self;
    for (size_t t = 0; t < tokens; t++) {
        batch->advantages[t] = batch->returns[t] = batch->rewards[t] - 0.5f;
        if (FAULT == BY_POSITION) batch->advantages[t] -= batch->rewards[0];
        if (FAULT == FORGETS_STATE) batch->advantages[t] += *calls;
        if (FAULT == NAN_ON_EDGE) batch->advantages[t] /= (float)(batch->sequences - 1);
    }
    *calls += 1;
    if (FAULT == NAN_OUTPUT) batch->advantages[0] = NAN;
    if (FAULT == WRITES_PAST) batch->returns[tokens] = 0;
    if (FAULT == WRITES_BEFORE) batch->returns[-1] = 0;
    if (FAULT == WRITES_INPUT) ((float *)batch->rewards)[0] += 1;
    if (FAULT == CRASHES) abort();
    if (FAULT == FAILS) host->error(host, "the moon is full");
    return FAULT == FAILS ? RLHF_ERROR : RLHF_OK;
}

static int32_t loss(void *self, const rlhf_host *host, const rlhf_loss_batch *batch, double *total, float *gradient) {
    size_t tokens = batch->offsets[batch->sequences];
    for (size_t t = 0; t < tokens; t++) {
        float weight = FAULT == OWN_MEAN ? batch->mask[t] / (float)tokens : batch->weights[t];
        if (FAULT == MASKED_SLOPE) weight = 1.0f / batch->total_tokens;
        *total -= (double)weight * batch->advantages[t] * batch->log_probs[t];
        gradient[t] = -weight * batch->advantages[t] * (FAULT == WRONG_SLOPE ? 1.05f : 1.0f);
    }
    return RLHF_OK;
}

static int32_t coefficient(void *self, const rlhf_host *host, const rlhf_progress *progress, double *value) {
    *value = 0.5;
    return RLHF_OK;
}

/* A size that ends within a pointer, so that neither half of it may be used. */
#define WITHIN(type, field) (offsetof(type, field) + sizeof(void *) / 2)

static const rlhf_plugin shorter = {.size = WITHIN(rlhf_plugin, observe), .kind = RLHF_KIND_KL_CONTROL,
                                    .name = "shorter", .coefficient = coefficient, .observe = (void *)-1};

/* As a later minor version would lay them out: longer, and with a kind that is not known yet. */
static const struct { rlhf_plugin known; void *added[4]; } estimator = {{
    .size = FAULT == NEWER_MINOR ? sizeof estimator
          : FAULT == CUT_FUNCTION ? WITHIN(rlhf_plugin, estimate) : sizeof(rlhf_plugin),
    .kind = RLHF_KIND_ADVANTAGE,
    .needs = FAULT == UNKNOWN_NEED ? 1u << 30 : 0,
    .name = "planted",
    .version = "7.0",
    .create = create,
    .destroy = free,
    .estimate = FAULT == NO_FUNCTION ? NULL : estimate,
}, {(void *)1, (void *)1, (void *)1, (void *)1}};
static const rlhf_plugin objective = {.size = sizeof objective, .kind = RLHF_KIND_POLICY_LOSS, .name = "planted_loss", .loss = loss};
static const rlhf_plugin future = {.size = sizeof future, .kind = 99, .name = "future"};

const rlhf_library *rlhf_plugin_entry(void) {
    static const rlhf_plugin *const plugins[] = {FAULT == SHORTER ? &shorter : &estimator.known, &objective, &future};
    static const struct { rlhf_library known; void *added[4]; } library = {{
        FAULT == NEWER_MINOR ? sizeof library
            : FAULT == CUT_LIBRARY ? WITHIN(rlhf_library, plugins) : sizeof(rlhf_library),
        RLHF_ABI_MAJOR + (FAULT == OTHER_MAJOR),
        RLHF_ABI_MINOR + (FAULT == NEWER_MINOR ? 1000 : 0),
        FAULT == NEWER_MINOR ? 3 : 2,
        plugins,
    }, {(void *)1}};
    return &library.known;
}
