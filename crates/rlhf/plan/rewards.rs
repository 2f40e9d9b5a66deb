//! Chooses a job's rewards, and writes what was resolved back into its settings.

use anyhow::Result;
use rlhf_rollout::Dataset;
use rlhf_rollout::rewards::{Endpoint, Function, Judge, Learned, Native, Rewards, Scorer, locate_function};
use rlhf_settings::{Objective, Section, Settings, is_within};
use rlhf_track::console;

use super::adapter::locate_with_adapter;
use super::job::Job;
use super::options::pass_limits;
use super::plugins::start_all;

impl Job {
    /// Starts the rewards that the data needs, short of loading weights, and checks that each row can be scored.
    pub fn rewards(&mut self, data: &[&Dataset]) -> Result<Rewards> {
        let mut rows = data.iter().flat_map(|data| data.unscored_rows()).peekable();
        let named = start_all(&mut self.config, &self.registry, "reward")?;
        let mut rewards = Rewards::new(self.world.all);
        if rows.peek().is_none() {
            // Other plugins go by the timeout too.
            let keys = self.config.settings.entries().into_iter().map(|entry| entry.key);
            let keys: Vec<String> = keys.filter(|key| is_within(key, "reward") && key != "reward.timeout").collect();
            let keys: Vec<&str> = keys.iter().map(String::as_str).chain(["plugins.reward"]).collect();
            self.config.set_aside(&keys, "every row has a stored reward");
            self.functions = None;
            return Ok(rewards);
        }
        for instance in named {
            rewards.add(
                &instance.descriptor().name.clone(),
                Scorer::Native(Native::named(instance, &self.config.settings)),
            );
        }
        self.add_others(&mut rewards)?;
        let settings = &self.config.settings;
        let mut rule = Native::by_source(settings);
        let own = self.task.as_ref().and_then(|task| task.scorer());
        // An agent may leave the scoring to the rows' own rules, where they have any.
        let mut have_rules = || {
            let mut rows = data.iter().flat_map(|data| data.unscored_rows());
            rows.all(|row| row.and_then(|row| rule.admit(&row, &self.registry)).is_ok())
        };
        if rewards.is_empty() && (own.is_none() || (self.task.iter().any(|task| task.is_agent()) && have_rules())) {
            rewards.add("rule", Scorer::Native(rule));
        }
        own.into_iter().for_each(|name| rewards.add(name, Scorer::Task));
        rewards.weigh(&settings.reward)?;
        rewards.admit(rows, &self.registry)?;
        let is_templated = self.tokenizer.has_template() && settings.data.chat_template.is_none();
        if is_templated && rewards.functions().any(|function| function.expects_raw_prompts()) {
            console::warn(
                "prompts that are text go through the chat template as a user's message, where TRL gives them to the \
                 model as they are; for that, set data.chat_template=none",
            );
        }
        Ok(rewards)
    }

    /// So that the stored settings repeat the run from any folder.
    pub(super) fn locate_functions(&mut self) -> Result<()> {
        let places = &mut self.config.settings.reward.function.path.0;
        places.iter_mut().try_for_each(|place| locate_function(place).map(|located| *place = located))
    }

    /// Unless they have been. Says whether the rows must keep all their columns for them.
    pub(super) fn start_functions(&mut self) -> bool {
        let Settings { objective, reward, .. } = &self.config.settings;
        let is_tasks = self.task.iter().any(|task| task.runs_reward_function());
        if self.functions.is_none() && *objective == Objective::Ppo && !reward.function.path.is_empty() && !is_tasks {
            let located = self.locate_functions();
            self.functions = Some(located.and_then(|()| Function::start_all(&self.config.settings, self.workers())));
        }
        self.functions.iter().flatten().flatten().any(Function::reads_columns)
    }

    fn workers(&self) -> usize {
        self.config.settings.reward.workers.unwrap_or(rayon::current_num_threads().min(8))
    }

    fn add_others(&mut self, rewards: &mut Rewards) -> Result<()> {
        let workers = self.workers();
        let config = &mut self.config;
        for function in self.functions.take().transpose()?.into_iter().flatten() {
            rewards.add(&function.name.clone(), Scorer::Function(function));
        }
        if config.settings.reward.function.path.is_empty() {
            config.set_aside(&["reward.function"], "no reward function is named");
        }
        if let Some(path) = &mut config.settings.reward.model.path {
            let (files, adapter) = locate_with_adapter(path)?;
            *path = adapter.as_ref().map_or(files.name.clone(), |adapter| adapter.folder.to_string_lossy().into());
            let limits = pass_limits(&config.settings.actor.learning, &config.settings, self.machines.hardware);
            let learned = Learned::new(files, adapter, &config.settings, limits, self.cluster.clone())?;
            rewards.add("model", Scorer::Learned(learned.into()));
        } else {
            config.set_aside(&["reward.model"], "no reward model is named");
        }
        if let Some(endpoint) = Endpoint::new(&config.settings, workers)? {
            rewards.add("http", Scorer::Endpoint(endpoint));
        } else {
            config.set_aside(&["reward.http"], "no endpoint is named");
        }
        let rubric = &mut config.settings.reward.judge.rubric_file;
        *rubric = rubric.as_ref().map(std::path::absolute).transpose()?;
        if let Some(judge) = Judge::new(&config.settings.reward)? {
            rewards.add("judge", Scorer::Judge(judge));
        } else {
            config.set_aside(&["reward.judge"], "no judge is named");
        }
        if config.settings.reward.function.path.is_empty() && config.settings.reward.http.url.is_none() {
            config.set_aside(&["reward.workers"], "no reward function or endpoint is named");
        }
        Ok(())
    }
}
