//! verl's keys that do not map to one setting of ours. `read/switches.rs` turns them into settings once all layers are
//! read. Each comment is the key's line in `docs/from-verl.md`.

use std::path::PathBuf;

use crate::tree::RewardManager;
use crate::tree::conditions::{gpu, several_ranks};
use crate::tree::declare::{choices, section};
use crate::value::{AT_LEAST_1, NOT_NEGATIVE};

section! {
    Switches {
        /// False sets `val.temperature=0`.
        do_sample: Option<bool> = None;
        /// As in verl, it must be true for verl's key to set `reward.model.path`.
        reward_model: Option<bool> = None;
        /// As in verl, it must be true for verl's key to set `teacher.path`.
        distillation: Option<bool> = None;
        /// False turns verl's tools off, unless the default loop is given as `tool_agent`.
        multi_turn: Option<bool> = None;
        /// Limits `rollout.max_turns` to this number plus one.
        user_turns: Option<usize> = None;
        /// No effect, since prompt lengths always include the rollout's tools.
        measured_tools: Option<String> = None;
        /// Sets `reward.function.manager`. The overlong buffer needs `dapo`.
        reward_manager: Option<RewardManager> = None;
        /// With the `dapo` reward manager, adds the shaper `length_penalty`.
        overlong: bool = false;
        /// Sets `length_penalty`'s `overlong_len`.
        overlong_len: Option<usize> = None => AT_LEAST_1;
        /// Sets `length_penalty`'s `penalty_factor`.
        overlong_factor: f64 = 1.0 => NOT_NEGATIVE;
        /// Sets `length_penalty`'s `max_resp_len`.
        overlong_limit: Option<usize> = None;
        /// Must agree with whether the estimator uses a critic.
        critic: Option<bool> = None;
        /// Sets `checkpoint.keep`.
        keep_actor: Option<usize> = None;
        /// Sets `checkpoint.keep`, if it is larger than the actor's.
        keep_critic: Option<usize> = None;
        /// True sets `checkpoint.keep=1`.
        keep_one: bool = false;
        /// `disable` sets `checkpoint.resume=false`.
        resume_mode: Resume = Resume::Auto;
        /// With `resume_mode=resume_path`, sets `checkpoint.resume_from`.
        resume_from: Option<PathBuf> = None;
        /// `fsdp` or `fsdp2` adds the plugin `fsdp`, for every model.
        #[applies(several_ranks)]
        strategy: Option<String> = None;
        /// Sets `fsdp`'s `size`.
        #[applies(several_ranks)]
        fsdp_size: Option<usize> = None;
        /// Sets `fsdp`'s `prefetch`.
        #[applies(several_ranks)]
        prefetch: bool = false;
        /// Above 1, adds the plugin `ulysses` with this `size`, for every model.
        #[applies(several_ranks)]
        ulysses: usize = 1 => AT_LEAST_1;
        /// Above 1, adds the plugin `tensor_parallel` with this `size`, if the ranks and the model allow.
        #[applies(several_ranks)]
        tensor_parallel: usize = 1 => AT_LEAST_1;
        /// `cpu` sets `device=cpu`. Any other value leaves `device` to use a GPU if there is one.
        #[applies(gpu)]
        device: Option<String> = None;
        /// True sets `gpu.graphs=false`.
        #[applies(gpu)]
        eager: bool = false;
        /// Truncates longer prompts at the left, whatever `data.max_prompt_length` is.
        prompt_length: Option<usize> = None => AT_LEAST_1;
        /// Overrides `data.max_response_length`.
        response_length: Option<usize> = None => AT_LEAST_1;
        /// Sets `model.max_length`.
        model_length: Option<usize> = None => AT_LEAST_1;
        /// Sets `model.max_length` too; the smaller of the two counts.
        engine_length: Option<usize> = None => AT_LEAST_1;
        /// `dp`, `megatron`, `mindspeed` or `veomni`, whose default schedule is `cosine`. `torchtitan` is refused,
        /// since its schedule is linear.
        engine: Engine = Engine::Dp;
        /// The number of nodes, for `rlhf plan`. In training the launcher decides.
        nodes: Option<usize> = None => AT_LEAST_1;
        /// The ranks on each node, for `rlhf plan`. In training the launcher decides.
        ranks_per_node: Option<usize> = None => AT_LEAST_1;
    }
}

choices!(Engine {
    Dp = "dp" | "fsdp",
    Megatron = "megatron" | "mindspeed",
    VeOmni = "veomni",
    TorchTitan = "torchtitan"
});
choices!(Resume { Auto = "auto", Disable = "disable", Path = "resume_path" });
