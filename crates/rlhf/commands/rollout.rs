//! `rlhf rollout`: samples and scores every prompt, and stores the trajectories.

use std::path::Path;

use anyhow::{Result, ensure};
use rlhf_data::{Draws, Episode, Example, Provenance, Row, TrajectoryWriter, stable_hash};
use rlhf_dist::World;
use rlhf_rollout::Use;
use rlhf_rollout::rewards::Round;
use rlhf_settings::{Inputs, Objective};
use rlhf_track::console::{self, Bar};

use super::eval::open_for_sampling;
use crate::folder;
use crate::plan::limits;

pub fn rollout(inputs: &Inputs, out: &Path, world: World) -> Result<()> {
    ensure!(
        out.extension().is_some_and(|extension| extension == "parquet"),
        "--out must name a .parquet file, not {}",
        out.display()
    );
    ensure!(!out.exists(), "{} already exists; remove it, or choose another --out", out.display());
    folder::require_no_runs_own(out)?;
    let mut job = open_for_sampling(inputs, world)?;
    let objective = job.config.settings.objective;
    ensure!(
        objective == Objective::Ppo,
        "these settings are for `rlhf {}`; to sample from that run's model, set model.path to it in their place",
        objective.command()
    );
    let data = job.data(Use::Rollout)?;
    limits::check_responses("a rollout", data.chunk_size(), job.config.settings.rollout.n, "rollout.n")?;
    limits::check_room(&data, &job.config.settings)?;
    let mut rewards = job.rewards(&[&data])?;
    let sampler = job.sampler();
    let model = job.load_for_sampling(Use::Rollout, &data, &rewards)?;

    let settings = &job.config.settings;
    let rollout = &job.config.settings.rollout;
    let provenance = Provenance {
        model: settings.model.lora_adapter.as_ref().map_or(job.actor.name().into(), |path| path.display().to_string()),
        temperature: rollout.temperature,
        top_k: rollout.top_k,
        top_p: rollout.top_p,
        n: rollout.n,
        max_response_length: settings.data.max_response_length,
        ignore_eos: rollout.ignore_eos,
        seed: settings.seed,
    };
    let mut writer = world.all.is_leader().then(|| TrajectoryWriter::create(out, &provenance)).transpose()?;
    let bar = Bar::new("prompts", data.count());
    let mut count = 0;
    let mut total = 0.0;
    let mut round = Round::training(&settings.reward, 0, data.count() * sampler.n);
    for chunk in data.chunks() {
        let (chunk, key) = (chunk?, |row, sample| Draws::Sampling.key(settings.seed, 0, row, sample));
        let mut batch = sampler.respond(&model, &chunk, key, "sampling")?;

        rewards.score(&mut batch, &job.tokenizer, &mut round)?;
        let mut rows = Vec::new();
        for episode in batch.iter().filter(|episode| !episode.tokens.is_empty()) {
            (count, total) = (count + 1, total + episode.score.value);
            // A greedy choice had no chance to speak of.
            let stored = |sequence: &Episode, row| as_row(sequence, row, rollout.temperature > 0.0);
            let first = chunk.iter().find(|example| example.index == episode.example.index).unwrap_or(&episode.example);
            rows.push(Row {
                uid: Some(uid(first)),
                response: Some(episode.text.clone()),
                reward: Some(episode.score.value),
                earlier: episode.earlier.iter().map(|sequence| stored(sequence, Row::default())).collect(),
                ..stored(episode, episode.example.row.clone())
            });
        }
        writer.iter_mut().try_for_each(|writer| writer.write(&rows))?;
        bar.advance(chunk.len());
    }
    writer.map(TrajectoryWriter::finish).transpose()?;

    console::result(format!(
        "{count} trajectories for {} prompts, mean reward {:.4}, are in {}",
        data.count(),
        total / f64::from(count),
        out.display()
    ));
    Ok(())
}

fn as_row(sequence: &Episode, row: Row, has_log_probs: bool) -> Row {
    Row {
        prompt_ids: Some(sequence.example.prompt.clone()),
        response_ids: Some(sequence.tokens.clone()),
        response_mask: Some(sequence.mask.clone()),
        rollout_log_probs: sequence.drawn.as_ref().filter(|_| has_log_probs).map(|drawn| drawn.log_probs().into()),
        ..row
    }
}

/// The row's own, or else its number and a hash of its prompt, so that files can be trained on together without
/// merging the groups of different prompts.
fn uid(example: &Example) -> String {
    let hash = stable_hash(example.prompt.iter().copied());
    example.row.uid.clone().unwrap_or_else(|| format!("{}-{hash:016x}", example.index))
}
