//! The settings of PPO's algorithm that are not plugins, and of the guards that watch training.

use super::conditions::ppo;
use super::declare::{Applies, RunView, choices, only_if, section};
use crate::value::{AT_LEAST_1, Band, FRACTION, NOT_NEGATIVE, POSITIVE};

section! {
    Algorithm {
        /// Add the KL to the reference policy to the loss. `--plugin` with a KL plugin turns this on.
        kl_in_loss: bool = false;
        /// Subtract the KL to the reference policy from the token rewards.
        kl_in_reward: bool = false;
        /// Importance sampling weights (old policy over rollout policy) for each `token` or `sequence`, or `off`.
        /// `auto` is `token` with stored log-probabilities or `rollout.lag`, and otherwise `off`.
        importance: Importance = Importance::Auto;
        /// Truncate importance weights at this value. With `LOW_HIGH`, weights outside that range become 0 instead.
        #[applies(importance_weights)]
        importance_threshold: Band = Band { low: None, high: 2.0 };
        /// Divide the importance weights by their mean over the batch.
        #[applies(importance_weights)]
        importance_normalize: bool = false;
        /// Rejection sampling rules, such as `token_k1,seq_mean_k3`. They mask out tokens or sequences on which the
        /// old policy and the rollout policy differ too much.
        rejection: Vec<String> = Vec::new();
        /// A threshold for each rejection rule, or one for all, such as `0.5_2.0,0.2`.
        #[applies(rejection_rules)]
        rejection_threshold: Vec<String> = Vec::new();
        /// Bypass mode: use the rollout policy's log-probabilities as the old ones, instead of importance weights.
        bypass: bool = false;
        /// The loss in bypass mode. `ppo_clip` is the run's policy loss. `reinforce` is the plain policy gradient,
        /// weighted by the current policy over the rollout policy.
        #[applies(bypass_mode)]
        bypass_loss: BypassLoss = BypassLoss::PpoClip;
    }
    sections {
        filter_groups: FilterGroups;
    }
}

section! {
    FilterGroups {
        /// Dynamic sampling, as in DAPO: drop groups whose responses all score the same, and sample more instead.
        enable: bool = false;
        /// The value that must vary within a group: `reward` (after shapers), `score`, or a reward detail such as
        /// `acc`.
        #[applies(group_filter)]
        metric: String = "reward".into();
        /// The most batches to sample for one step. After that, dropped groups fill the batch. 0 is no limit.
        #[applies(group_filter)]
        max_num_gen_batches: usize = 10;
    }
}

section! {
    Guard {
        /// Early stopping: skip the rest of a step's actor updates once the KL from the old policy exceeds this.
        #[applies(ppo, several_updates)]
        target_kl: Option<f64> = None => POSITIVE;
        /// An update whose loss or gradient is not finite is skipped. This many in a row roll back or stop the run.
        #[on_resume(MayChange)]
        max_nonfinite: usize = 5 => AT_LEAST_1;
        /// Undo a step after which the policy has diverged, and continue with a lower learning rate and a KL penalty.
        rollback: bool = false;
        /// Roll back when the KL to the reference policy exceeds this, in nats per token.
        #[applies(ppo, rollback)]
        #[on_resume(MayChange)]
        max_kl: f64 = 1.5 => POSITIVE;
        /// Roll back when the entropy falls below this fraction of the first step's.
        #[applies(ppo, rollback)]
        #[on_resume(MayChange)]
        min_entropy_ratio: f64 = 0.05 => FRACTION;
        /// After the first rollback, the KL coefficient is at least this.
        #[applies(ppo, rollback)]
        rollback_kl_coef: f64 = 0.05 => NOT_NEGATIVE;
        /// Each rollback multiplies the learning rates by this.
        #[applies(rollback)]
        rollback_lr_factor: f64 = 0.25 => FRACTION;
        /// After a rollback, the learning rates warm up to their new values over this many steps.
        #[applies(rollback)]
        rollback_ramp: usize = 5 => AT_LEAST_1;
        /// Stop the run at this many rollbacks, and export the last healthy model.
        #[applies(rollback)]
        #[on_resume(MayChange)]
        max_rollbacks: usize = 3 => AT_LEAST_1;
        /// Warn when more than this fraction of the responses is cut off at the length limit.
        #[applies(ppo)]
        #[on_resume(MayChange)]
        max_truncated: f64 = 0.5 => FRACTION;
        /// Warn when response length or repetition has grown by this factor while validation has not improved.
        #[applies(ppo)]
        #[on_resume(MayChange)]
        max_growth: f64 = 1.5 => AT_LEAST_1;
        /// Warn when the critic has explained none of the returns' variance for this many steps.
        #[applies(ppo)]
        #[on_resume(MayChange)]
        critic_patience: usize = 20 => AT_LEAST_1;
        /// Warn when the critic or the reward model is this many times larger or smaller than the actor.
        #[applies(ppo)]
        #[on_resume(MayChange)]
        max_size_ratio: f64 = 10.0 => AT_LEAST_1;
        /// Warn that stored trajectories are stale when their effective sample size falls below this fraction.
        #[applies(ppo)]
        #[on_resume(MayChange)]
        min_sample_size: f64 = 0.7 => FRACTION;
    }
}

choices!(BypassLoss { PpoClip = "ppo_clip", Reinforce = "reinforce" });
choices!(Importance { Auto = "auto", Off = "off" | "null" | "false", Token = "token", Sequence = "sequence" });

fn importance_weights(run: &RunView) -> Applies {
    only_if(run.settings.algorithm.importance != Importance::Off, "there are no importance weights")
}

fn rejection_rules(run: &RunView) -> Applies {
    only_if(!run.settings.algorithm.rejection.is_empty(), "no rejection rule is named")
}

fn bypass_mode(run: &RunView) -> Applies {
    only_if(run.settings.algorithm.bypass, "bypass mode is off (algorithm.bypass)")
}

fn group_filter(run: &RunView) -> Applies {
    only_if(run.settings.algorithm.filter_groups.enable, "groups are not filtered (algorithm.filter_groups.enable)")
}

fn several_updates(run: &RunView) -> Applies {
    let actor = &run.settings.actor.learning;
    let has_several = actor.epochs > 1 || actor.mini_batch_size < run.settings.data.batch_size;
    only_if(has_several, "a step has only one actor update, so none is left to skip")
}

fn rollback(run: &RunView) -> Applies {
    only_if(run.settings.guard.rollback, "rollback is off (guard.rollback)")
}
