/* rlhf.h: the plugin ABI of rlhf, version 1.3. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * A plugin library is a shared library that exports one function, rlhf_plugin_entry, and links to nothing of
 * rlhf's. Build one with `cc -shared -fPIC mine.c -o libmine.so` and load it with `--plugin ./libmine.so`.
 *
 * Compatibility
 *   A host loads every library of its major version, whichever minor version is the newer. Within a major
 *   version a struct that begins with `size` only grows, at its end, and no field changes its meaning. Whoever
 *   fills such a struct sets `size` to its sizeof. A field that lies past `size` counts as zero or NULL, so test
 *   it with RLHF_HAS before reading a field added after 1.0. Structs with no `size` never change.
 *   A host passes over plugins of a kind that it does not know, and refuses one with a need that it does not know.
 *
 * Ownership
 *   The library is never unloaded. All that rlhf_plugin_entry returns must stay valid and unchanged for good.
 *   All that the host passes belongs to the host and is valid until the call returns. The host allocates every
 *   output and, unless stated, fills it with zeros. An array of no elements may be any pointer.
 *
 * Threads
 *   Calls on one instance never overlap, but may come from different threads. Several instances of a plugin can
 *   exist, and be called, at once. No exception, panic or longjmp may leave a call.
 *
 * Ranks
 *   Each rank has its own instances. A reward or a loss is given only its rank's share of the sequences,
 *   though `prepare` sees the whole mini-batch, and a reward that saves state scores everything on the first rank.
 *   `balance` is called on the first rank alone. Every other call is made on every rank with the same inputs, and
 *   must give the same result there. The first rank's state is the one that is saved.
 *
 * Errors
 *   A function returns RLHF_OK, or else calls host->error and returns RLHF_ERROR. An error stops the run. So does
 *   an output that is not finite when all inputs were.
 *
 * Batches
 *   A batch holds response tokens only, with no padding. Sequence i is the elements offsets[i] up to
 *   offsets[i + 1] of each per-token array; offsets[0] is 0, and no sequence is empty. `mask` is 1 on tokens that
 *   are trained on and 0 on the rest (a tool's reply, say). A whole sequence may be masked. Text is UTF-8.
 */
#ifndef RLHF_H
#define RLHF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RLHF_ABI_MAJOR 1
#define RLHF_ABI_MINOR 3

#define RLHF_OK 0
#define RLHF_ERROR 1

/* Whether the struct that `pointer` points to is long enough to hold `field`. */
#define RLHF_HAS(pointer, field) \
    ((size_t)((const char *)(&(pointer)->field + 1) - (const char *)(pointer)) <= (pointer)->size)

#ifdef _WIN32
#define RLHF_EXPORT __declspec(dllexport)
#else
#define RLHF_EXPORT __attribute__((visibility("default")))
#endif

/* Kinds, each with the functions of rlhf_plugin that it must set. */
#define RLHF_KIND_REWARD 1      /* score; check_truth is optional */
#define RLHF_KIND_SHAPER 2      /* shape */
#define RLHF_KIND_ADVANTAGE 3   /* estimate */
#define RLHF_KIND_KL 4          /* divergence */
#define RLHF_KIND_KL_CONTROL 5  /* coefficient; observe is optional */
#define RLHF_KIND_POLICY_LOSS 6 /* loss; with RLHF_NEEDS_MINI_BATCH, prepare too */
#define RLHF_KIND_PARALLEL 7    /* plan, balance or both; since 1.1 */
#define RLHF_KIND_PREFERENCE_LOSS 8 /* compare; since 1.2 */

/* Needs: work that the host does only for a plugin that asks for it. */
#define RLHF_NEEDS_GROUND_TRUTH 0x01u   /* reward: a row without one is refused before training */
#define RLHF_NEEDS_GROUPS 0x02u         /* advantage: stored rows are batched as whole groups */
#define RLHF_NEEDS_VALUES 0x04u         /* advantage: a critic is trained, on the returns */
#define RLHF_NEEDS_BASELINES 0x08u      /* advantage: each prompt is also answered greedily, and scored */
#define RLHF_NEEDS_OLD_LOG_PROBS 0x10u  /* advantage */
#define RLHF_NEEDS_SUM_PI_SQUARED 0x20u /* advantage */
#define RLHF_NEEDS_COMPONENTS 0x40u     /* advantage: the score, its details, and each shaper's contribution */
#define RLHF_NEEDS_MINI_BATCH 0x80u     /* policy loss: prepare is called; it costs a forward pass */
/* Since 1.2. */
#define RLHF_NEEDS_REFERENCE 0x100u /* policy loss, preference loss: the reference model's log-probabilities */
#define RLHF_NEEDS_ENTROPY 0x200u   /* policy loss */
#define RLHF_NEEDS_TOKENS 0x400u    /* policy loss */
#define RLHF_NEEDS_SCORES 0x800u    /* preference loss: it trains a reward model, and not a policy */
/* policy loss: it has no gradient on a sequence whose advantages are all zero, so that need not be computed */
#define RLHF_NEEDS_ONLY_ADVANTAGED 0x1000u

