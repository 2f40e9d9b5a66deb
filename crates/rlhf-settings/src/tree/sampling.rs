//! The settings of sampling, in training and in validation.

use std::path::PathBuf;

use super::conditions::{gpu, multi_turn, objective_that_samples, online, ppo, sampling};
use super::declare::{Applies, Command, EVERY_COMMAND, RunView, TRAINING, choices, only_if, section};
use crate::value::{AT_LEAST_1, FRACTION, NOT_NEGATIVE, POSITIVE, SECONDS};

section! {
    Rollout {
        /// The number of responses to sample for each prompt. Unless it is set, a group estimator such as `grpo`
        /// takes 8.
        #[applies(outside_eval, online)]
        n: usize = 1 => AT_LEAST_1;
        /// The sampling temperature. Training computes its log-probabilities at the same temperature.
        #[used_by(EVERY_COMMAND)]
        #[applies(outside_eval)]
        temperature: f64 = 1.0 => NOT_NEGATIVE;
        /// Top-k sampling: keep only this many of the likeliest tokens.
        #[used_by(EVERY_COMMAND)]
        #[applies(outside_eval, online)]
        top_k: Option<usize> = None;
        /// Top-p (nucleus) sampling: keep the likeliest tokens that together have this probability.
        #[used_by(EVERY_COMMAND)]
        #[applies(outside_eval, online)]
        top_p: f64 = 1.0 => FRACTION;
        /// Keep sampling after an end token, up to `data.max_response_length`.
        #[used_by(EVERY_COMMAND)]
        #[applies(sampling)]
        ignore_eos: bool = false;
        /// Stop strings, which end a response in validation too. The response keeps the token that completes one.
        #[used_by(EVERY_COMMAND)]
        #[applies(sampling)]
        stop: Vec<String> = Vec::new();
        /// With tools or an agent, the most assistant turns in an episode.
        #[applies(multi_turn)]
        max_turns: Option<usize> = None;
        /// With tools or an agent, the most episodes that a rank runs concurrently. Each has its own process.
        #[applies(multi_turn)]
        #[on_resume(MayChange)]
        max_episodes: usize = 128 => AT_LEAST_1;
        /// The time limit in seconds for one turn's tool calls, or for an agent between two requests. Time spent
        /// waiting for the model is not counted.
        #[applies(multi_turn)]
        #[on_resume(MayChange)]
        timeout: f64 = 120.0 => SECONDS;
        /// The Python interpreter for tools, environments and agents. By default it is `reward.function.python`.
        #[applies(multi_turn)]
        #[on_resume(MayChange)]
        python: Option<String> = None;
        /// Asynchronous rollouts: sample while training, with weights that are this many steps old.
        #[used_by(TRAINING)]
        #[applies(online)]
        lag: usize = 0;
        /// Recompute the old log-probabilities in the trainer, and log how far the sampler's differ from them.
        #[used_by(TRAINING)]
        #[applies(ppo, online)]
        recompute_log_probs: bool = false;
        /// The most responses in a decode batch, like vLLM's `max_num_seqs`. By default it is 128, or up to 1024 on a
        /// GPU.
        #[used_by(EVERY_COMMAND)]
        #[applies(sampling)]
        #[on_resume(MayChange)]
        max_sequences: Option<usize> = None => AT_LEAST_1;
        /// Speculative decoding from n-gram drafts. `auto` drafts when that is expected to be faster, and `off` never
        /// does. On the CPU, the sampled tokens are the same either way.
        #[used_by(EVERY_COMMAND)]
        #[applies(sampling)]
        #[on_resume(MayChange)]
        speculate: Speculate = Speculate::Auto;
        /// On the CPU, the most memory for the KV cache, in GB. By default it is chosen to fit.
        #[used_by(EVERY_COMMAND)]
        #[applies(cpu, sampling)]
        #[on_resume(MayChange)]
        cache_gb: Option<f64> = None => POSITIVE;
        /// On a GPU, the largest fraction of its memory for the KV cache, which is freed during training. By default
        /// it is chosen to fit.
        #[used_by(EVERY_COMMAND)]
        #[applies(gpu, sampling)]
        #[on_resume(MayChange)]
        gpu_memory_utilization: Option<f64> = None => FRACTION;
        /// A folder in which to write every training response, as `STEP.jsonl` in verl's format.
        #[used_by(TRAINING)]
        #[applies(ppo)]
        #[on_resume(MayChange)]
        dump_dir: Option<PathBuf> = None;
    }
}

section! {
    Validation {
        /// Validate every this many steps. The last step is always validated.
        #[used_by(TRAINING)]
        #[on_resume(MayChange)]
        every: Option<usize> = None;
        /// Validate before training, as step 0.
        #[used_by(TRAINING)]
        #[on_resume(MayChange)]
        before_train: bool = true;
        /// The number of responses to sample for each validation prompt.
        #[applies(objective_that_samples)]
        n: usize = 1 => AT_LEAST_1;
        /// The sampling temperature in validation. 0 is greedy decoding.
        #[applies(objective_that_samples)]
        temperature: f64 = 0.0 => NOT_NEGATIVE;
        /// Top-k sampling in validation.
        #[applies(objective_that_samples, not_greedy)]
        top_k: Option<usize> = None;
        /// Top-p sampling in validation.
        #[applies(objective_that_samples, not_greedy)]
        top_p: f64 = 1.0 => FRACTION;
        /// At the end, print this many validation prompts with their responses before and after training.
        #[applies(ppo)]
        #[on_resume(MayChange)]
        show: usize = 0;
        /// Validate without training: the run's newest checkpoint if there is one, or else the starting model.
        #[on_resume(NotStored)]
        only: bool = false;
        /// A folder in which to write every validation response, as `STEP.jsonl` in verl's format.
        #[applies(ppo)]
        #[on_resume(MayChange)]
        dump_dir: Option<PathBuf> = None;
    }
}

choices!(Speculate { Auto = "auto", Off = "off" | "false" });

fn outside_eval(run: &RunView) -> Applies {
    only_if(run.facts.command != Command::Eval, "validation samples by the val.* settings")
}

fn cpu(run: &RunView) -> Applies {
    only_if(!run.facts.is_on_gpu, "on a GPU, rollout.gpu_memory_utilization sizes the KV cache")
}

fn not_greedy(run: &RunView) -> Applies {
    only_if(run.settings.val.temperature > 0.0, "validation is greedy (val.temperature=0)")
}
