/* rlhf.h: the plugin ABI of rlhf, version 1.4. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * A plugin adds a reward, an advantage estimator, a loss, a curriculum or a parallelism strategy to rlhf. In this file
 * the "host" is the rlhf process that loads the plugin, and a "row" is one record of the training dataset.
 *
 * Getting started
 *   1. Choose a kind (RLHF_KIND_*), and write the functions that the kind requires.
 *   2. Put them in an rlhf_plugin, and list that in an rlhf_library.
 *   3. Export rlhf_plugin_entry, which returns the library. You do not link against anything from rlhf.
 *   4. Build, test and train:
 *        cc -shared -fPIC mine.c -o libmine.so
 *        rlhf plugin check ./libmine.so
 *        rlhf train --plugin ./libmine.so
 *   `rlhf plugin new NAME --kind KIND --lang c` writes a working plugin to start from.
 *
 * Lifecycle
 *   The host calls rlhf_plugin_entry when it loads the library. To make an instance of a plugin it calls `create`,
 *   followed by `load` if the run resumes from a checkpoint. It then calls the functions of the plugin's kind as
 *   training goes on, `save` when it needs the state, and finally `destroy`.
 *
 * Batches
 *   A batch is packed: it holds response tokens only, with no prompt tokens and no padding. An array marked [tokens]
 *   has one element for each token of the batch, and sequence i occupies the elements from offsets[i] up to, but
 *   not including, offsets[i + 1]. offsets[0] is 0, offsets[sequences] is the number of tokens, and no sequence is
 *   empty. `mask` is the loss mask: 1 on tokens that are trained on, and 0 on the others, such as a tool's output.
 *   A whole sequence may be masked. All text is UTF-8.
 *
 * Errors
 *   A function returns RLHF_OK on success. To fail, it calls host->error with a message and returns RLHF_ERROR,
 *   which stops the run. The host also treats a NaN or infinite output as an error, if all inputs were finite.
 *
 * Ownership
 *   The library is never unloaded, and everything reachable from rlhf_plugin_entry's result must stay valid and
 *   unchanged until the process ends. Everything that the host passes to a function belongs to the host, and is
 *   valid only until that function returns. The host allocates every output, and fills it with zeros unless this
 *   file says otherwise. The pointer to an empty array may have any value.
 *
 * Threads
 *   Calls on one instance never overlap, but successive calls may come from different threads. A plugin can have
 *   several instances, and those can be called concurrently. No exception, panic or longjmp may escape from a call.
 *
 * Distributed training
 *   Each rank has its own instances. Most functions are called on every rank with the same inputs, and must give
 *   the same result on each. These are the exceptions:
 *   - A reward or a loss gets only its rank's share of the sequences, although `prepare` gets the whole mini-batch.
 *   - A reward that saves state scores every sequence on rank 0.
 *   - `balance` and a curriculum's functions are called on rank 0 only.
 *   A checkpoint stores the state of rank 0's instance.
 *
 * Compatibility
 *   A host loads any library that has its major version, whether the library's minor version is older or newer.
 *   Within a major version, no field changes its meaning, a struct that begins with `size` gains fields only at its
 *   end, and other structs never change. Whoever fills in a struct sets `size` to its sizeof. A field that lies
 *   beyond `size` counts as zero or NULL, so check with RLHF_HAS before you read a field that was added after 1.0.
 *   A host skips a plugin whose kind it does not know, and rejects a plugin with a need that it does not know.
 */
#ifndef RLHF_H
#define RLHF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RLHF_ABI_MAJOR 1
#define RLHF_ABI_MINOR 4

#define RLHF_OK 0
#define RLHF_ERROR 1

/* True if the struct at `pointer` is long enough to contain `field`. Example: RLHF_HAS(batch, entropy). */
#define RLHF_HAS(pointer, field) \
    ((size_t)((const char *)(&(pointer)->field + 1) - (const char *)(pointer)) <= (pointer)->size)

