//! The settings of how the models sample and learn, and on what.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::value::{
    self, Entry, Section, Setting, a_duration, at_least_1, below_1, choices, fraction, not_negative, positive, section,
};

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
        /// Texts that end a response, in validation too. The token that completes one is its last.
        stop: Vec<String> = Vec::new();
        /// With tools or an agent, the most turns of the model in an episode.
        max_turns: Option<usize> = None;
        /// With tools or an agent, the most episodes that a rank runs at once, each in a process.
        max_episodes: usize = 128 => at_least_1;
        /// Seconds that a turn's calls may take, or an agent between two requests. Waiting for the model is not
        /// counted.
        timeout: f64 = 120.0 => a_duration;
        /// The interpreter for tools, environments and agents. By default that of `reward.function.python`.
        python: Option<String> = None;
        /// Steps by which sampling runs ahead of training, and beside it, on weights that are so much older.
        lag: usize = 0;
        /// Compute the old log-probabilities afresh, and log how far the sampler's were from them.
        recompute_log_probs: bool = false;
        /// The most responses that are decoded at once. By default 128, or up to 1024 on a GPU.
        max_sequences: Option<usize> = None => at_least_1;
        /// On the CPU, the most memory for the KV cache, in GB. By default it is chosen from the memory plan.
        cache_gb: Option<f64> = None => positive;
        /// On a GPU, the largest share of its memory for the KV cache, which is freed for training. By default
        /// what the memory plan leaves.
        gpu_memory_utilization: Option<f64> = None => fraction;
        /// A folder for every response that is trained on, as `STEP.jsonl` in verl's form.
        dump_dir: Option<PathBuf> = None;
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
        /// In place of `model.lora_rank`, for the critic.
        lora_rank: Option<usize> = None;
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
        /// In a mixture of experts, the weight of the routers' balancing loss.
        router_loss_coef: f64 = 0.0 => not_negative;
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
        /// The most tokens in a pass, shared ones counted once. By default enough to keep the device busy, or as
        /// many as fit.
        max_tokens: Option<usize> = None => at_least_1;
        /// The most sequences in a pass.
        micro_batch_size: Option<usize> = None => at_least_1;
        /// Save memory by computing each block again in the backward pass. `auto` does if the job would not fit
        /// otherwise.
        recompute: Recompute = Recompute::Auto;
        /// What stays whole on a rank through an optimizer step's passes, though it is sharded: `nothing`, the
        /// `gradients`, or the `weights` too. Where shards span nodes, `auto` holds as much as fits.
        hold: Hold = Hold::Auto;
        /// Keep the weights in host memory, and on the GPU only a working copy while the model is in use.
        param_offload: bool = false;
        /// Keep AdamW's moments in host memory.
        optimizer_offload: bool = false;
    }
}

section! {
    Gpu {
        /// Replay each decoding step as a CUDA graph.
        graphs: bool = true;
        /// A kernel that disagrees with its reference at the start is replaced (`warn`), or stops the run (`fatal`).
        /// `off` skips the check.
        self_check: SelfCheck = SelfCheck::Warn;
        /// Kernels that take their references whatever the check finds, by the names that `rlhf doctor` prints.
        use_reference: Vec<String> = Vec::new();
        /// A file of rlhf's kernels as nvcc has rebuilt them, to load in place of the embedded ones.
        kernels: Option<PathBuf> = None;
        /// The GPU's peak rate, which MFU is a share of. By default its dense bfloat16 rate, if that is known.
        peak_tflops: Option<f64> = None => positive;
    }
}

choices!(Hold { Auto = "auto", Nothing = "nothing", Gradients = "gradients", Weights = "weights" });

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recompute {
    Auto,
    Set(bool),
}

impl Setting for Recompute {
    fn read(given: &Value) -> Result<Self> {
        if value::text(given).eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        bool::read(given).ok().map(Self::Set).context("it must be true or false, or auto")
    }

    fn write(&self) -> Value {
        if let Self::Set(recomputes) = self { recomputes.write() } else { "auto".into() }
    }
}

choices!(SelfCheck { Warn = "warn", Fatal = "fatal", Off = "off" | "false" });
choices!(Schedule { Constant = "constant", Cosine = "cosine" });
choices!(Aggregation {
    TokenMean = "token-mean",
    TokenSum = "token-sum",
    SeqMeanTokenSum = "seq-mean-token-sum",
    SeqMeanTokenMean = "seq-mean-token-mean",
    SeqMeanTokenSumNorm = "seq-mean-token-sum-norm"
});
