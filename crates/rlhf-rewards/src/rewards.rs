//! The set of rewards that a run uses. `scoring.rs` and `shaping.rs` apply it to episodes.

use std::path::Path;

use anyhow::{Context, Result, bail};
use rlhf_data::Row;
use rlhf_dist::ProcessGroup;
use rlhf_host::{Instance, Registry, suggestion};
use rlhf_settings::Reward;

use crate::function::PythonReward;
use crate::plugin::PluginReward;
use crate::reward_model::ClassifierReward;
use crate::scorer::Scorer;

pub struct Rewards {
    /// The ranks that share the work of scoring.
    pub(crate) world: ProcessGroup,
    pub(crate) terms: Vec<RewardTerm>,
    pub shapers: Vec<Instance>,
}

/// One term of the weighted sum that is an episode's score.
pub(crate) struct RewardTerm {
    /// The reward's name in `reward.weights` and in the metrics.
    pub name: String,
    pub weight: f64,
    pub scorer: Scorer,
}

impl Rewards {
    pub fn new(world: ProcessGroup) -> Self {
        Self { world, terms: Vec::new(), shapers: Vec::new() }
    }

    /// Adds a reward with weight 1. If its name is taken, it is called `NAME_2`, `NAME_3` and so on.
    pub fn add(&mut self, name: &str, scorer: Scorer) {
        let mut unique_name = name.to_owned();
        let mut number = 1;
        while self.terms.iter().any(|term| term.name == unique_name) {
            number += 1;
            unique_name = format!("{name}_{number}");
        }
        self.terms.push(RewardTerm { name: unique_name, weight: 1.0, scorer });
    }

    /// Applies `reward.weights`.
    pub fn set_weights(&mut self, settings: &Reward) -> Result<()> {
        let names: Vec<String> = self.terms.iter().map(|term| term.name.clone()).collect();
        for (name, weight) in &settings.weights {
            let Some(term) = self.terms.iter_mut().find(|term| term.name == *name) else {
                let hint = suggestion(name, names.iter().map(String::as_str));
                bail!("reward.weights.{name} names no reward of this run, which has {}{hint}", names.join(", "));
            };
            let number = match weight.as_str() {
                Some(text) => text.parse().ok(),
                None => weight.as_f64(),
            };
            match number {
                Some(number) if number.is_finite() => term.weight = number,
                _ => bail!("reward.weights.{name} is {weight}; it must be a finite number"),
            }
        }
        Ok(())
    }

    /// Shows the rewards every row that they will have to score, and checks that they can.
    pub fn register_rows(&mut self, rows: impl Iterator<Item = Result<Row>>, registry: &Registry) -> Result<()> {
        let has_plugins = plugin_rewards(&mut self.terms).next().is_some();
        if has_plugins || self.functions().any(|function| function.reads_columns()) {
            for row in rows {
                let row = row?;
                for function in self.functions() {
                    function.register_row(&row);
                }
                for reward in plugin_rewards(&mut self.terms) {
                    reward.register_row(&row, registry).with_context(|| row.origin.to_string())?;
                }
            }
        }
        self.functions().try_for_each(|function| function.check_columns())
    }

    pub fn functions(&mut self) -> impl Iterator<Item = &mut PythonReward> {
        self.terms.iter_mut().filter_map(|term| match &mut term.scorer {
            Scorer::Function(function) => Some(function),
            _ => None,
        })
    }

    /// Returns each plugin instance, with the name of its slot in the `plugins` settings.
    pub fn plugins(&mut self) -> impl Iterator<Item = (&'static str, &mut Instance)> {
        let rewards = plugin_rewards(&mut self.terms).flat_map(|reward| &mut reward.instances);
        let rewards = rewards.map(|instance| ("reward", instance));
        let shapers = self.shapers.iter_mut().map(|instance| ("shaper", instance));
        rewards.chain(shapers)
    }

    pub fn reward_model(&self) -> Option<&ClassifierReward> {
        self.terms.iter().find_map(|term| match &term.scorer {
            Scorer::Model(model) => Some(&**model),
            _ => None,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.terms.is_empty()
    }

    /// Returns the user's files that define the rewards, each with a label for messages.
    pub fn files(&self) -> Vec<(String, &Path)> {
        let mut files = Vec::new();
        for RewardTerm { name, scorer, .. } in &self.terms {
            match scorer {
                Scorer::Function(function) => {
                    if let Some(file) = function.file() {
                        let label = if name == "function" {
                            "the reward function".into()
                        } else {
                            format!("the reward `{name}`")
                        };
                        files.push((label, file));
                    }
                    for module in function.modules() {
                        files.push((module_label(module), module));
                    }
                }
                Scorer::Judge(judge) => {
                    if let Some(file) = &judge.rubric_file {
                        files.push(("the rubric".into(), file));
                    }
                }
                _ => {}
            }
        }
        files
    }

    /// Returns the start-up lines: one for each reward that is not a plugin, and one for how several are combined.
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for RewardTerm { name, scorer, .. } in &self.terms {
            match scorer {
                Scorer::Plugin(_) | Scorer::Task => {}
                Scorer::Function(function) => lines.push(format!("reward {name}: {function}")),
                Scorer::Model(model) => lines.push(format!("reward {name}: {model}")),
                Scorer::Endpoint(endpoint) => lines.push(format!("reward {name}: {endpoint}")),
                Scorer::Judge(judge) => lines.push(format!("reward {name}: {judge}")),
            }
        }
        let has_agent = self.terms.iter().any(|term| matches!(term.scorer, Scorer::Task) && term.name == "agent");
        if has_agent && self.terms.len() > 1 {
            lines.push("score: the agent's score, or the other rewards if the agent gives none".into());
        } else if self.terms.len() > 1 || self.terms.iter().any(|term| term.weight != 1.0) {
            let terms: Vec<String> = self.terms.iter().map(|term| format!("{} × {}", term.weight, term.name)).collect();
            lines.push(format!("score: {}", terms.join(" + ")));
        }
        lines
    }
}

/// Labels a module by its file name. The label of an `__init__.py` includes its folder.
fn module_label(file: &Path) -> String {
    let name = Path::new(file.file_name().unwrap_or_default());
    match file.parent().and_then(Path::file_name) {
        Some(folder) if file.ends_with("__init__.py") => {
            format!("the module {}", Path::new(folder).join(name).display())
        }
        _ => format!("the module {}", name.display()),
    }
}

fn plugin_rewards(terms: &mut [RewardTerm]) -> impl Iterator<Item = &mut PluginReward> {
    terms.iter_mut().filter_map(|term| match &mut term.scorer {
        Scorer::Plugin(reward) => Some(reward),
        _ => None,
    })
}