#ifdef _WIN32
#define RLHF_EXPORT __declspec(dllexport)
#else
#define RLHF_EXPORT __attribute__((visibility("default")))
#endif

/* The values of rlhf_plugin.kind. Each comment names the functions of rlhf_plugin that the kind requires. */

/* A reward scores responses. It requires `score`; `check_truth` is optional. */
#define RLHF_KIND_REWARD 1
/* A reward shaper adjusts a response's per-token rewards after scoring. It requires `shape`. */
#define RLHF_KIND_SHAPER 2
/* An advantage estimator turns rewards into advantages and returns. It requires `estimate`. */
#define RLHF_KIND_ADVANTAGE 3
/* A KL estimator measures how far the policy is from the reference policy. It requires `divergence`. */
#define RLHF_KIND_KL 4
/* A KL controller sets the coefficient of the KL term. It requires `coefficient`; `observe` is optional. */
#define RLHF_KIND_KL_CONTROL 5
/* A policy loss is the actor's objective. It requires `loss`, and also `prepare` with RLHF_NEEDS_MINI_BATCH. */
#define RLHF_KIND_POLICY_LOSS 6
/* A parallelism strategy divides the model or the batch among ranks. It requires `plan`, `balance` or both.
 * Since 1.1. */
#define RLHF_KIND_PARALLEL 7
/* A preference loss is the objective of `rlhf dpo` or `rlhf reward`. It requires `compare`. Since 1.2. */
#define RLHF_KIND_PREFERENCE_LOSS 8
/* A curriculum chooses what each step trains on. It requires `select`, or `replay` with RLHF_NEEDS_EPISODES; `record`
 * is optional. Since 1.4. */
#define RLHF_KIND_CURRICULUM 9

/* The bits of rlhf_plugin.needs; combine them with |. Most of them ask for an input that takes work to compute,
 * which the host provides only on request. Each comment starts with the kinds that the bit applies to. */

/* Reward: every row must have a ground truth. The host checks this before training. */
#define RLHF_NEEDS_GROUND_TRUTH 0x01u
/* Advantage: in offline training, the responses to one prompt are kept in the same batch. */
#define RLHF_NEEDS_GROUPS 0x02u
/* Advantage: the host trains a critic on the returns, and provides its `values`. */
#define RLHF_NEEDS_VALUES 0x04u
/* Advantage: the host also generates and scores a greedy response to each prompt, and provides `baselines`. */
#define RLHF_NEEDS_BASELINES 0x08u
/* Advantage: the host provides `old_log_probs`. */
#define RLHF_NEEDS_OLD_LOG_PROBS 0x10u
/* Advantage: the host provides `sum_pi_squared`. */
#define RLHF_NEEDS_SUM_PI_SQUARED 0x20u
/* Advantage: the host provides `components`. */
#define RLHF_NEEDS_COMPONENTS 0x40u
/* Policy loss: the host calls `prepare` on each whole mini-batch, which costs an extra forward pass. */
#define RLHF_NEEDS_MINI_BATCH 0x80u

/* The next five needs are available since 1.2. */

/* Policy loss, preference loss: the host provides the reference policy's log-probabilities. */
#define RLHF_NEEDS_REFERENCE 0x100u
/* Policy loss: the host provides `entropy`. */
#define RLHF_NEEDS_ENTROPY 0x200u
/* Policy loss: the host provides `tokens`. */
#define RLHF_NEEDS_TOKENS 0x400u
/* Preference loss: the loss trains a reward model instead of a policy, so `scores` holds that model's outputs. */
#define RLHF_NEEDS_SCORES 0x800u
/* Policy loss: the plugin promises a zero gradient on any sequence whose advantages are all zero, so the host may
 * skip such sequences. */
#define RLHF_NEEDS_ONLY_ADVANTAGED 0x1000u

/* The remaining needs are available since 1.4. */

