//! The settings: one typed tree. Each field's comment is its line in `docs/settings.md`.

mod demo;
mod reference;
mod resolve;
mod slot;
pub mod syntax;
mod value;
mod verl;

use std::path::PathBuf;

use serde_json::{Map, Value};

pub use reference::reference;
pub use resolve::{Config, Inputs};
pub use slot::{Plugins, Slot};
pub use value::{Entry, Section};
use value::{at_least_1, below_1, choices, fraction, not_negative, positive, section};

section! {
    Settings {
        /// Seeds the data order, sampling and adapters.
        seed: u64 = 0;
    }
    model: Model, reference: Reference, data: Data, rollout: Rollout, val: Validation, plugins: Plugins,
    algorithm: Algorithm, actor: Actor, critic: Critic, trainer: Trainer
}

section! {
    Model {
        /// A Hugging Face folder or hub name: the actor's starting weights.
        path: Option<String> = None;
        /// Train LoRA adapters of this rank, on actor and critic, over a frozen base. 0 trains every weight.
        lora_rank: usize = 0;
        /// Adapters are scaled by this over their rank.
        lora_alpha: f64 = 16.0 => positive;
        /// The modules that get adapters, such as `[q_proj,v_proj]`.
        lora_targets: Vec<String> = vec!["all-linear".into()];
        /// Compute a prefix that sequences share only once. The results are the same either way.
        share_prefixes: bool = true;
        /// The precision of the exported weights: `float32`, `bfloat16` or `float16`.
        export_dtype: Precision = Precision::Float32;
    }
}

section! {
    Reference {
        /// The model that the KL is measured against; by default the actor's starting weights.
        path: Option<String> = None;
    }
}

section! {
    Data {
        /// Prompts, or stored trajectories, to train on.
        train_files: Vec<String> = Vec::new();
        /// Prompts to validate on.
        val_files: Vec<String> = Vec::new();
        /// Prompts in a step; offline, stored rows. An epoch's remainder is dropped.
        batch_size: usize = 1024 => at_least_1;
        /// In tokens, after the chat template.
        max_prompt_length: usize = 512 => at_least_1;
        /// In tokens, end token included. A longer stored response is cut, with a count.
        max_response_length: usize = 512 => at_least_1;
        /// Drop overlong prompts, with a count.
        filter_overlong_prompts: bool = false;
        /// What to do with an overlong prompt that is not dropped: `error`, or cut it at the `left`, `right` or `middle`.
        truncation: Truncation = Truncation::Error;
        /// Take the rows in a new order each epoch.
        shuffle: bool = true;
        /// Use only this many training rows: random ones with `data.shuffle`, else the first.
        train_max_samples: Option<usize> = None => at_least_1;
        /// The same for validation rows.
        val_max_samples: Option<usize> = None => at_least_1;
        /// The column that holds the prompt.
        prompt_key: String = "prompt".into();
        /// The column that picks the reward and names the validation metrics.
        reward_fn_key: String = "data_source".into();
        /// Further variables for the chat template, as in `data.template_args.enable_thinking=false`.
        template_args: Map<String, Value> = Map::new();
    }
}

section! {
    Rollout {
        /// Responses to each prompt.
        n: usize = 1 => at_least_1;
        /// Divides the logits, in sampling and in training alike.
        temperature: f64 = 1.0 => not_negative;
        /// Sample among this many of the likeliest tokens.
        top_k: Option<usize> = None;
        /// Sample among the likeliest tokens that together have this probability.
        top_p: f64 = 1.0 => fraction;
        /// Go on past end tokens, to `data.max_response_length`.
        ignore_eos: bool = false;
        /// Compute the old log-probabilities afresh, and log how far the sampler's were from them.
        recompute_log_probs: bool = false;
        /// Responses that are decoded at once.
        max_sequences: usize = 128 => at_least_1;
        /// The most memory for the KV cache, in GB.
        cache_gb: f64 = 2.0 => positive;
    }
}

section! {
    Validation {
        /// Validate every this many steps, and after the last.
        every: Option<usize> = None;
        /// Validate before training, as step 0.
        before_train: bool = true;
        /// Responses to each prompt.
        n: usize = 1 => at_least_1;
        /// 0 takes the likeliest token.
        temperature: f64 = 0.0 => not_negative;
        /// As `rollout.top_k`.
        top_k: Option<usize> = None;
        /// As `rollout.top_p`.
        top_p: f64 = 1.0 => fraction;
        /// Print this many prompts with their first and last validated answers.
        show: usize = 0;
    }
}

