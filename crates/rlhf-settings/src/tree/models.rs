//! The settings that name the models.

use std::path::PathBuf;

use rlhf_data::RowKind;

use super::Objective;
use super::conditions::{gpu, objective_is, ppo, sampling};
use super::declare::{Applies, RunView, TRAINING, choices, only_if, section};
use crate::value::{AT_LEAST_1, NOT_NEGATIVE, POSITIVE};

section! {
    Model {
        /// The model to start from: a Hugging Face hub name, a model's folder, a LoRA adapter's folder or a run's
        /// folder.
        path: Option<String> = None;
        /// Train LoRA adapters of this rank on the actor and the critic, and freeze the base. 0 trains every weight.
        #[used_by(TRAINING)]
        #[on_resume(FixedEvenInBranch)]
        lora_rank: usize = 0;
        /// LoRA's alpha: an adapter's output is scaled by alpha / rank.
        #[used_by(TRAINING)]
        #[applies(lora)]
        #[on_resume(FixedEvenInBranch)]
        lora_alpha: f64 = 16.0 => POSITIVE;
        /// The modules that get LoRA adapters, such as `[q_proj,v_proj]` or `[all-linear,lm_head]`.
        #[used_by(TRAINING)]
        #[applies(lora)]
        #[on_resume(FixedEvenInBranch)]
        lora_targets: Vec<String> = vec!["all-linear".into()];
        /// Whether those targets cover routed experts, their routers and MLA's `kv_b_proj`, as in peft. Unset, they do,
        /// unless a run is resumed that began without them.
        #[used_by(TRAINING)]
        #[applies(lora)]
        #[on_resume(FixedEvenInBranch)]
        lora_experts: Option<bool> = None;
        /// The modules that are trained whole beside the LoRA adapters, such as `[lm_head,embed_tokens]`.
        #[used_by(TRAINING)]
        #[applies(lora)]
        #[on_resume(FixedEvenInBranch)]
        modules_to_save: Vec<String> = Vec::new();
        /// An existing LoRA adapter for `model.path` to continue training. It keeps its own rank, alpha and targets,
        /// and the reference policy is the model without it.
        lora_adapter: Option<PathBuf> = None;
        /// Quantise the frozen base model to int8. It needs LoRA or a command that does not train, and it changes
        /// log-probabilities slightly.
        int8: bool = false;
        /// Quantise the frozen base model to 4 bits, as QLoRA does. It has the same requirements as `model.int8`, and
        /// changes log-probabilities more.
        int4: bool = false;
        /// The most tokens in a prompt and its response together. A sampled response is cut there, and a longer
        /// demonstration or pair counts as overlong.
        #[applies(length_limit)]
        max_length: Option<usize> = None => AT_LEAST_1;
        /// Compute a prefix that several sequences share, such as a group's prompt, only once. The results are the
        /// same either way.
        #[on_resume(MayChange)]
        share_prefixes: bool = true;
        /// The precision of the exported weights: `float32`, `bfloat16` or `float16`.
        #[used_by(TRAINING)]
        export_dtype: Precision = Precision::Float32;
    }
}

section! {
    Reference {
        /// The reference policy, which the KL is measured against. By default it is the actor's starting model.
        path: Option<String> = None;
        /// Offload the reference policy's weights to host memory while it is idle.
        #[applies(gpu)]
        #[on_resume(MayChange)]
        param_offload: bool = false;
    }
}

section! {
    Teacher {
        /// The teacher model for distillation, which must have the student's tokenizer. In `rlhf train` it adds verl's
        /// distillation term to the loss.
        path: Option<String> = None;
        /// The divergence that `rlhf distill` minimises over the whole vocabulary: `reverse_kl`, `forward_kl` or
        /// `jensen_shannon`.
        #[applies(|run| objective_is(run, &[Objective::Distill]))]
        divergence: Divergence = Divergence::ReverseKl;
        /// In `rlhf train`, the weight of the distillation term beside the policy loss.
        #[applies(ppo, task_rewards)]
        coef: f64 = 1.0 => NOT_NEGATIVE;
        /// In `rlhf train`, set this to false to make the distillation term the whole loss.
        #[applies(ppo)]
        use_task_rewards: bool = true;
        /// In `rlhf train`, use each token's negated KL estimate as its advantage, instead of differentiating the
        /// estimate.
        #[applies(ppo)]
        use_policy_gradient: bool = false;
        /// In `rlhf train`, clamp each token's KL estimate to plus or minus this.
        #[applies(ppo)]
        max_clamp: Option<f64> = None => POSITIVE;
        /// Offload the teacher's weights to host memory while it is idle.
        #[applies(gpu)]
        #[on_resume(MayChange)]
        param_offload: bool = false;
    }
}

choices!(Divergence { ReverseKl = "reverse_kl", ForwardKl = "forward_kl", JensenShannon = "jensen_shannon" | "jsd" });
choices!(Precision { Float32 = "float32" | "fp32", Bfloat16 = "bfloat16" | "bf16", Float16 = "float16" | "fp16" });

fn lora(run: &RunView) -> Applies {
    let critic_has_lora = run.facts.has_critic && run.settings.critic_lora_rank() > 0;
    only_if(run.settings.model.lora_rank > 0 || critic_has_lora, "there is no LoRA (model.lora_rank=0)")
}

/// It limits demonstrations, pairs and sampled responses, but not stored trajectories.
fn length_limit(run: &RunView) -> Applies {
    if run.settings.objective.shape() == RowKind::Prompts { sampling(run) } else { Ok(()) }
}

fn task_rewards(run: &RunView) -> Applies {
    only_if(run.settings.teacher.use_task_rewards, "the distillation term is the whole loss")
}