/* Advantage: the host provides `turn_ids` and `roles`. */
#define RLHF_NEEDS_TURNS 0x2000u
/* Curriculum: the host provides `episodes`, calls `replay`, and turns on importance correction. */
#define RLHF_NEEDS_EPISODES 0x4000u

/* The bits of rlhf_plugin.flags. Unlike a need, a flag may be ignored by the host. */

/* KL, policy loss, preference loss: the derivative is deliberately not that of the value, as with a stop-gradient.
 * `rlhf plugin check` then does not compare it with finite differences. */
#define RLHF_FLAG_SURROGATE 0x01u

/* Callbacks into the host. Use them only during the call that received them, and only on that call's thread. */
typedef struct rlhf_host rlhf_host;
struct rlhf_host {
    size_t size;
    void *context; /* private to the host */
    /* Sets the error message. Call it before you return RLHF_ERROR. The host copies the message. */
    void (*error)(const rlhf_host *host, const char *message);
    /* Reports a named number. The host copies the name.
     * - In `score`, the number is a detail of the response, such as its accuracy.
     * - In `loss`, it is this micro-batch's contribution to a metric, which the host sums over the mini-batch.
     * - In any other function, it is ignored. */
    void (*metric)(const rlhf_host *host, const char *name, double value);
    /* Appends `count` bytes to the call's result. Only `save` and `replay` may call it. */
    void (*write)(const rlhf_host *host, const uint8_t *bytes, size_t count);
};

/* A string of `length` bytes, followed by a NUL. Generated text can contain NULs too, so prefer `length` to strlen. */
typedef struct rlhf_text {
    const char *data;
    size_t length;
} rlhf_text;

/* The input of `score` and `shape`: one response, with the row that it answers. */
typedef struct rlhf_response {
    size_t size;
    rlhf_text prompt;       /* the prompt, decoded without special tokens */
    rlhf_text text;         /* the response, decoded without special tokens */
    rlhf_text ground_truth; /* the row's expected answer; `data` is NULL if the row has none */
    rlhf_text data_source;  /* the row's data_source column, such as "openai/gsm8k" */
    rlhf_text extra_json;   /* the row's extra_info column as JSON, or "null" if the row has none */
    size_t token_count;     /* the response's length, including any end-of-sequence token; at least 1 */
    const uint32_t *tokens; /* [token_count] the token ids */
    const uint8_t *mask;    /* [token_count] the loss mask */
    size_t max_tokens;      /* the run's limit on token_count */
    uint32_t truncated;     /* 1 if the response was cut off at that limit, otherwise 0 */
} rlhf_response;

/* The inputs and outputs of `estimate`: a step's whole batch, with the sequences of all ranks. */
typedef struct rlhf_advantage_batch {
    size_t size;
    size_t sequences;      /* the number of sequences */
    const size_t *offsets; /* [sequences + 1] where each sequence starts; see "Batches" above */
    const float *rewards;  /* [tokens] the per-token rewards, after shaping and any KL penalty */
    const uint8_t *mask;   /* [tokens] the loss mask */
    /* [sequences] Each sequence's group id, which is less than `sequences`. A group is the responses to one prompt.
     * Its members need not be adjacent. */
    const uint32_t *groups;

    /* Each of the following input arrays is NULL unless the plugin declares the RLHF_NEEDS_* bit of the same name. */
    const float *values;         /* [tokens] the critic's value of the state before each token */
    const float *baselines;      /* [sequences] the score of the greedy response to the same prompt */
    const float *old_log_probs;  /* [tokens] log-probabilities under the policy at the start of the step */
    const float *sum_pi_squared; /* [tokens] the sum of that policy's squared probabilities over the vocabulary */
    /* The reward components are the score, the details that the reward reported, and each shaper's contribution. */
    size_t component_count;
    const char *const *component_names; /* [component_count] */
    const float *components;            /* [component_count][sequences] */

    float *advantages; /* output, [tokens]; masked elements are ignored */
    float *returns;    /* output, [tokens] the critic's targets; masked elements are ignored */

    /* Since 1.4. These are NULL unless the plugin declares RLHF_NEEDS_TURNS. */
    /* [tokens] The index of each token's turn within its sequence, from 0. The masked tokens after a reply belong to
     * its turn. A turn's own score is the reward of its last unmasked token. */
    const uint32_t *turn_ids;
    const char *const *roles; /* [sequences] the role that the policy played; "" unless the agent scores roles */
} rlhf_advantage_batch;

