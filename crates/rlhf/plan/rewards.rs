//! Chooses a job's rewards, and writes what was resolved back into its settings.

use anyhow::Result;
use rlhf_data::NamedModel;
use rlhf_rollout::Dataset;
use rlhf_rollout::rewards::{Endpoint, Function, Learned, Native, Rewards, Scorer};
use rlhf_settings::{Section, is_within};

use super::job::Job;
use super::options::pass_limits;
use super::plugins::start_all;

impl Job {
    /// Starts the rewards that the data needs, short of loading weights, and checks that each row can be scored.
    pub fn rewards(&mut self, data: &[&Dataset]) -> Result<Rewards> {
        let mut rows = data.iter().flat_map(|data| data.unscored_rows()).peekable();
        let (named, mut rewards) =
            (start_all(&mut self.config, &self.registry, "reward")?, Rewards::new(self.world.all));
        if rows.peek().is_none() {
            // Other plugins go by the timeout too.
            let keys = self.config.settings.entries().into_iter().map(|entry| entry.key);
            let keys: Vec<String> = keys.filter(|key| is_within(key, "reward") && key != "reward.timeout").collect();
            let keys: Vec<&str> = keys.iter().map(String::as_str).chain(["plugins.reward"]).collect();
            self.config.set_aside(&keys, "every row has a stored reward");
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
        let (mut rule, own) = (Native::by_source(settings), self.task.as_ref().and_then(|task| task.scorer()));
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
        rewards.admit(rows, &settings.reward, &self.registry)?;
        Ok(rewards)
    }

    fn add_others(&mut self, rewards: &mut Rewards) -> Result<()> {
        let config = &mut self.config;
        let workers = config.settings.reward.workers.unwrap_or(rayon::current_num_threads().min(8));
        if let Some(path) = &mut config.settings.reward.function.path {
            *path = Function::locate(path)?;
            if !self.task.iter().any(|task| task.runs_reward_function()) {
                rewards.add("function", Scorer::Function(Function::start(path.clone(), &config.settings, workers)?));
            }
        } else {
            config.set_aside(&["reward.function"], "no reward function is named");
        }
        if let Some(path) = &mut config.settings.reward.model.path {
            let files = NamedModel::locate(path)?;
            path.clone_from(&files.name);
            let limits = pass_limits(&config.settings.actor.learning, &config.settings, self.machines.hardware);
            let learned = Learned::new(files, &config.settings, limits, self.cluster.kernels.clone())?;
            rewards.add("model", Scorer::Learned(learned.into()));
        } else {
            config.set_aside(&["reward.model"], "no reward model is named");
        }
        if let Some(endpoint) = Endpoint::new(&config.settings, workers)? {
            rewards.add("http", Scorer::Endpoint(endpoint));
        } else {
            config.set_aside(&["reward.http"], "no endpoint is named");
        }
        if config.settings.reward.function.path.is_none() && config.settings.reward.http.url.is_none() {
            config.set_aside(&["reward.workers", "reward.keep_types"], "no reward function or endpoint is named");
        }
        Ok(())
    }
}
