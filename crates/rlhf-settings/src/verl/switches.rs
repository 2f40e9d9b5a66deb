//! Those of verl's keys that have a meaning only together with others. They are no settings of ours, and are turned
//! into some once every layer has been read.

use std::path::PathBuf;

use serde_json::Value;

use crate::tree::RewardManager;
use crate::value::{self, Entry, Section, at_least_1, choices, not_negative, section};

section! {
    Switches {
        /// False makes `val.temperature` 0.
        do_sample: Option<bool> = None;
        /// Needed, as in verl, for its keys to turn `reward.model.path` on.
        reward_model: Option<bool> = None;
        /// Needed, as in verl, for its keys to turn `teacher.path` on.
        distillation: Option<bool> = None;
        /// False turns verl's tools off, unless the default loop is given as `tool_agent`.
        multi_turn: Option<bool> = None;
        /// `rollout.max_turns` is at most one more.
        user_turns: Option<usize> = None;
        /// Nothing, since prompts are always measured with the rollout's tools.
        measured_tools: Option<String> = None;
        /// `reward.function.manager`. The overlong buffer needs `dapo`.
        reward_manager: Option<RewardManager> = None;
        /// Under `dapo`, adds the shaper `length_penalty`.
        overlong: bool = false;
        /// That shaper's `overlong_len`.
        overlong_len: Option<usize> = None => at_least_1;
        /// That shaper's `penalty_factor`.
        overlong_factor: f64 = 1.0 => not_negative;
        /// That shaper's `max_resp_len`.
        overlong_limit: Option<usize> = None;
        /// Must agree with whether the estimator uses a critic.
        critic: Option<bool> = None;
        /// `checkpoint.keep`.
        keep_actor: Option<usize> = None;
        /// `checkpoint.keep`; the larger of the two counts.
        keep_critic: Option<usize> = None;
        /// `checkpoint.keep=1`.
        keep_one: bool = false;
        /// `disable` is `checkpoint.resume=false`.
        resume_mode: Resume = Resume::Auto;
        /// Under `resume_path`, `checkpoint.resume_from`.
        resume_from: Option<PathBuf> = None;
        /// `fsdp` or `fsdp2` adds the plugin `fsdp`, for every model.
        strategy: Option<String> = None;
        /// That plugin's `size`.
        fsdp_size: Option<usize> = None;
        /// That plugin's `prefetch`.
        prefetch: bool = false;
        /// Above 1, adds the plugin `ulysses` with this `size`, for every model.
        ulysses: usize = 1 => at_least_1;
        /// Above 1, adds the plugin `tensor_parallel` with this `size`, if the ranks and the model allow.
        tensor_parallel: usize = 1 => at_least_1;
        /// `cpu` is `device=cpu`. Anything else leaves `device` to take a GPU where there is one.
        device: Option<String> = None;
        /// True is `gpu.graphs=false`.
        eager: bool = false;
        /// Cuts longer prompts at the left, whatever `data.max_prompt_length` is.
        prompt_length: Option<usize> = None => at_least_1;
        /// `data.max_response_length`, over which it wins.
        response_length: Option<usize> = None => at_least_1;
        /// `model.max_length`.
        model_length: Option<usize> = None => at_least_1;
        /// The same; the smaller of the two counts.
        engine_length: Option<usize> = None => at_least_1;
        /// `dp`, `megatron`, `mindspeed` or `veomni`, whose default schedule is `cosine`. `torchtitan` is refused,
        /// since its schedule is linear.
        engine: Engine = Engine::Dp;
        /// Describes the cluster to `rlhf plan`. In training the launcher decides.
        nodes: Option<usize> = None => at_least_1;
        /// The same.
        ranks_per_node: Option<usize> = None => at_least_1;
    }
}

choices!(Engine {
    Dp = "dp" | "fsdp",
    Megatron = "megatron" | "mindspeed",
    VeOmni = "veomni",
    TorchTitan = "torchtitan"
});
choices!(Resume { Auto = "auto", Disable = "disable", Path = "resume_path" });