/* The inputs and outputs of `divergence`. Each token's outputs must depend only on that token's inputs. */
typedef struct rlhf_kl_batch {
    size_t size;
    size_t tokens;              /* the number of tokens */
    const float *log_probs;     /* [tokens] log-probabilities under the policy */
    const float *ref_log_probs; /* [tokens] log-probabilities under the reference policy */
    float *values;              /* output, [tokens] the KL estimates */
    float *derivatives;         /* output, [tokens] the derivative of values[t] with respect to log_probs[t] */
} rlhf_kl_batch;

/* The input of `coefficient`: how far training has got. */
typedef struct rlhf_progress {
    size_t size;
    uint64_t step;        /* the current step, from 1 to total_steps */
    uint64_t total_steps; /* the number of steps in the run */
} rlhf_progress;

/* The input of `loss`, for which it is one micro-batch of whole sequences, and of `prepare`, for which it is a whole
 * mini-batch.
 *
 * The host sums the losses and gradients of a mini-batch's micro-batches. That sum must not depend on how the
 * mini-batch is split, so normalise by `weights`, `total_tokens` or `total_sequences`, and never by the size of the
 * micro-batch. */
typedef struct rlhf_loss_batch {
    size_t size;
    size_t sequences;           /* the number of sequences in this call */
    const size_t *offsets;      /* [sequences + 1] where each sequence starts; see "Batches" above */
    const float *log_probs;     /* [tokens] log-probabilities under the current policy */
    const float *old_log_probs; /* [tokens] log-probabilities under the policy at the start of the step */
    const float *advantages;    /* [tokens] */
    const uint8_t *mask;        /* [tokens] the loss mask */
    /* [tokens] Importance weights for off-policy correction. Multiply each token's loss by its weight. All are 1
     * if the run uses no correction. */
    const float *importance;
    /* [tokens] Weights that implement the run's loss aggregation mode (verl's loss_agg_mode): the loss is the sum
     * over t of weights[t] times token t's loss. They are 0 on masked tokens. */
    const float *weights;
    /* [sequences] An id for each sequence, unique within the mini-batch and deterministic. Use it to seed random
     * numbers, or to recognise in `loss` a sequence that `prepare` saw. */
    const uint64_t *keys;
    size_t total_tokens;    /* the number of unmasked tokens in the whole mini-batch */
    size_t total_sequences; /* the number of sequences in the whole mini-batch */

    /* Since 1.2. These are NULL unless the plugin declares RLHF_NEEDS_REFERENCE, RLHF_NEEDS_ENTROPY and
     * RLHF_NEEDS_TOKENS respectively. They are constants: no gradient flows through them. */
    const float *ref_log_probs; /* [tokens] log-probabilities under the reference policy */
    const float *entropy;       /* [tokens] the entropy of the current policy's distribution over the vocabulary */
    const uint32_t *tokens;     /* [tokens] the token ids */
} rlhf_loss_batch;

/* Since 1.2. The inputs and outputs of `compare`: preference pairs, each a chosen and a rejected response to one
 * prompt. In a [pairs][2] array, element 2 * p belongs to pair p's chosen response, and element 2 * p + 1 to its
 * rejected one. Each pair's outputs must depend only on that pair's inputs. The host averages the losses. */