/* Flags: facts about a plugin that a host may ignore. */
#define RLHF_FLAG_SURROGATE 0x01u /* kl, losses: by design, the derivative is not that of the value */

/* The host's services. They may be used only during the call that was given them, on its thread. */
typedef struct rlhf_host rlhf_host;
struct rlhf_host {
    size_t size;
    void *context; /* the host's own */
    /* Says why the call is about to fail. The message is copied. */
    void (*error)(const rlhf_host *host, const char *message);
    /* Reports a named number; the name is copied. From `score` it is a detail of that response. From `loss` it is
     * this call's share of a metric: the shares of one mini-batch are added up. Elsewhere it is ignored. */
    void (*metric)(const rlhf_host *host, const char *name, double value);
    /* From `save` only: appends bytes to the saved state. */
    void (*write)(const rlhf_host *host, const uint8_t *bytes, size_t count);
};

/* `length` bytes, followed by a NUL. Model output can hold a NUL of its own. */
typedef struct rlhf_text {
    const char *data;
    size_t length;
} rlhf_text;

/* One response, for rewards and shapers. */
typedef struct rlhf_response {
    size_t size;
    rlhf_text prompt;       /* decoded without special tokens */
    rlhf_text text;         /* the response, decoded without special tokens */
    rlhf_text ground_truth; /* data is NULL if the row has none */
    rlhf_text data_source;
    rlhf_text extra_json;   /* the row's extra_info as JSON; "null" if it has none */
    size_t token_count;     /* at least 1; counts the end token */
    const uint32_t *tokens; /* [token_count] */
    const uint8_t *mask;    /* [token_count] */
    size_t max_tokens;      /* the run's limit on token_count */
    uint32_t truncated;     /* 1 if the response was cut at the limit */
} rlhf_response;

/* A whole training batch, over all ranks. An input that needs asking for is NULL unless it was. */
typedef struct rlhf_advantage_batch {
    size_t size;
    size_t sequences;
    const size_t *offsets;  /* [sequences + 1] */
    const float *rewards;   /* [tokens], after shaping and any KL penalty */
    const uint8_t *mask;    /* [tokens] */
    const uint32_t *groups; /* [sequences], each below `sequences`; a group's members need not be adjacent */
    const float *values;    /* [tokens], the critic's value of the state before each token */
    const float *baselines; /* [sequences], the score of the greedy response to the same prompt */
    const float *old_log_probs;  /* [tokens] */
    const float *sum_pi_squared; /* [tokens], the sum of the squared probabilities over the vocabulary */
    size_t component_count;
    const char *const *component_names; /* [component_count] */
    const float *components;            /* [component_count][sequences] */
    float *advantages; /* out, [tokens]; not read where masked */
    float *returns;    /* out, [tokens]; not read where masked */
} rlhf_advantage_batch;

/* Tokens whose divergence from the reference is wanted, each independently of the others. */
typedef struct rlhf_kl_batch {
    size_t size;
    size_t tokens;
    const float *log_probs;     /* [tokens] */
    const float *ref_log_probs; /* [tokens] */
    float *values;              /* out, [tokens] */
    float *derivatives;         /* out, [tokens], of each value by its log_probs entry */
} rlhf_kl_batch;

/* Where a run stands. */
typedef struct rlhf_progress {
    size_t size;
    uint64_t step; /* from 1 to total_steps */
    uint64_t total_steps;
} rlhf_progress;

/* Some whole sequences of a mini-batch. The losses and gradients of a mini-batch's calls are added up, and the sum
 * must not depend on how the host splits it: normalise by `weights` or the totals, never by this call's size. */
