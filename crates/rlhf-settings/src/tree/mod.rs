//! The settings: one typed tree. Each field's comment is its line in `docs/settings.md`.

mod data;
mod device;
mod models;
mod rewards;
mod slot;
mod tasks;

use std::path::PathBuf;

use rlhf_data::Shape;
use serde_json::Value;

pub use self::data::*;
pub use self::device::Device;
pub use self::models::*;
pub use self::rewards::*;
pub use self::slot::{Plugins, Slot};
pub use self::tasks::*;
use crate::value::{self, Band, Entry, Section, at_least_1, choices, fraction, not_negative, positive, section};

/// verl's defaults for `trainer.project` and `trainer.experiment`.
pub const PROJECT: &str = "verl_examples";
pub const EXPERIMENT: &str = "gsm8k";

section! {
    Settings {
        /// What is learned: `ppo`, as by `rlhf train`; or `sft`, `reward`, `dpo` or `distill`, which those commands
        /// set.
        objective: Objective = Objective::Ppo;
        /// Seeds the data order, sampling and adapters.
        seed: u64 = 0;
        /// `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if the build and the machine have one; each rank takes its
        /// own.
        device: Device = Device::Auto;
        /// What passes compute in: `float32` or `bfloat16`. `auto` is `bfloat16` on a GPU. Trained weights, gradients
        /// and moments are always float32.
        precision: Compute = Compute::Auto;
    }
    model: Model, reference: Reference, teacher: Teacher, data: Data, rollout: Rollout, tools: Tools,
    environment: Environment, agent: Agent, val: Validation, reward: Reward, plugins: Plugins, algorithm: Algorithm,
    actor: Actor, critic: Critic, guard: Guard, checkpoint: Checkpoint, gpu: Gpu, trainer: Trainer
}

section! {
    Model {
        /// A Hugging Face folder or hub name, or the folder of a LoRA adapter: the actor's starting weights.
        path: Option<String> = None;
        /// Train LoRA adapters of this rank, on actor and critic, over a frozen base. 0 trains every weight.
        lora_rank: usize = 0;
        /// Adapters are scaled by this over their rank.
        lora_alpha: f64 = 16.0 => positive;
        /// The modules that get adapters, such as `[q_proj,v_proj]`.
        lora_targets: Vec<String> = vec!["all-linear".into()];
        /// A LoRA adapter for `model.path` to go on training, with its own rank, alpha and targets. The reference is
        /// the model without it.
        lora_adapter: Option<PathBuf> = None;
        /// On the CPU, hold the frozen base's blocks in 8 bits and multiply them in integers: under LoRA, or where
        /// nothing is trained. It changes log-probabilities a little.
        int8: bool = false;
        /// Cut a sampled response where it and its prompt together reach this many tokens. A longer
        /// demonstration or pair counts as overlong.
        max_length: Option<usize> = None => at_least_1;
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
        /// Keep its weights in host memory while it is idle.
        param_offload: bool = false;
    }
}

section! {
    Teacher {
        /// The model to distil, which must have the student's tokenizer. In `rlhf train` it adds verl's distillation
        /// term to the loss.
        path: Option<String> = None;
        /// What `rlhf distill` lowers, over the whole vocabulary: `reverse_kl`, `forward_kl` or `jensen_shannon`.
        divergence: Divergence = Divergence::ReverseKl;
        /// In `rlhf train`: the weight of the teacher's term beside the task's loss.
        coef: f64 = 1.0 => not_negative;
        /// In `rlhf train`: false leaves the teacher's term as the whole loss.
        use_task_rewards: bool = true;
        /// In `rlhf train`: take each token's estimate as minus its advantage, in place of differentiating it.
        use_policy_gradient: bool = false;
        /// In `rlhf train`: the largest size of a token's estimate.
        max_clamp: Option<f64> = None => positive;
        /// Keep its weights in host memory while it is idle.
        param_offload: bool = false;
    }
}

