//! Responses that are saved for reading: a few in `samples.jsonl`, and on request all, as verl dumps them.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rlhf_data::{Batch, Episode, Score, Tokenizer, group_numbers, grouped};
use rlhf_dist::Group;
use rlhf_track::{Sample, Span, console};
use serde_json::{Map, Value, json};

use crate::folder::require_no_runs_own;

pub fn sample(kind: &str, episode: &Episode, tokenizer: &Tokenizer) -> Result<Sample> {
    let prompt = episode.example.question(tokenizer)?;
    let response = tokenizer.decode(&episode.tokens)?;
    let has_turns = episode.conversation.is_some() || episode.mask.contains(&false) || !episode.earlier.is_empty();
    let sequences = episode.earlier.iter().chain([episode]).filter(|_| has_turns);
    let conversation = sequences.map(|sequence| spans(sequence, tokenizer)).collect::<Result<_>>()?;
    let Score { value, details, .. } = &episode.score;
    let ground_truth = episode.example.row.ground_truth.clone();
    let details = details.iter().map(|(name, value)| (name.into(), value.into())).chain(notes(episode)).collect();
    Ok(Sample { kind: kind.into(), prompt, response, score: *value, ground_truth, details, conversation })
}

fn notes(episode: &Episode) -> Map<String, Value> {
    episode.score.notes.iter().map(|(name, text)| (name.clone(), text.as_str().into())).collect()
}

fn spans(Episode { example, tokens, mask, .. }: &Episode, tokenizer: &Tokenizer) -> Result<Vec<Span>> {
    let mut rest = &tokens[..];
    let mut spans = vec![Span { text: tokenizer.decode_all(&example.prompt)?, trained: false }];
    for run in mask.chunk_by(bool::eq) {
        let ids = rest.split_off(..run.len()).unwrap_or_default();
        spans.push(Span { text: tokenizer.decode_all(ids)?, trained: run[0] });
    }
    Ok(spans)
}

/// None, if the batch has no scores.
pub fn best_and_worst(batch: &Batch, tokenizer: &Tokenizer) -> Result<Vec<Sample>> {
    let batch = if batch.is_scored { &batch.episodes[..] } else { &[] };
    let by_score = |a: &&Episode, b: &&Episode| a.score.value.total_cmp(&b.score.value);
    let extremes = [("best", batch.iter().max_by(by_score)), ("worst", batch.iter().min_by(by_score))];
    extremes.into_iter().filter_map(|(kind, found)| Some(sample(kind, found?, tokenizer))).collect()
}

/// `STEP.jsonl`, which appears only once it is whole.
pub struct Dump {
    file: BufWriter<File>,
    path: PathBuf,
    step: usize,
}

impl Dump {
    /// `None` with no folder, and on every rank but the first. With `spares`, a file that is there already is left
    /// alone, and this one gets another name.
    pub fn create(folder: &Option<PathBuf>, step: usize, spares: bool, world: Group) -> Result<Option<Self>> {
        let Some(folder) = folder.as_ref().filter(|_| world.is_leader()) else { return Ok(None) };
        let mut path = folder.join(format!("{step}.jsonl"));
        require_no_runs_own(&path)?;
        if spares && path.exists() {
            let mut others = (1..).map(|number| folder.join(format!("{step}-eval-{number}.jsonl")));
            let taken = std::mem::replace(&mut path, others.find(|other| !other.exists()).unwrap_or_default());
            console::note(format!("{} may be a run's own, so the responses go to {}", taken.display(), path.display()));
        }
        let file = fs::create_dir_all(folder).and_then(|()| File::create(path.with_added_extension("partial")));
        let file = BufWriter::new(file.with_context(|| format!("cannot write {}", path.display()))?);
        Ok(Some(Self { file, path, step }))
    }

    pub fn write(&mut self, batch: &[Episode], tokenizer: &Tokenizer) -> Result<()> {
        for group in grouped(group_numbers(batch), batch) {
            for (number, episode) in group.into_iter().enumerate() {
                let example = &episode.example;
                let (draw, identity) = episode.group;
                let mut line = json!({
                    "input": tokenizer.decode(&example.prompt)?,
                    "output": tokenizer.decode(&episode.tokens)?,
                    "gts": example.row.typed_truth(),
                    "score": episode.score.value,
                    "step": self.step,
                    "uid": format!("{}-{draw}-{identity:x}_{number}_0", self.step),
                });
                if episode.score.has_failed {
                    line["reward_failed"] = true.into();
                }
                if !episode.score.notes.is_empty() {
                    line["notes"] = notes(episode).into();
                }
                for (name, value) in episode.score.details.iter() {
                    line.as_object_mut().map(|fields| fields.entry(name).or_insert(value.into()));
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
