//! Responses that are saved for people to read: a few in `samples.jsonl`, and on request all of them, in verl's dumps.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rlhf_data::{Batch, Episode, Score, Tokenizer, dense_group_ids, split_by_id};
use rlhf_dist::ProcessGroup;
use rlhf_track::{Sample, TextSpan, console};
use serde_json::{Map, Value, json};

use crate::folder::require_outside_run_files;

pub fn sample(kind: &str, episode: &Episode, tokenizer: &Tokenizer) -> Result<Sample> {
    let prompt = episode.example.question(tokenizer)?;
    let response = tokenizer.decode(&episode.tokens)?;
    let has_turns =
        episode.conversation.is_some() || episode.mask.contains(&false) || !episode.earlier_sequences.is_empty();
    let sequences = episode.earlier_sequences.iter().chain([episode]).filter(|_| has_turns);
    let conversation = sequences.map(|sequence| spans(sequence, tokenizer)).collect::<Result<_>>()?;
    let Score { value, details, .. } = &episode.score;
    let ground_truth = episode.example.row.ground_truth.clone();
    let details = details.iter().map(|(name, value)| (name.into(), value.into())).chain(notes(episode)).collect();
    Ok(Sample { kind: kind.into(), prompt, response, score: *value, ground_truth, details, conversation })
}

fn notes(episode: &Episode) -> Map<String, Value> {
    episode.score.notes.iter().map(|(name, text)| (name.clone(), text.as_str().into())).collect()
}

/// Cuts a sequence into the texts that are trained on and those that are not.
fn spans(sequence: &Episode, tokenizer: &Tokenizer) -> Result<Vec<TextSpan>> {
    let Episode { example, tokens, mask, .. } = sequence;
    let mut rest = &tokens[..];
    let mut spans = vec![TextSpan { text: tokenizer.decode_with_special_tokens(&example.prompt)?, trained: false }];
    for run in mask.chunk_by(bool::eq) {
        let ids = rest.split_off(..run.len()).unwrap_or_default();
        spans.push(TextSpan { text: tokenizer.decode_with_special_tokens(ids)?, trained: run[0] });
    }
    Ok(spans)
}

/// Returns the episodes with the highest and the lowest score, or nothing if the batch has no scores.
pub fn best_and_worst(batch: &Batch, tokenizer: &Tokenizer) -> Result<Vec<Sample>> {
    let batch = if batch.is_scored { &batch.episodes[..] } else { &[] };
    let by_score = |a: &&Episode, b: &&Episode| a.score.value.total_cmp(&b.score.value);
    let extremes = [("best", batch.iter().max_by(by_score)), ("worst", batch.iter().min_by(by_score))];
    extremes.into_iter().filter_map(|(kind, found)| Some(sample(kind, found?, tokenizer))).collect()
}

/// A `STEP.jsonl` that is being written. The file gets that name only once it is complete.
pub struct Dump {
    file: BufWriter<File>,
    path: PathBuf,
    step: usize,
}

impl Dump {
    /// Returns `None` if there is no folder, and on every rank but the first. With `keeps_existing`, a file that is
    /// already there is left alone, and this one gets another name.
    pub fn create(
        folder: &Option<PathBuf>,
        step: usize,
        keeps_existing: bool,
        world: ProcessGroup,
    ) -> Result<Option<Self>> {
        let Some(folder) = folder.as_ref().filter(|_| world.is_leader()) else { return Ok(None) };
        let mut path = folder.join(format!("{step}.jsonl"));
        require_outside_run_files(&path)?;
        if keeps_existing && path.exists() {
            let mut others = (1..).map(|number| folder.join(format!("{step}-eval-{number}.jsonl")));
            let taken = std::mem::replace(&mut path, others.find(|other| !other.exists()).unwrap_or_default());
            console::note(format!("{} may be a run's own, so the responses go to {}", taken.display(), path.display()));
        }
        let file = fs::create_dir_all(folder).and_then(|()| File::create(path.with_added_extension("partial")));
        let file = BufWriter::new(file.with_context(|| format!("cannot write {}", path.display()))?);
        Ok(Some(Self { file, path, step }))
    }

    pub fn write(&mut self, batch: &[Episode], tokenizer: &Tokenizer) -> Result<()> {
        for group in split_by_id(dense_group_ids(batch), batch) {
            for (number, episode) in group.into_iter().enumerate() {
                let example = &episode.example;
                let (batch_number, group_id) = episode.group;
                let mut line = json!({
                    "input": tokenizer.decode(&example.prompt)?,
                    "output": tokenizer.decode(&episode.tokens)?,
                    "gts": example.row.typed_truth(),
                    "score": episode.score.value,
                    "step": self.step,
                    "uid": format!("{}-{batch_number}-{group_id:x}_{number}_0", self.step),
                });
                if episode.score.has_failed {
                    line["reward_failed"] = true.into();
                }
                if !episode.score.notes.is_empty() {
                    line["notes"] = notes(episode).into();
                }
                for (name, value) in episode.score.details.iter() {
                    // A reward's detail never replaces one of verl's fields.
                    if line.get(name).is_none() {
                        line[name] = value.into();
                    }
                }
                writeln!(self.file, "{line}").with_context(|| format!("cannot write {}", self.path.display()))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let finished =
            self.file.flush().and_then(|()| fs::rename(self.path.with_added_extension("partial"), &self.path));
        finished.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
