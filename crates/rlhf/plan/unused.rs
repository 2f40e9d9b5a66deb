//! Finds the settings that play no part in a run, so that those which were given can be reported.

use rlhf_settings::{Aggregation, Config, Importance, Learning, RewardManager, Schedule};
use rlhf_track::Service;

use super::Plan;

impl Plan {
    pub(super) fn set_aside_unused(&mut self) {
        let (settings, offline) = (self.settings().clone(), self.train.is_offline);
        let learners: Vec<_> = self.learners(&settings).collect();
        let has_libraries = self.plugins().any(|(_, plugin)| plugin.is_loaded());
        let config: &mut Config = &mut self.job.config;
        let mut unless = |applies: bool, keys: &[&str], reason: &str| {
            if !applies {
                config.set_aside(keys, reason);
            }
        };
        let estimator = &self.algorithm.advantage.descriptor().name;
        unless(self.critic.is_some(), &["critic"], &format!("`{estimator}` uses no critic"));
        unless(!self.rewards.is_empty() || has_libraries, &["reward.timeout"], "every row has a stored reward");
        unless(self.reference.is_some(), &["reference"], "no KL term is on");
        unless(
            self.val.is_some(),
            &["val", "data.val_files", "data.val_max_samples"],
            "nothing is validated (see data.val_files and val.every)",
        );
        unless(
            !offline,
            &["rollout.n", "rollout.top_k", "rollout.top_p", "rollout.recompute_log_probs"],
            "the responses are stored, not sampled",
        );
        let sampler = [
            "model.max_length",
            "rollout.ignore_eos",
            "rollout.stop",
            "rollout.max_sequences",
            "rollout.cache_gb",
            "rollout.gpu_memory_utilization",
            "gpu.graphs",
        ];
        unless(!offline || self.val.is_some(), &sampler, "the responses are stored, not sampled");
        unless(settings.val.temperature > 0.0, &["val.top_k", "val.top_p"], "validation is greedy (val.temperature=0)");
        unless(
            settings.model.lora_rank > 0 || (self.critic.is_some() && settings.critic.lora_rank > Some(0)),
            &["model.lora_alpha", "model.lora_targets"],
            "there is no LoRA (model.lora_rank=0)",
        );
        unless(
            settings.algorithm.importance != Importance::Off,
            &["algorithm.importance_threshold", "algorithm.importance_normalize"],
            "there are no importance weights",
        );
        unless(
            !settings.algorithm.rejection.is_empty(),
            &["algorithm.rejection_threshold"],
            "no rejection rule is named",
        );
        unless(settings.algorithm.bypass, &["algorithm.bypass_loss"], "bypass mode is off (algorithm.bypass)");
        let filter = ["algorithm.filter_groups.metric", "algorithm.filter_groups.max_num_gen_batches"];
        unless(
            settings.algorithm.filter_groups.enable,
            &filter,
            "groups are not filtered (algorithm.filter_groups.enable)",
        );
        let rollback =
            ["max_kl", "min_entropy_ratio", "rollback_kl_coef", "rollback_lr_factor", "rollback_ramp", "max_rollbacks"];
        for key in rollback {
            unless(settings.guard.rollback, &[&format!("guard.{key}")], "rollback is off (guard.rollback)");
        }
        let Learning { epochs, mini_batch_size, .. } = settings.actor.learning;
        let has_later_updates = epochs > 1 || mini_batch_size < settings.data.batch_size;
        unless(has_later_updates, &["guard.target_kl"], "a step has only one actor update, so none is left to skip");
        unless(!settings.data.filter_overlong_prompts, &["data.truncation"], "overlong prompts are dropped");
        let names_are_used = settings.reward.function.manager == RewardManager::Gdpo
            || settings.trainer.out.is_none()
            || self.services.iter().any(|&service| service != Service::TensorBoard);
        unless(names_are_used, &["trainer.project", "trainer.experiment"], "the run's folder is named");
        for (name, learning) in learners {
            let mut unless = |applies: bool, keys: &[&str], reason: &str| {
                keys.iter().for_each(|key| unless(applies, &[&format!("{name}.{key}")], reason));
            };
            unless(
                learning.lr_schedule == Schedule::Cosine,
                &["min_lr_ratio", "lr_cycles", "lr_from_step_zero"],
                "the schedule is constant",
            );
            unless(learning.lr_warmup_steps.is_none(), &["lr_warmup_ratio"], "the warm-up is given in steps");
            let is_scaled = learning.loss_agg_mode == Aggregation::SeqMeanTokenSumNorm;
            unless(is_scaled, &["loss_scale_factor"], "the aggregation is not seq-mean-token-sum-norm");
        }
    }
}
