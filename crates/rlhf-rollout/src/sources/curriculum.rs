//! Runs the curriculum plugin. Only the first rank calls it, and broadcasts what it decides.

use anyhow::{Context, Result, ensure};
use rand::Rng;
use rlhf_core::{Group, Needs, Selection};
use rlhf_data::{Batch, Episode, RandomStream, Score, TokenRewards, Tokenizer, dense_group_ids, split_by_id};
use rlhf_dist::ProcessGroup;
use rlhf_host::Instance;
use rlhf_model::stream;
use rlhf_settings::Settings;
use rlhf_track::statistics::mean;
use serde::{Deserialize, Serialize};

use crate::dataset::Dataset;
use crate::sampled_episode::SampledEpisode;

const FORMAT_VERSION: u64 = 1;

pub struct Curriculum {
    pub(super) plugin: Instance,
    world: ProcessGroup,
    seed: u64,
    batch_size: usize,
    /// This is 0 if the data has no end.
    row_count: usize,
}

/// A scored group, as a curriculum keeps it for replay. Checkpoints store this, so its field names must not change.
#[derive(Serialize, Deserialize)]
struct KeptGroup {
    version: u64,
    row: usize,
    group: (usize, u64),
    episodes: Vec<KeptEpisode>,
}

#[derive(Serialize, Deserialize)]
struct KeptEpisode {
    sampled: SampledEpisode,
    score: f64,
    details: Vec<(String, f64)>,
    /// `[tokens]`: the shaped rewards.
    rewards: Vec<f32>,
    baseline: Option<f32>,
}

impl Curriculum {
    pub fn new(plugin: Instance, data: &Dataset, settings: &Settings, world: ProcessGroup) -> Self {
        let row_count = if data.is_endless() { 0 } else { data.count() };
        Self { plugin, world, seed: settings.seed, batch_size: settings.data.batch_size, row_count }
    }

    /// `purpose` separates the seeds of the calls for one batch.
    fn selection(&self, batch_number: usize, purpose: usize) -> Selection {
        let mut selection = Selection::default();
        selection.batch = batch_number as u64;
        // NumPy accepts seeds of up to 32 bits.
        selection.seed =
            stream(RandomStream::Curriculum.key(self.seed, batch_number, purpose, 0)).random::<u32>().into();
        selection.batch_size = self.batch_size;
        selection.row_count = self.row_count as u64;
        selection
    }

    pub(super) fn select(&mut self, batch_number: usize, proposed: &[usize]) -> Result<Vec<usize>> {
        let selection = self.selection(batch_number, 0);
        let proposed = Vec::from_iter(proposed.iter().map(|&row| row as u64));
        let rows = self.world.broadcast_from_leader(|| self.plugin.select(&selection, &proposed))?;
        Ok(rows.into_iter().map(|row| row as usize).collect())
    }

    /// Shows the plugin a scored batch, and appends the earlier groups that it hands back.
    pub(super) fn record_and_replay(
        &mut self,
        batch: &mut Batch,
        batch_number: usize,
        data: &Dataset,
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        let selection = self.selection(batch_number, 1);
        let replays = self.plugin.descriptor().needs(Needs::EPISODES);
        let replayed = self.world.broadcast_from_leader(|| {
            let replayed = self.plugin.replay(&selection)?;
            for group in split_by_id(dense_group_ids(&batch.episodes), &batch.episodes) {
                record(&mut self.plugin, &group, batch_number, replays)?;
            }
            let name = &self.plugin.descriptor().name;
            read_groups(&replayed, self.batch_size).with_context(|| format!("the curriculum `{name}` failed"))
        })?;
        if replays {
            // The step's own score metrics cover the replayed episodes too.
            batch.metrics.set(
                "curriculum/new_score",
                mean(Vec::from_iter(batch.episodes.iter().map(|episode| episode.score.value))),
            );
            batch.metrics.set("curriculum/replayed_groups", replayed.len() as f64);
        }
        for group in replayed {
            ensure!(
                data.is_endless() || group.row < data.count(),
                "a replayed group is of a row that the data no longer has"
            );
            let examples = data.examples(&[group.row])?;
            for kept in group.episodes {
                let mut episode = kept.sampled.into_episode(&examples, tokenizer)?;
                episode.clear_text();
                episode.group = group.group;
                episode.score = Score {
                    value: kept.score,
                    rewards: TokenRewards::new(&kept.rewards),
                    baseline: kept.baseline,
                    ..Score::default()
                };
                for (name, value) in kept.details {
                    episode.score.details.add(&name, value);
                }
                batch.episodes.push(episode);
            }
        }
        Ok(())
    }
}

fn record(plugin: &mut Instance, episodes: &[&Episode], batch_number: usize, keeps_episodes: bool) -> Result<()> {
    let row = episodes[0].example.index;
    let mut bytes = Vec::new();
    if keeps_episodes {
        let keep = |episode: &&Episode| KeptEpisode {
            sampled: SampledEpisode::of(episode),
            score: episode.score.value,
            details: episode.score.details.iter().map(|(name, value)| (name.into(), value)).collect(),
            rewards: episode.score.rewards.iter().collect(),
            baseline: episode.score.baseline,
        };
        let kept = KeptGroup {
            version: FORMAT_VERSION,
            row,
            group: episodes[0].group,
            episodes: episodes.iter().map(keep).collect(),
        };
        ciborium::into_writer(&kept, &mut bytes)?;
    }
    let scores = Vec::from_iter(episodes.iter().map(|episode| episode.score.value));
    let mut group = Group::default();
    group.batch = batch_number as u64;
    group.row = row as u64;
    group.scores = &scores;
    group.episodes = &bytes;
    plugin.record(&group)
}

fn read_groups(mut bytes: &[u8], max_groups: usize) -> Result<Vec<KeptGroup>> {
    let mut groups = Vec::new();
    while !bytes.is_empty() {
        ensure!(groups.len() < max_groups, "it handed back more groups than the {max_groups} rows of a batch");
        let group: KeptGroup =
            ciborium::from_reader(&mut bytes).ok().context("it handed back bytes that it was never given")?;
        ensure!(group.version <= FORMAT_VERSION, "its episodes were stored by a newer rlhf; upgrade rlhf");
        groups.push(group);
    }
    Ok(groups)
}