typedef struct rlhf_loss_batch {
    size_t size;
    size_t sequences;
    const size_t *offsets;      /* [sequences + 1] */
    const float *log_probs;     /* [tokens], of the policy being trained */
    const float *old_log_probs; /* [tokens], of the policy at the start of the step */
    const float *advantages;    /* [tokens] */
    const uint8_t *mask;        /* [tokens] */
    const float *importance;    /* [tokens], off-policy weights that multiply the token losses; 1 when unused */
    const float *weights;       /* [tokens], the run's aggregation: loss = sum of weight * token loss; 0 if masked */
    const uint64_t *keys;       /* [sequences], distinct within the mini-batch and reproducible: seeds and names */
    size_t total_tokens;        /* unmasked tokens in the whole mini-batch */
    size_t total_sequences;     /* sequences in the whole mini-batch */
    /* Since 1.2. Each is NULL unless it was asked for, and is a constant: no gradient flows through it. */
    const float *ref_log_probs; /* [tokens] */
    const float *entropy;       /* [tokens], of the policy being trained, over the vocabulary */
    const uint32_t *tokens;     /* [tokens], the ids */
} rlhf_loss_batch;

/* Since 1.2. Pairs of responses to a prompt, each judged independently of the others; the host takes the mean. In an
 * array of [pairs][2] the chosen response comes first. */
typedef struct rlhf_pair_batch {
    size_t size;
    size_t pairs;
    const double *scores;     /* [pairs][2], the sum of the policy's log-probabilities over the trained tokens; with
                                 RLHF_NEEDS_SCORES, the reward model's score */
    const double *references; /* [pairs][2], the same sum under the reference; 0 without RLHF_NEEDS_REFERENCE */
    const size_t *lengths;    /* [pairs][2], the tokens in that sum; at least 1 */
    const double *margins;    /* [pairs], the row's `margin`, or 0 */
    float *losses;            /* out, [pairs] */
    float *derivatives;       /* out, [pairs][2], of the pair's loss by each of its scores */
    float *rewards;           /* out, [pairs][2], how good the loss takes each response to be; for metrics */
} rlhf_pair_batch;

/* The ranks, and the actor that they will hold. */
typedef struct rlhf_cluster {
    size_t size;
    size_t ranks;
    size_t ranks_per_node; /* consecutive ranks on one host; it divides `ranks` */
    size_t query_heads;
    size_t key_heads;
    uint64_t memory_bytes; /* of the rank that has least */
    size_t block_count;
    const uint64_t *block_bytes; /* [block_count], each block's weights in the compute precision; last, the rest */
    /* Since 1.3. */
    size_t experts; /* in each layer that has any; 0 in a dense model */
} rlhf_cluster;

/* What is divided among ranks. Each includes those before it. */
#define RLHF_SHARDED_NOTHING 0
#define RLHF_SHARDED_OPTIMIZER 1
#define RLHF_SHARDED_GRADIENTS 2
#define RLHF_SHARDED_PARAMETERS 3

/* How ranks are grouped, and what each holds. It starts as plain data parallelism: every count 1, and the rest 0. */
typedef struct rlhf_plan {
    size_t size;
    uint32_t sharded;
    size_t shard_ranks;    /* consecutive ranks that share one copy; it must divide the ranks */
    size_t sequence_ranks; /* consecutive ranks that divide each pass's tokens, and are one worker; it must divide
                              the ranks, and be at most the query heads */
    uint32_t prefetch;     /* 1 to gather the next block's weights while computing this one */
    uint32_t gather_for_sampling; /* 1 to gather all the weights once to sample, not each block for each token */
    /* Since 1.3. With `tensor_ranks` above 1, `sequence_ranks` and `expert_ranks` count such groups, not ranks. */
    size_t tensor_ranks; /* consecutive ranks that split each matrix, and see the same tokens; it must divide the
                            ranks, and `shard_ranks` if anything is sharded */
    size_t expert_ranks; /* consecutive ranks that each hold some of a layer's experts; it must divide the ranks */
    uint32_t bfloat16_gradients; /* 1 to round gradients to bfloat16 on their way to other ranks */
} rlhf_plan;

/* Sequences to be shared out: a mini-batch, a batch to score, or prompts to answer. */
typedef struct rlhf_work {
    size_t size;
    size_t workers;      /* at least 1; a worker may get no sequence */
    size_t token_budget; /* the most tokens in one of a worker's passes */
    size_t sequences;
    const uint32_t *prompts;        /* [sequences], the same for those with one prompt, which a worker computes once */
    const size_t *prompt_lengths;   /* [sequences] */
    const size_t *response_lengths; /* [sequences]; for a prompt to answer, the most tokens of all its responses */
} rlhf_work;

