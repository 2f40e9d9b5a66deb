//! Finds the settings that play no part in a run, so that those which were given can be reported.

use rlhf_data::Shape;
use rlhf_settings::{Aggregation, Config, Importance, Learning, Objective, RewardManager, Schedule};
use rlhf_track::Service;

use super::Plan;
use super::recipe::Recipe;
use super::task::OF_TASKS;

impl Plan {
    pub(super) fn set_aside_unused(&mut self) {
        let settings = self.settings().clone();
        let offline = self.train.is_offline;
        let learners: Vec<_> = self.learners(&settings).collect();
        let has_libraries = self.plugins().any(|(_, plugin)| plugin.is_loaded());
        let samples = !offline || self.val.as_ref().is_some_and(|val| !val.is_offline);
        let critic_routers = self.others.critic.as_ref().map_or(0, |critic| critic.config.routers);
        let routers = [self.job.actor.config.routers, critic_routers];
        let config: &mut Config = &mut self.job.config;
        set_aside_for_objective(config);
        let mut unless = |applies: bool, keys: &[&str], reason: &str| {
            if !applies {
                config.set_aside(keys, reason);
            }
        };
        if let Recipe::Ppo { algorithm, .. } = &self.recipe {
            let estimator = &algorithm.advantage.descriptor().name;
            unless(self.others.critic.is_some(), &["critic"], &format!("`{estimator}` uses no critic"));
        }
        let of_teachers = ["teacher", "plugins.teacher_kl", "plugins.teacher_loss"];
        unless(self.others.teacher.is_some(), &of_teachers, "there is no teacher");
        unless(settings.teacher.use_policy_gradient, &["plugins.teacher_loss"], "teacher.use_policy_gradient is off");
        unless(settings.teacher.use_task_rewards, &["teacher.coef"], "the teacher's term is the whole loss");
        unless(!self.rewards.is_empty() || has_libraries, &["reward.timeout"], "every row has a stored reward");
        unless(self.others.reference.is_some(), &["reference"], "no KL term is on");
        unless(
            self.val.is_some(),
            &["val", "data.val_files", "data.val_max_samples"],
            "nothing is validated (see data.val_files and val.every)",
        );
        unless(
            !offline,
            &["rollout.n", "rollout.top_k", "rollout.top_p", "rollout.recompute_log_probs", "rollout.lag"],
            "the responses are stored, not sampled",
        );
        let sampler = [
            "rollout.ignore_eos",
            "rollout.stop",
            "rollout.max_sequences",
            "rollout.cache_gb",
            "rollout.gpu_memory_utilization",
            "gpu.graphs",
        ];
        unless(samples, &sampler, "the responses are stored, not sampled");
        unless(samples, &OF_TASKS, "the responses are stored, not sampled");
        unless(
            samples || settings.objective.shape() != Shape::Prompts,
            &["model.max_length"],
            "the responses are stored, not sampled",
        );
        unless(settings.val.temperature > 0.0, &["val.top_k", "val.top_p"], "validation is greedy (val.temperature=0)");
        unless(
            settings.model.lora_rank > 0 || (self.others.critic.is_some() && settings.critic.lora_rank > Some(0)),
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
            unless(routers[usize::from(name == "critic")] > 0, &["router_loss_coef"], "the model has no experts");
            unless(learning.lr_warmup_steps.is_none(), &["lr_warmup_ratio"], "the warm-up is given in steps");
            let is_scaled = learning.loss_agg_mode == Aggregation::SeqMeanTokenSumNorm;
            unless(is_scaled, &["loss_scale_factor"], "the aggregation is not seq-mean-token-sum-norm");
        }
    }
}

/// The settings that belong to other objectives.
fn set_aside_for_objective(config: &mut Config) {
    const OF_PPO: &str = "algorithm critic reward.weights reward.max_failed reward.failure_score \
        reward.workers reward.function reward.model reward.http reward.judge plugins.reward plugins.shapers \
        plugins.advantage plugins.policy_loss plugins.kl plugins.kl_control plugins.reward_kl plugins.reward_kl_control \
        actor.entropy_coeff rollout.recompute_log_probs rollout.dump_dir val.dump_dir val.show guard.target_kl \
        guard.max_kl guard.min_entropy_ratio guard.rollback_kl_coef guard.max_truncated guard.max_growth \
        guard.critic_patience guard.max_size_ratio guard.min_sample_size data.answer_key data.reward_fn_key \
        teacher.coef teacher.use_task_rewards teacher.use_policy_gradient teacher.max_clamp plugins.teacher_kl \
        plugins.teacher_loss";
    const OF_SAMPLING: &str = "rollout val.n val.temperature val.top_k val.top_p data.ignore_responses";
    let objective = config.settings.objective;
    let keys: &[&str] = match objective {
        Objective::Ppo => &["plugins.preference_loss data.min_reward data.filter_unusable_rows teacher.divergence"],
        Objective::Sft => &[OF_PPO, OF_SAMPLING, "plugins.preference_loss reference"],
        Objective::Reward | Objective::Dpo => {
            &[OF_PPO, OF_SAMPLING, "data.min_reward actor.loss_agg_mode actor.loss_scale_factor"]
        }
        Objective::Distill => &[OF_PPO, "plugins.preference_loss reference data.min_reward"],
    };
    let keys: Vec<&str> = keys.iter().flat_map(|keys| keys.split_whitespace()).collect();
    config.set_aside(&keys, &format!("`rlhf {}` has no use for them", objective.command()));
}
