//! The settings of the models that are trained: their optimizers, batch sizes and memory use.

use anyhow::{Context, Result};
use serde_json::Value;

use super::Objective;
use super::conditions::{gpu, objective_is, ppo};
use super::declare::{Applies, EVERY_COMMAND, RunView, choices, only_if, section};
use crate::value::{AT_LEAST_1, BELOW_1, FRACTION, NOT_NEGATIVE, POSITIVE, Setting, text};

section! {
    Actor {
        /// The coefficient of the entropy bonus.
        #[applies(ppo)]
        entropy_coeff: f64 = 0.0;
    }
    ..learning: Learning = Learning::default();
}

section! {
    Critic {
        /// The critic's starting model. By default it is the actor's, with a new value head of zeros.
        path: Option<String> = None;
        /// The clip range of the value loss: how far a value may move in a step before its loss is clipped.
        cliprange_value: f64 = 0.5 => NOT_NEGATIVE;
        /// Train only the critic until this step. Steps are counted from 1.
        warmup: usize = 0;
        /// The critic's LoRA rank, if it should differ from `model.lora_rank`. 0 trains all of the critic's weights.
        #[on_resume(FixedEvenInBranch)]
        lora_rank: Option<usize> = None;
    }
    ..learning: Learning = Learning { lr: 1e-5, ..Learning::default() };
}

section! {
    Learning {
        /// AdamW's learning rate. The default is ten times higher with LoRA.
        lr: f64 = 1e-6 => NOT_NEGATIVE;
        /// AdamW's betas.
        betas: [f64; 2] = [0.9, 0.999] => BELOW_1;
        /// AdamW's epsilon.
        eps: f64 = 1e-8 => POSITIVE;
        /// AdamW's weight decay, which applies to every trained tensor.
        weight_decay: f64 = 0.01 => NOT_NEGATIVE;
        /// Gradient clipping: the largest global norm.
        clip_grad: f64 = 1.0 => POSITIVE;
        /// In a mixture of experts, the coefficient of the routers' auxiliary load-balancing loss.
        #[applies(moe)]
        router_loss_coef: f64 = 0.0 => NOT_NEGATIVE;
        /// The learning rate schedule after any warm-up: `constant` or `cosine`.
        lr_schedule: Schedule = Schedule::Constant;
        /// The number of training steps over which the learning rate warms up from 0.
        lr_warmup_steps: Option<usize> = None;
        /// The warm-up as a fraction of all steps, if `lr_warmup_steps` is not set.
        #[applies(no_warmup_steps)]
        lr_warmup_ratio: f64 = 0.0 => FRACTION;
        /// The cosine schedule's lowest learning rate, as a fraction of `lr`.
        #[applies(cosine)]
        min_lr_ratio: f64 = 0.0 => FRACTION;
        /// The number of cycles in the cosine schedule. 0.5 decays once.
        #[applies(cosine)]
        lr_cycles: f64 = 0.5 => POSITIVE;
        /// Count the cosine schedule's steps from 0, so that with a warm-up the first step has a learning rate of 0.
        #[applies(cosine)]
        lr_from_step_zero: bool = true;
        /// The number of prompts, or of stored rows, in one optimizer step. The default is capped at
        /// `data.batch_size`.
        mini_batch_size: usize = 256 => AT_LEAST_1;
        /// PPO epochs: the number of times that each batch is trained on.
        epochs: usize = 1 => AT_LEAST_1;
        /// Reshuffle the batch into new mini-batches for each PPO epoch.
        shuffle: bool = false;
        /// How token losses are aggregated: `token-mean`, `token-sum`, `seq-mean-token-sum`, `seq-mean-token-mean` or
        /// `seq-mean-token-sum-norm`.
        #[applies(token_losses)]
        loss_agg_mode: Aggregation = Aggregation::TokenMean;
        /// The divisor of `seq-mean-token-sum-norm`. By default it is `data.max_response_length`.
        #[applies(token_losses, scaled_aggregation)]
        loss_scale_factor: Option<f64> = None => POSITIVE;
        /// The most tokens in a micro-batch, with a shared prefix counted once. By default it is enough to keep the
        /// device busy, or as many as fit in memory.
        #[used_by(EVERY_COMMAND)]
        #[on_resume(MayChange)]
        max_tokens: Option<usize> = None => AT_LEAST_1;
        /// The most sequences in a micro-batch.
        #[on_resume(MayChange)]
        micro_batch_size: Option<usize> = None => AT_LEAST_1;
        /// Activation (gradient) checkpointing: save memory by recomputing each block in the backward pass. `auto`
        /// turns it on where memory is short.
        #[on_resume(MayChange)]
        recompute: Recompute = Recompute::Auto;
        /// With FSDP, what stays unsharded between the micro-batches of an optimizer step, to save communication:
        /// `nothing`, `gradients`, or `weights` (and gradients). `auto` chooses by memory and predicted time.
        #[applies(sharded_gradients)]
        #[on_resume(MayChange)]
        hold: Hold = Hold::Auto;
        /// Offload the weights to host memory. The GPU holds a working copy only while the model is in use.
        #[applies(gpu)]
        #[on_resume(MayChange)]
        param_offload: bool = false;
        /// Offload the optimizer states to host memory.
        #[applies(gpu)]
        #[on_resume(MayChange)]
        optimizer_offload: bool = false;
    }
}