typedef struct rlhf_pair_batch {
    size_t size;
    size_t pairs; /* the number of pairs */
    /* [pairs][2] The policy's log-probability of each response, summed over its unmasked tokens. With
     * RLHF_NEEDS_SCORES it is the reward model's score instead. */
    const double *scores;
    const double *references; /* [pairs][2] the same sum under the reference policy; 0 without RLHF_NEEDS_REFERENCE */
    const size_t *lengths;    /* [pairs][2] the number of tokens in that sum; at least 1 */
    const double *margins;    /* [pairs] the row's `margin` column, or 0 if it has none */
    float *losses;            /* output, [pairs] */
    float *derivatives;       /* output, [pairs][2] the derivative of the pair's loss with respect to each score */
    float *rewards;           /* output, [pairs][2] each response's implicit reward, which is used only for metrics */
} rlhf_pair_batch;

/* The input of `plan`: the ranks of the run, and the shape of the actor model. */
typedef struct rlhf_cluster {
    size_t size;
    size_t ranks;          /* the world size */
    size_t ranks_per_node; /* how many consecutive ranks share a node; it divides `ranks` */
    size_t query_heads;    /* the number of attention heads */
    size_t key_heads;      /* the number of KV heads */
    uint64_t memory_bytes; /* the memory of the rank that has the least */
    size_t block_count;    /* the length of block_bytes */
    /* [block_count] The size of each transformer block's weights, in the compute precision. The last element covers
     * the weights outside the blocks: the embeddings, the final norm and the output head. */
    const uint64_t *block_bytes;

    /* Since 1.3. */
    size_t experts; /* the number of experts in each MoE layer, or 0 for a dense model */
} rlhf_cluster;

/* The values of rlhf_plan.sharded, which are ZeRO's stages. Each stage also shards what the earlier ones do. */
#define RLHF_SHARDED_NOTHING 0
#define RLHF_SHARDED_OPTIMIZER 1
#define RLHF_SHARDED_GRADIENTS 2
#define RLHF_SHARDED_PARAMETERS 3

/* The parallel layout, which `plan` edits. It starts as plain data parallelism, with every group size 1 and every
 * other field 0. A group consists of consecutive ranks, and each group size must divide the world size. */
typedef struct rlhf_plan {
    size_t size;
    uint32_t sharded;   /* one of RLHF_SHARDED_* */
    size_t shard_ranks; /* the FSDP group size: how many ranks share one sharded copy of the model */
    /* The sequence-parallel (Ulysses) group size: how many ranks split each micro-batch's tokens. The group counts
     * as one worker in rlhf_work. The size must be at most query_heads. */
    size_t sequence_ranks;
    uint32_t prefetch; /* 1 to all-gather the next block's weights while the current block is computed */
    /* 1 to all-gather the whole model once for a rollout, instead of each block for each generated token. */
    uint32_t gather_for_sampling;

    /* The remaining fields are available since 1.3. */

    /* The tensor-parallel group size: how many ranks partition each weight matrix, and see the same tokens. If
     * anything is sharded, it must divide shard_ranks. When it is above 1, sequence_ranks and expert_ranks count
     * tensor-parallel groups instead of single ranks. */
    size_t tensor_ranks;
    size_t expert_ranks;         /* the expert-parallel group size: how many ranks divide each layer's experts */
    uint32_t bfloat16_gradients; /* 1 to round gradients to bfloat16 before they are sent to other ranks */
} rlhf_plan;

/* The input of `balance`: sequences to assign to data-parallel workers. They are a mini-batch to train on, a batch
 * to score, or prompts to generate responses for. */
typedef struct rlhf_work {
    size_t size;
    size_t workers;      /* the number of workers; at least 1. A worker may be left without sequences */
    size_t token_budget; /* the maximum number of tokens in a worker's micro-batch */
    size_t sequences;    /* the number of sequences */
    /* [sequences] Each sequence's prompt id. A worker computes a prompt once for all its sequences with that id. */
    const uint32_t *prompts;
    const size_t *prompt_lengths; /* [sequences] in tokens */
    /* [sequences] In tokens. For generation, it is the maximum total length of all the responses to the prompt. */
    const size_t *response_lengths;
} rlhf_work;