section! {
    Validation {
        /// Validate every this many steps. The last step is always validated.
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
        /// Only validate, the newest checkpoint if there is one, and train nothing.
        only: bool = false;
        /// A folder for every validated response, as `STEP.jsonl` in verl's form.
        dump_dir: Option<PathBuf> = None;
    }
}

section! {
    Algorithm {
        /// Add the KL to the reference to the loss. `--plugin` with a KL plugin turns this on.
        kl_in_loss: bool = false;
        /// Take the KL to the reference from the token rewards.
        kl_in_reward: bool = false;
        /// Weigh token losses by old over sampling probability, for each `token` or `sequence`, or not (`off`). `auto`
        /// is `token` for stored log-probabilities and with `rollout.lag`, else `off`.
        importance: Importance = Importance::Auto;
        /// The largest importance weight; or `LOW_HIGH`, to zero the weights outside that band.
        importance_threshold: Band = Band { low: None, high: 2.0 };
        /// Divide the importance weights by their mean over the batch.
        importance_normalize: bool = false;
        /// Rules that mask out what is too far from its sampling probability, such as `token_k1,seq_mean_k3`.
        rejection: Vec<String> = Vec::new();
        /// A threshold for each rule, or one for all, such as `0.5_2.0,0.2`.
        rejection_threshold: Vec<String> = Vec::new();
        /// Take the sampling log-probabilities as the old ones, in place of importance weights.
        bypass: bool = false;
        /// The loss in bypass mode: `ppo_clip` is the run's policy loss; `reinforce` is the plain policy gradient, with
        /// importance weights of the current over the sampling probability.
        bypass_loss: BypassLoss = BypassLoss::PpoClip;
    }
    filter_groups: FilterGroups
}

section! {
    FilterGroups {
        /// Replace the groups whose responses all score the same with further ones, as DAPO does.
        enable: bool = false;
        /// What must differ within a group: `reward` (after shapers), `score`, or a detail such as `acc`.
        metric: String = "reward".into();
        /// The most batches drawn for a step, after which groups with no signal fill it. 0 is no limit.
        max_num_gen_batches: usize = 10;
    }
}

section! {
    Guard {
        /// Skip the rest of a step's actor updates once the KL from the step's starting policy passes this.
        target_kl: Option<f64> = None => positive;
        /// Skipped updates in a row, for a loss or gradient that is not finite, that roll back or stop the run.
        max_nonfinite: usize = 5 => at_least_1;
        /// Undo a step that leaves the model unhealthy, and go on more gently.
        rollback: bool = false;
        /// Roll back when the KL to the reference, in nats a token, passes this.
        max_kl: f64 = 1.5 => positive;
        /// Roll back when the entropy falls below this share of the first step's.
        min_entropy_ratio: f64 = 0.05 => fraction;
        /// The least KL coefficient from the first rollback on.
        rollback_kl_coef: f64 = 0.05 => not_negative;
        /// Each rollback multiplies the learning rates by this.
        rollback_lr_factor: f64 = 0.25 => fraction;
        /// Steps over which the rates then rise to their new values.
        rollback_ramp: usize = 5 => at_least_1;
        /// Stop at this many rollbacks, and keep the healthy model.
        max_rollbacks: usize = 3 => at_least_1;
        /// Warn when more than this share of the responses is cut off.
        max_truncated: f64 = 0.5 => fraction;
        /// Warn when length or repetition has grown by this factor and validation has not improved.
        max_growth: f64 = 1.5 => at_least_1;
        /// Warn when the critic has explained nothing for this many steps.
        critic_patience: usize = 20 => at_least_1;
        /// Warn when the critic or reward model has this many times more or fewer parameters than the actor.
        max_size_ratio: f64 = 10.0 => at_least_1;
        /// Warn that stored data is stale when its effective sample size falls below this share.
        min_sample_size: f64 = 0.7 => fraction;
    }
}