choices!(Hold { Auto = "auto", Nothing = "nothing", Gradients = "gradients", Weights = "weights" });
choices!(Schedule { Constant = "constant", Cosine = "cosine" });
choices!(Aggregation {
    TokenMean = "token-mean",
    TokenSum = "token-sum",
    SeqMeanTokenSum = "seq-mean-token-sum",
    SeqMeanTokenMean = "seq-mean-token-mean",
    SeqMeanTokenSumNorm = "seq-mean-token-sum-norm"
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recompute {
    Auto,
    Set(bool),
}

impl Setting for Recompute {
    fn read(given: &Value) -> Result<Self> {
        if text(given).eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        bool::read(given).ok().map(Self::Set).context("it must be true or false, or auto")
    }

    fn write(&self) -> Value {
        match self {
            Self::Auto => "auto".into(),
            Self::Set(recomputes) => recomputes.write(),
        }
    }
}

/// The actor and the critic both have these settings, so a condition looks at whose it is asked about.
fn is_critics(run: &RunView) -> bool {
    run.key.starts_with("critic.")
}

fn own_learning<'a>(run: &RunView<'a>) -> &'a Learning {
    if is_critics(run) { &run.settings.critic.learning } else { &run.settings.actor.learning }
}

fn moe(run: &RunView) -> Applies {
    let is_moe = if is_critics(run) { run.facts.critic_is_moe } else { run.facts.actor_is_moe };
    only_if(is_moe, "the model has no experts")
}

fn no_warmup_steps(run: &RunView) -> Applies {
    only_if(own_learning(run).lr_warmup_steps.is_none(), "the warm-up is given in steps")
}

fn cosine(run: &RunView) -> Applies {
    only_if(own_learning(run).lr_schedule == Schedule::Cosine, "the schedule is constant")
}

fn token_losses(run: &RunView) -> Applies {
    objective_is(run, &[Objective::Ppo, Objective::Sft, Objective::Distill])
}

fn scaled_aggregation(run: &RunView) -> Applies {
    let is_scaled = own_learning(run).loss_agg_mode == Aggregation::SeqMeanTokenSumNorm;
    only_if(is_scaled, "the aggregation is not seq-mean-token-sum-norm")
}

fn sharded_gradients(run: &RunView) -> Applies {
    only_if(run.facts.shards_gradients, "no gradients are sharded (see --plugin fsdp)")
}