/* Since 1.4. The input of `select` and `replay`: the batch that a curriculum is choosing for. */
typedef struct rlhf_selection {
    size_t size;
    /* The batch's number, from 1. It is the step's number, unless dynamic sampling takes several batches in a step. */
    uint64_t batch;
    uint64_t seed;      /* a seed for this call's random numbers; it depends only on the run's seed and the batch */
    size_t batch_size;  /* the number of rows in a batch */
    uint64_t row_count; /* rows are numbered from 0 up to this; 0 if the data has no end */
} rlhf_selection;

/* Since 1.4. The input of `record`: the episodes that were sampled for one row, in one role. */
typedef struct rlhf_group {
    size_t size;
    uint64_t batch;       /* the number of the batch that they were sampled for */
    uint64_t row;         /* their row */
    size_t count;         /* the number of episodes; at least 1 */
    const double *scores; /* [count] each episode's score, before shaping */
    size_t episode_bytes; /* 0 unless the plugin declares RLHF_NEEDS_EPISODES */
    /* [episode_bytes] The episodes, in a form that only the host reads. Copy them to hand them back in `replay`. */
    const uint8_t *episodes;
} rlhf_group;

/* Declares a parameter, which users set with `--plugin NAME:name=value`. */
typedef struct rlhf_param {
    const char *name;
    const char *default_value; /* as a user would type it */
    const char *about;         /* a short description, which `rlhf plugin show` prints */
} rlhf_param;

/* Describes one plugin. Leave the fields that do not apply to it zero.
 *
 * In every function, `self` is the instance that `create` made, or NULL if the plugin has no `create`. */