section! {
    Algorithm {
        /// Add the KL to the reference to the loss. `--plugin` with a KL plugin turns this on.
        kl_in_loss: bool = false;
        /// Take the KL to the reference from the token rewards.
        kl_in_reward: bool = false;
        /// Weigh token losses by old over sampling probability, for each `token` or `sequence`, or not (`off`). `auto` is `token` for stored log-probabilities, else `off`.
        importance: Importance = Importance::Auto;
        /// The largest importance weight.
        importance_threshold: f64 = 2.0 => positive;
    }
}

section! {
    Actor {
        /// The weight of the entropy bonus.
        entropy_coeff: f64 = 0.0;
    }
    ..learning: Learning = Learning::default();
}

section! {
    Critic {
        /// The critic's starting weights; by default the actor's, with a new value head of zeros.
        path: Option<String> = None;
        /// How far a value may move in a step before its loss is clipped.
        cliprange_value: f64 = 0.5 => not_negative;
        /// The first step, from 1, at which the actor is updated too.
        warmup: usize = 0;
    }
    ..learning: Learning = Learning { lr: 1e-5, ..Learning::default() };
}

section! {
    Learning {
        /// AdamW's learning rate.
        lr: f64 = 1e-6 => not_negative;
        /// AdamW's decay rates.
        betas: [f64; 2] = [0.9, 0.999] => below_1;
        /// AdamW's epsilon.
        eps: f64 = 1e-8 => positive;
        /// On every trained tensor.
        weight_decay: f64 = 0.01 => not_negative;
        /// The largest norm of the whole gradient.
        clip_grad: f64 = 1.0 => positive;
        /// `constant` or `cosine`, after any warm-up.
        lr_schedule: Schedule = Schedule::Constant;
        /// Training steps over which the rate rises from 0.
        lr_warmup_steps: Option<usize> = None;
        /// The same as a share of all steps, if no count is given.
        lr_warmup_ratio: f64 = 0.0 => fraction;
        /// The cosine schedule's floor, as a share of the rate.
        min_lr_ratio: f64 = 0.0 => fraction;
        /// The cosine schedule's waves; 0.5 falls once.
        lr_cycles: f64 = 0.5 => positive;
        /// Count the cosine schedule's steps from 0, so that with warm-up the first has rate 0.
        lr_from_step_zero: bool = true;
        /// Prompts in an optimizer step; offline, stored rows. Unless set, at most the batch.
        mini_batch_size: usize = 256 => at_least_1;
        /// Passes over each batch.
        epochs: usize = 1 => at_least_1;
        /// Draw new mini-batches for each pass.
        shuffle: bool = false;
        /// `token-mean`, `token-sum`, `seq-mean-token-sum`, `seq-mean-token-mean` or `seq-mean-token-sum-norm`.
        loss_agg_mode: Aggregation = Aggregation::TokenMean;
        /// The divisor of `seq-mean-token-sum-norm`; by default `data.max_response_length`.
        loss_scale_factor: Option<f64> = None => positive;
        /// The most tokens in a pass, shared ones counted once. By default the fewest that keep the device busy.
        max_tokens: Option<usize> = None => at_least_1;
        /// The most sequences in a pass.
        micro_batch_size: Option<usize> = None => at_least_1;
        /// Save memory by computing each block again in the backward pass.
        recompute: bool = false;
    }
}

section! {
    Trainer {
        /// Passes over the training data.
        epochs: usize = 30 => at_least_1;
        /// Stop after this many steps, if the epochs last that long.
        steps: Option<usize> = None => at_least_1;
        /// The run's folder, as `--out`. By default a new one under `runs/`.
        out: Option<PathBuf> = None;
        /// With `trainer.experiment`, makes the default folder `checkpoints/PROJECT/EXPERIMENT`, as in verl.
        project: Option<String> = None;
        /// See `trainer.project`.
        experiment: Option<String> = None;
        /// Refuse a job that is expected to need more memory than this, in GB. By default, what is available.
        memory_gb: Option<f64> = None => positive;
    }
}

choices!(Precision { Float32 = "float32" | "fp32", Bfloat16 = "bfloat16" | "bf16", Float16 = "float16" | "fp16" });
choices!(Truncation { Error = "error", Left = "left", Right = "right", Middle = "middle" });
choices!(Importance { Auto = "auto", Off = "off" | "null" | "false", Token = "token", Sequence = "sequence" });
choices!(Schedule { Constant = "constant", Cosine = "cosine" });
choices!(Aggregation {
    TokenMean = "token-mean",
    TokenSum = "token-sum",
    SeqMeanTokenSum = "seq-mean-token-sum",
    SeqMeanTokenMean = "seq-mean-token-mean",
    SeqMeanTokenSumNorm = "seq-mean-token-sum-norm"
});
