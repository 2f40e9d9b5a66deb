//! Chooses and starts a job's rewards.

use anyhow::Result;
use rlhf_rewards::{
    ClassifierReward, Judge, PluginReward, PythonReward, RewardEndpoint, Rewards, Scorer, locate_function,
};
use rlhf_rollout::Dataset;
use rlhf_settings::Objective;
use rlhf_track::console;

use super::Resolver;
use super::plugins::start_all;
use crate::options::micro_batch_limits;
use crate::pretrained::{locate_with_adapter, stored_name};

impl Resolver {
    /// Starts the rewards that the datasets need, without loading a reward model's weights, and checks that each row
    /// can be scored.
    pub(super) fn start_rewards(&mut self, datasets: &[&Dataset]) -> Result<Rewards> {
        let unscored_rows = || datasets.iter().flat_map(|data| data.unscored_rows());
        let plugins = start_all(&mut self.draft, &self.registry, "reward")?;
        let mut rewards = Rewards::new(self.world.group);
        let mut rows = unscored_rows().peekable();
        if rows.peek().is_none() {
            self.reward_functions = None;
            return Ok(rewards);
        }

        for plugin in plugins {
            let name = plugin.descriptor().name.clone();
            rewards.add(&name, Scorer::Plugin(PluginReward::named(plugin, &self.draft.settings)));
        }
        self.add_configured_rewards(&mut rewards)?;

        let settings = &self.draft.settings;
        let task_scorer = self.task.as_ref().and_then(|task| task.reward_name());
        if rewards.is_empty() {
            let mut rule = PluginReward::by_source(settings);
            // An agent may return no score, and leave it to the built-in rules if every row has one.
            let mut every_row_has_a_rule =
                || unscored_rows().all(|row| row.and_then(|row| rule.register_row(&row, &self.registry)).is_ok());
            if task_scorer.is_none() || (settings.has_agent() && every_row_has_a_rule()) {
                rewards.add("rule", Scorer::Plugin(rule));
            }
        }
        if let Some(name) = task_scorer {
            rewards.add(name, Scorer::Task);
        }
        rewards.set_weights(&settings.reward)?;
        rewards.register_rows(rows, &self.registry)?;

        let applies_template = self.tokenizer.has_template() && settings.data.chat_template.is_none();
        if applies_template && rewards.functions().any(|function| function.expects_raw_prompts()) {
            console::warn(
                "prompts that are text go through the chat template as a user's message, where TRL gives them to the \
                 model as they are; for that, set data.chat_template=none",
            );
        }
        Ok(rewards)
    }

    pub(super) fn make_reward_function_paths_absolute(&mut self) -> Result<()> {
        for path in &mut self.draft.settings.reward.function.path.0 {
            *path = locate_function(path)?;
        }
        Ok(())
    }

    /// Starts the reward functions, unless they are running. Returns whether any of them reads the rows' other columns.
    pub(super) fn start_reward_functions(&mut self) -> bool {
        let settings = &self.draft.settings;
        let is_named = settings.objective == Objective::Ppo && !settings.reward.function.path.is_empty();
        let is_run_by_task = self.task.as_ref().is_some_and(|task| task.runs_reward_function());
        if is_named && !is_run_by_task && self.reward_functions.is_none() {
            let located = self.make_reward_function_paths_absolute();
            let started = located.and_then(|()| PythonReward::start_all(&self.draft.settings, self.reward_workers()));
            self.reward_functions = Some(started);
        }
        matches!(&self.reward_functions, Some(Ok(functions)) if functions.iter().any(PythonReward::reads_columns))
    }

    fn reward_workers(&self) -> usize {
        self.draft.settings.reward.workers.unwrap_or(rayon::current_num_threads().min(8))
    }

    /// Adds the rewards that the `reward.*` settings name: functions, a reward model, an endpoint and a judge.
    fn add_configured_rewards(&mut self, rewards: &mut Rewards) -> Result<()> {
        let workers = self.reward_workers();
        let settings = &mut self.draft.settings;
        for function in self.reward_functions.take().transpose()?.unwrap_or_default() {
            rewards.add(&function.name.clone(), Scorer::Function(function));
        }
        if let Some(path) = &mut settings.reward.model.path {
            let (files, adapter) = locate_with_adapter(path)?;
            *path = stored_name(&files, adapter.as_ref());
            let limits = micro_batch_limits(&settings.actor.learning, settings, self.layout.hardware());
            let model = ClassifierReward::new(files, adapter, settings, limits, self.cluster.clone())?;
            rewards.add("model", Scorer::Model(model.into()));
        }
        if let Some(endpoint) = RewardEndpoint::new(settings, workers)? {
            rewards.add("http", Scorer::Endpoint(endpoint));
        }
        if let Some(file) = &mut settings.reward.judge.rubric_file {
            *file = std::path::absolute(&file)?;
        }
        if let Some(judge) = Judge::new(&settings.reward)? {
            rewards.add("judge", Scorer::Judge(judge));
        }
        Ok(())
    }
}