typedef struct rlhf_plugin {
    size_t size;
    uint32_t kind;       /* one of RLHF_KIND_* */
    uint32_t needs;      /* RLHF_NEEDS_* bits */
    uint32_t flags;      /* RLHF_FLAG_* bits */
    const char *name;    /* the name that selects it, as in `--plugin NAME` or `--plugin PATH#NAME` */
    const char *version; /* the plugin's own version, which each run records */
    const char *about;   /* a one-line description, which `rlhf plugin show` prints */
    const char *aliases; /* other names for it, separated by commas, or NULL */
    /* Rewards only. When a run names no reward, this plugin scores the rows whose data_source is in this
     * comma-separated list. An entry that ends in * matches by prefix, as in "aime*". */
    const char *data_sources;
    size_t param_count;
    const rlhf_param *params; /* [param_count] */

    /* Optional. Makes an instance and stores it in *self. values[i] is the text that the user gave for params[i], or
     * its default. This is the place to reject invalid values. */
    int32_t (*create)(const rlhf_host *host, const char *const *values, void **self);
    /* Optional. Frees the instance. It is the last call on an instance, and is not made if `create` failed. */
    void (*destroy)(void *self);
    /* Optional, but set both or neither. They checkpoint any state that lasts from one step to the next. `save`
     * passes the state to host->write. `load` receives those bytes, on a new instance with the same parameters. */
    int32_t (*save)(void *self, const rlhf_host *host);
    int32_t (*load)(void *self, const rlhf_host *host, const uint8_t *bytes, size_t count);

    /* Reward, optional. The host calls it before training with each row's ground truth, so that the plugin can fail
     * early on one that it cannot use. ground_truth.data is NULL if the row has none. */
    int32_t (*check_truth)(void *self, const rlhf_host *host, rlhf_text ground_truth);
    /* Reward. Writes one response's score to *score. The host makes it the reward of the last unmasked token. */
    int32_t (*score)(void *self, const rlhf_host *host, const rlhf_response *response, double *score);
    /* Shaper. Edits `rewards`, [token_count], in place. On entry it holds the score, as changed by earlier shapers. */
    int32_t (*shape)(void *self, const rlhf_host *host, const rlhf_response *response, float *rewards);
    /* Advantage. Fills batch->advantages and batch->returns. The host calls it once in each step. */
    int32_t (*estimate)(void *self, const rlhf_host *host, const rlhf_advantage_batch *batch);
    /* KL. Fills batch->values and batch->derivatives. */
    int32_t (*divergence)(void *self, const rlhf_host *host, const rlhf_kl_batch *batch);
    /* KL control. Writes the step's KL coefficient to *coefficient. The host calls it once in each step, before
     * `observe`. */
    int32_t (*coefficient)(void *self, const rlhf_host *host, const rlhf_progress *progress, double *coefficient);
    /* KL control, optional. Receives the KL that the step measured, and the number of sequences that it covers. */
    int32_t (*observe)(void *self, const rlhf_host *host, double kl, uint64_t samples);
    /* Policy loss, with RLHF_NEEDS_MINI_BATCH. Receives a whole mini-batch, with the current policy's
     * log-probabilities, before `loss` is called on its micro-batches. */
    int32_t (*prepare)(void *self, const rlhf_host *host, const rlhf_loss_batch *batch);
    /* Policy loss. Writes this micro-batch's contribution to the loss to *loss, and the derivative of that with
     * respect to log_probs[t] to gradient[t]. `gradient` is [tokens], and must stay 0 on masked tokens. The host
     * backpropagates it through the model. */
    int32_t (*loss)(void *self, const rlhf_host *host, const rlhf_loss_batch *batch, double *loss, float *gradient);

    /* Since 1.1. The host calls a run's parallelism strategies in order, starting with the built-in `ddp`, and each
     * edits the result of the one before. A strategy's state is not restored when a run resumes. */

    /* Parallel. Edits *plan in place. The host calls it once, before it loads any weights. */
    int32_t (*plan)(void *self, const rlhf_host *host, const rlhf_cluster *cluster, rlhf_plan *plan);
    /* Parallel. Edits `owners`, [sequences], in place. owners[i] is the worker that gets sequence i, and must be less
     * than work->workers. */
    int32_t (*balance)(void *self, const rlhf_host *host, const rlhf_work *work, uint32_t *owners);

    /* Preference loss, since 1.2. Fills batch->losses, batch->derivatives and batch->rewards. */
    int32_t (*compare)(void *self, const rlhf_host *host, const rlhf_pair_batch *batch);

    /* Since 1.4. For each batch the host calls `select`, samples and scores the rows, calls `replay`, and then `record`
     * for each new group. With rollout.lag, `select` is called that many batches ahead. */

    /* Curriculum. Edits `rows`, [batch_size], in place. On entry it holds the rows that the run would take without a
     * curriculum. A batch must not repeat a row. */
    int32_t (*select)(void *self, const rlhf_host *host, const rlhf_selection *selection, uint64_t *rows);
    /* Curriculum, optional. Receives the scores of one group. */
    int32_t (*record)(void *self, const rlhf_host *host, const rlhf_group *group);
    /* Curriculum, with RLHF_NEEDS_EPISODES. Passes the `episodes` of up to batch_size earlier groups to host->write.
     * The host trains on them after the batch's own. */
    int32_t (*replay)(void *self, const rlhf_host *host, const rlhf_selection *selection);
} rlhf_plugin;

/* Lists the plugins in a library. The first three fields are the same in every version of the ABI. */
typedef struct rlhf_library {
    size_t size;
    uint32_t abi_major; /* set it to RLHF_ABI_MAJOR */
    uint32_t abi_minor; /* set it to RLHF_ABI_MINOR */
    size_t plugin_count;
    const rlhf_plugin *const *plugins; /* [plugin_count] */
} rlhf_library;

/* The one function that a library must export. The host may call it more than once, and from any thread. Its name
 * may have a suffix, as in rlhf_plugin_entry_mine, so that several libraries can be linked into one program. */
RLHF_EXPORT const rlhf_library *rlhf_plugin_entry(void);

#ifdef __cplusplus
}
#endif

#endif
