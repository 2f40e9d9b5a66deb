//! The settings while a run is being resolved: their values, and a record of how the user gave them.

use std::collections::{BTreeMap, BTreeSet};

use rlhf_track::secrets::Secrets;

use crate::tree::declare::{RunView, Usage};
use crate::tree::{Command, Entry, RunFacts, Section, Settings};
use crate::value::is_within;
use crate::verl;

/// Settings that may still change. [`ResolvedSettings::new`](crate::ResolvedSettings::new) freezes them.
#[derive(Clone, Debug, Default)]
pub struct DraftSettings {
    pub settings: Settings,
    pub is_demo: bool,
    pub secrets: Secrets,
    /// The adapter or else the model that the config file names, whatever the arguments put in its place.
    pub model_in_file: Option<String>,
    /// For each of our keys that was given, how the user spelt it: as ours, as verl's, or as a `--plugin`.
    pub(crate) given: BTreeMap<String, String>,
    /// The keys that come from a run's own `config.yaml`, and that the user has not given again.
    pub(crate) stored: BTreeSet<String>,
    pub(crate) switches: verl::Switches,
    /// For each reason why settings have no effect, those settings as the user spelt them.
    pub(crate) not_applying: BTreeMap<String, Vec<String>>,
    /// The keys and sections that this run does not use, whether or not they were given.
    pub(crate) unused: Vec<String>,
}

/// The cluster that verl's `trainer.nnodes` and `trainer.n_gpus_per_node` describe.
#[derive(Clone, Copy)]
pub struct VerlCluster {
    pub world_size: usize,
    pub ranks_per_node: usize,
}

impl DraftSettings {
    /// The value of verl's `critic.enable`, if it was given.
    pub fn wants_critic(&self) -> Option<bool> {
        self.switches.critic
    }

    /// Returns `None` if neither of verl's keys was given.
    pub fn verl_cluster(&self) -> Option<VerlCluster> {
        let verl::Switches { nodes, ranks_per_node, .. } = self.switches;
        if nodes.is_none() && ranks_per_node.is_none() {
            return None;
        }
        let ranks_per_node = ranks_per_node.unwrap_or(8);
        Some(VerlCluster { world_size: nodes.unwrap_or(1) * ranks_per_node, ranks_per_node })
    }

    /// The value of verl's `rollout.tensor_model_parallel_size`.
    pub fn verl_tensor_parallel_size(&self) -> usize {
        self.switches.tensor_parallel
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.given.contains_key(key)
    }

    pub(crate) fn is_given_by_verl_key(&self, key: &str) -> bool {
        self.given.get(key).is_some_and(|spelling| spelling != key)
    }

    /// Whether a setting comes from a run's own `config.yaml`, and not from the user.
    pub fn is_stored(&self, key: &str) -> bool {
        self.stored.contains(key)
    }

    /// Marks keys or sections as unused: those that were given are reported, and none is stored with the run. This is
    /// for a value that is overridden. A setting that some runs never use declares that with `#[applies]`.
    pub fn mark_unused(&mut self, keys: &[&str], reason: &str) {
        let is_marked = |given: &String| keys.iter().any(|key| is_within(given, key));
        let spellings: Vec<String> =
            self.given.extract_if(.., |given, _| is_marked(given)).map(|(_, spelling)| spelling).collect();
        for spelling in spellings {
            // One `--plugin` can fill two slots, and has an effect as long as either is used.
            if !self.given.values().any(|other| *other == spelling) {
                self.report_no_effect(reason, &spelling);
            }
        }
        self.unused.extend(keys.iter().map(ToString::to_string));
    }

    /// Records that what the user gave for `key` was replaced, and reports that if the new value `differs`.
    pub fn mark_overridden(&mut self, key: &str, differs: bool, reason: &str) {
        if let Some(spelling) = self.given.remove(key)
            && differs
        {
            self.report_no_effect(reason, &spelling);
        }
    }

    /// Adds what the user gave as `spelling` to the settings that are listed at start-up as not applying.
    pub fn report_no_effect(&mut self, reason: &str, spelling: &str) {
        let is_listed = self.not_applying.values().flatten().any(|listed| listed == spelling);
        if !is_listed && !self.is_stored(spelling) {
            self.not_applying.entry(reason.into()).or_default().push(spelling.into());
        }
    }

    /// Marks each setting whose declaration says that it does not apply to this run.
    pub(crate) fn mark_inapplicable(&mut self, facts: &RunFacts) {
        let switch_usage = Usage { used_by: Some(crate::tree::declare::EVERY_COMMAND), ..Usage::default() };
        let switches = self.switches.entries().into_iter().map(|entry| entry.nested("verl", &switch_usage));
        for entry in self.settings.entries().into_iter().chain(switches) {
            if let Some(reason) = why_inapplicable(&entry, &self.settings, facts) {
                self.mark_unused(&[&entry.key], &reason);
            }
        }
    }
}

fn why_inapplicable(entry: &Entry, settings: &Settings, facts: &RunFacts) -> Option<String> {
    if !entry.is_used_by(facts.command) {
        let is_server = matches!(facts.command, Command::Serve | Command::Chat);
        return Some(if is_server { "this command only answers" } else { "this command only samples" }.into());
    }
    let run = RunView { settings, facts, key: &entry.key };
    entry.usage.conditions.iter().find_map(|condition| condition(&run).err())
}