/* A parameter, which users set as `--plugin NAME:name=value`. */
typedef struct rlhf_param {
    const char *name;
    const char *default_value;
    const char *about;
} rlhf_param;

/* One plugin. Leave what does not concern it zero. `self` is what `create` made, or NULL with no `create`. */
typedef struct rlhf_plugin {
    size_t size;
    uint32_t kind;
    uint32_t needs;
    uint32_t flags;
    const char *name;
    const char *version;
    const char *about;        /* one line */
    const char *aliases;      /* other names, separated by commas, or NULL */
    const char *data_sources; /* reward: the rows it scores when a run names no reward, separated by commas;
                               * "aime*" is all that start so */
    size_t param_count;
    const rlhf_param *params; /* [param_count] */

    /* Optional. values[i] is the text given for params[i], or its default. Refuse bad values here. */
    int32_t (*create)(const rlhf_host *host, const char *const *values, void **self);
    /* Optional. The last call on an instance; not made if `create` failed. */
    void (*destroy)(void *self);
    /* Optional, as a pair, for state that outlives a step. `save` hands it to host->write. `load` is given those
     * bytes on an instance newly created with the same parameters. */
    int32_t (*save)(void *self, const rlhf_host *host);
    int32_t (*load)(void *self, const rlhf_host *host, const uint8_t *bytes, size_t count);

    /* Optional, for a reward. Called before training with each row's ground truth, whose data is NULL if the row has
     * none, to refuse one that it cannot use. */
    int32_t (*check_truth)(void *self, const rlhf_host *host, rlhf_text ground_truth);
    /* Scores one response. The host puts the score on the last unmasked token. */
    int32_t (*score)(void *self, const rlhf_host *host, const rlhf_response *response, double *score);
    /* Changes `rewards`, [token_count], which hold the score and the work of earlier shapers. */
    int32_t (*shape)(void *self, const rlhf_host *host, const rlhf_response *response, float *rewards);
    /* Fills batch->advantages and batch->returns. Called once a step. */
    int32_t (*estimate)(void *self, const rlhf_host *host, const rlhf_advantage_batch *batch);
    /* Fills batch->values and batch->derivatives. */
    int32_t (*divergence)(void *self, const rlhf_host *host, const rlhf_kl_batch *batch);
    /* Gives the KL coefficient for a step. Called once a step, before `observe`. */
    int32_t (*coefficient)(void *self, const rlhf_host *host, const rlhf_progress *progress, double *coefficient);
    /* Learns the KL that a step measured over its `samples` sequences. */
    int32_t (*observe)(void *self, const rlhf_host *host, double kl, uint64_t samples);
    /* Sees the whole mini-batch, with current log-probabilities, before the calls of `loss` on its parts. */
    int32_t (*prepare)(void *self, const rlhf_host *host, const rlhf_loss_batch *batch);
    /* Gives these sequences' share of the loss, and in `gradient`, [tokens], its derivative by each log_probs
     * entry, which must be 0 where masked. */
    int32_t (*loss)(void *self, const rlhf_host *host, const rlhf_loss_batch *batch, double *loss, float *gradient);

    /* Since 1.1. A run's strategies are called in turn, each on what those before it gave; the first is always
     * `ddp`. They keep no state across a resume. `plan` refines the plan, once, before any weights are loaded. */
    int32_t (*plan)(void *self, const rlhf_host *host, const rlhf_cluster *cluster, rlhf_plan *plan);
    /* Changes `owners`, [sequences]: the worker that gets each sequence, below work->workers. */
    int32_t (*balance)(void *self, const rlhf_host *host, const rlhf_work *work, uint32_t *owners);

    /* Since 1.2. Fills batch->losses, batch->derivatives and batch->rewards. */
    int32_t (*compare)(void *self, const rlhf_host *host, const rlhf_pair_batch *batch);
} rlhf_plugin;

/* The first three fields are the same in every version of the ABI. */
typedef struct rlhf_library {
    size_t size;
    uint32_t abi_major; /* RLHF_ABI_MAJOR */
    uint32_t abi_minor; /* RLHF_ABI_MINOR */
    size_t plugin_count;
    const rlhf_plugin *const *plugins; /* [plugin_count] */
} rlhf_library;

/* The entry point. It may be called more than once, from any thread. Its name may carry a suffix, as in
 * rlhf_plugin_entry_mine, so that several libraries can also be linked into one program. */
RLHF_EXPORT const rlhf_library *rlhf_plugin_entry(void);

#ifdef __cplusplus
}
#endif

#endif