section! {
    Checkpoint {
        /// Save every this many steps. A run also saves when it is stopped, and at its end.
        every: Option<usize> = None;
        /// Also save whenever this many minutes have passed, and keep the newest such checkpoint. 0 turns it off.
        minutes: f64 = 30.0 => not_negative;
        /// Save after the last step, so that the run can be made longer.
        at_end: bool = true;
        /// Keep only this many of the newest checkpoints.
        keep: Option<usize> = None => at_least_1;
        /// Also save and keep the step at which this validation metric is highest; `core` is the mean of the main ones.
        best: Option<String> = None;
        /// Go on from the newest checkpoint in the run's folder. If false, a folder that holds a run is refused.
        resume: bool = true;
        /// Go on with a run although its reward, tool, agent or plugin code has changed.
        allow_changed_code: bool = false;
        /// Go on from this checkpoint instead.
        resume_from: Option<PathBuf> = None;
    }
}

section! {
    Trainer {
        /// Passes over the training data. If only `trainer.steps` is set, as many as those take.
        epochs: Option<usize> = Some(30) => at_least_1;
        /// Stop after this many steps, or at the end of `trainer.epochs` if that is set too.
        steps: Option<usize> = None => at_least_1;
        /// The run's folder, as `--out`. By default a new one under `runs/`.
        out: Option<PathBuf> = None;
        /// Where each step goes besides `metrics.jsonl`: any of `console`, `wandb`, `tensorboard` and `swanlab`.
        logger: Vec<String> = vec!["console".into()];
        /// Names the trackers' project. With `trainer.experiment`, makes the default folder
        /// `checkpoints/PROJECT/EXPERIMENT`, as in verl.
        project: Option<String> = None;
        /// Names the tracked run; see `trainer.project`.
        experiment: Option<String> = None;
        /// Refuse a job that is expected to need more memory than this on each rank, or its GPU, in GB. By default, its
        /// share of what is available.
        memory_gb: Option<f64> = None => positive;
        /// End the job if an NCCL collective or a GPU kernel's self-check takes this many seconds, or if a rank does
        /// not answer for so long.
        hang_timeout: usize = 600 => at_least_1;
    }
}

choices!(Objective { Ppo = "ppo", Sft = "sft", Reward = "reward", Dpo = "dpo", Distill = "distill" });
choices!(Divergence { ReverseKl = "reverse_kl", ForwardKl = "forward_kl", JensenShannon = "jensen_shannon" | "jsd" });
choices!(Precision { Float32 = "float32" | "fp32", Bfloat16 = "bfloat16" | "bf16", Float16 = "float16" | "fp16" });
choices!(Compute { Auto = "auto", Float32 = "float32" | "fp32", Bfloat16 = "bfloat16" | "bf16" });
choices!(BypassLoss { PpoClip = "ppo_clip", Reinforce = "reinforce" });
choices!(Importance { Auto = "auto", Off = "off" | "null" | "false", Token = "token", Sequence = "sequence" });

impl Settings {
    /// Whether episodes have tools, an environment or an agent.
    pub fn has_task(&self) -> bool {
        let Self { tools, environment, agent, .. } = self;
        let paths = [&tools.path, &environment.path, &agent.path];
        paths.iter().any(|path| path.is_some()) || tools.are_verls() || agent.command.is_some()
    }
}

impl Objective {
    /// The one that trains it.
    pub fn command(self) -> &'static str {
        match self {
            Self::Ppo => "train",
            Self::Sft => "sft",
            Self::Reward => "reward",
            Self::Dpo => "dpo",
            Self::Distill => "distill",
        }
    }

    pub fn shape(self) -> Shape {
        match self {
            Self::Ppo | Self::Distill => Shape::Prompts,
            Self::Sft => Shape::Demonstrations,
            Self::Reward | Self::Dpo => Shape::Pairs,
        }
    }
}
