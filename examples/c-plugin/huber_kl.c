/* A KL estimator that is d^2 / 2 near the reference and grows linearly beyond |d| = 1, where d is the log-ratio.
 * Unlike low_var_kl, its gradient does not vanish for a token that is far from the reference. The plugin has no
 * parameters or state, so it needs no `create`. */

#include <math.h>

#include "rlhf.h"

static int32_t divergence(void *self, const rlhf_host *host, const rlhf_kl_batch *batch) {
    (void)self;
    (void)host;
    for (size_t t = 0; t < batch->tokens; t++) {
        float d = batch->log_probs[t] - batch->ref_log_probs[t];
        batch->values[t] = fabsf(d) > 1 ? fabsf(d) - 0.5f : 0.5f * d * d;
        batch->derivatives[t] = fabsf(d) > 1 ? copysignf(1, d) : d;
    }
    return RLHF_OK;
}

static const rlhf_plugin huber_kl = {
    .size = sizeof huber_kl,
    .kind = RLHF_KIND_KL,
    .name = "huber_kl",
    .version = "1.0.0",
    .about = "Quadratic near the reference, linear far from it",
    .divergence = divergence,
};

const rlhf_library *rlhf_plugin_entry(void) {
    static const rlhf_plugin *const plugins[] = {&huber_kl};
    static const rlhf_library library = {sizeof library, RLHF_ABI_MAJOR, RLHF_ABI_MINOR, 1, plugins};
    return &library;
}
