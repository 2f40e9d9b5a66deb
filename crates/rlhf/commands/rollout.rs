//! `rlhf rollout`: samples and scores every prompt, and stores the trajectories.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rlhf_data::{Episode, Example, Provenance, RandomStream, Row, TrajectoryWriter, stable_hash};
use rlhf_dist::World;
use rlhf_rewards::ScoringRound;
use rlhf_run::{Job, SamplingJob, folder, resolve};
use rlhf_settings::Inputs;
use rlhf_track::console::{self, Bar};

pub fn rollout(inputs: &Inputs, out: &Path, world: World) -> Result<()> {
    ensure!(
        out.extension().is_some_and(|extension| extension == "parquet"),
        "--out must name a .parquet file, not {}",
        out.display()
    );
    ensure!(!out.exists(), "{} already exists; remove it, or choose another --out", out.display());
    folder::require_outside_run_files(out)?;
    let sampling = resolve::rollout(inputs, world)?;
    sampling.announce();
    let model = sampling.load_model()?;
    let SamplingJob { job, data, mut rewards, .. } = sampling;
    let settings = &job.settings;
    let sampler = job.sampler();

    let mut writer = world.group.is_leader().then(|| TrajectoryWriter::create(out, &provenance(&job))).transpose()?;
    let bar = Bar::new("prompts", data.count());
    let mut count = 0;
    let mut total_reward = 0.0;
    let mut round = ScoringRound::training(&settings.reward, 0, data.count() * sampler.n);
    let random_key = |row, sample| RandomStream::Sampling.key(settings.seed, 0, row, sample);
    // Under greedy decoding a token is certain, so it has no meaningful log-probability.
    let stores_log_probs = settings.rollout.temperature > 0.0;
    for prompts in data.chunks() {
        let prompts = prompts?;
        let mut episodes = sampler.sample_episodes(&model, &prompts, random_key, "sampling")?;
        rewards.score(&mut episodes, &job.tokenizer, &mut round)?;
        let mut rows = Vec::new();
        for episode in episodes.iter().filter(|episode| !episode.tokens.is_empty()) {
            count += 1;
            total_reward += episode.score.value;
            rows.push(trajectory(episode, &prompts, stores_log_probs));
        }
        if let Some(writer) = &mut writer {
            writer.write(&rows)?;
        }
        bar.advance(prompts.len());
    }
    if let Some(writer) = writer {
        writer.finish()?;
    }

    console::result(format!(
        "{count} trajectories for {} prompts, mean reward {:.4}, are in {}",
        data.count(),
        total_reward / f64::from(count),
        out.display()
    ));
    Ok(())
}

/// Returns what the file records about how it was sampled.
fn provenance(job: &Job) -> Provenance {
    let settings = &job.settings;
    let rollout = &settings.rollout;
    Provenance {
        model: settings.model.lora_adapter.as_ref().map_or(job.actor.name().into(), |path| path.display().to_string()),
        temperature: rollout.temperature,
        top_k: rollout.top_k,
        top_p: rollout.top_p,
        n: rollout.n,
        max_response_length: settings.data.max_response_length,
        ignore_eos: rollout.ignore_eos,
        seed: settings.seed,
    }
}

fn trajectory(episode: &Episode, prompts: &[Arc<Example>], stores_log_probs: bool) -> Row {
    let with_tokens = |sequence: &Episode, row: Row| Row {
        prompt_ids: Some(sequence.example.prompt.clone()),
        response_ids: Some(sequence.tokens.clone()),
        turns: sequence.turns.clone(),
        response_mask: Some(sequence.mask.clone()),
        rollout_log_probs: sequence
            .sampling
            .as_ref()
            .filter(|_| stores_log_probs)
            .map(|sampling| sampling.log_probs().into()),
        ..row
    };
    // An agent's episode has prompts of its own, so its group is named after the dataset's prompt.
    let original = prompts.iter().find(|example| example.index == episode.example.index).unwrap_or(&episode.example);
    Row {
        uid: Some(episode.role().map_or(uid(original), |role| format!("{}/{role}", uid(original)))),
        response: Some(episode.text.clone()),
        reward: Some(episode.score.value),
        earlier: episode.earlier_sequences.iter().map(|sequence| with_tokens(sequence, Row::default())).collect(),
        ..with_tokens(episode, episode.example.row.clone())
    }
}

/// Returns the row's own uid, or else its number and a hash of its prompt, so that files can be trained on together
/// without merging the groups of different prompts.
fn uid(example: &Example) -> String {
    let hash = stable_hash(example.prompt.iter().copied());
    example.row.uid.clone().unwrap_or_else(|| format!("{}-{hash:016x}", example.index))
}
