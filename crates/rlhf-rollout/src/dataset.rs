//! A data set whose every row has been checked. The rows stay compressed, and are tokenized when a step takes them.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rand::seq::index;
use rayon::prelude::*;
use rlhf_data::{
    Columns, DataFile, Draws, Example, LengthEstimator, Row, RowStore, Shape, Split, TemplateInputs, Transcript,
    grouped, numbered,
};
use rlhf_model::stream;
use rlhf_settings::{Data, Objective};
use rlhf_track::console::{self, Bar};

use crate::prepare::{Dropped, Preparer};
use crate::task::Task;

/// Rows that `eval`, `rollout` and validation take at a time.
const CHUNK: usize = 1024;

/// What is to be done with a data set's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Rows with responses are stored trajectories.
    Training,
    /// Responses are sampled for the training prompts, and any stored ones ignored.
    Rollout,
    Validation,
}

pub struct Dataset {
    store: RowStore,
    preparer: Preparer,
    pub is_offline: bool,
    facts: Facts,
}

/// What checking some rows found.
#[derive(Default)]
struct Facts {
    /// Those that are used, as indices into the store.
    kept: Vec<u32>,
    /// For each of those, if offline: the same for rows with one `uid`, or else one prompt.
    groups: Vec<u64>,
    longest_prompt: usize,
    longest_sequence: usize,
    /// Of all the sequences.
    tokens: usize,
    with_log_probs: usize,
    with_rewards: usize,
    with_margins: usize,
    /// Demonstrations and pairs that are text, and no chats.
    plain_texts: usize,
    /// How many rows each is true of.
    remarks: BTreeMap<Remark, usize>,
}

/// What a user should know of a row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Remark {
    Dropped(Dropped),
    CutPrompt,
    CutResponse,
    LacksSpecialTokens,
    LacksSystemPrompt,
    DroppedReasoning,
    ClosedReply,
}

impl Dataset {
    pub fn load(preparer: Preparer, purpose: Use, seed: u64) -> Result<Self> {
        let data = &preparer.data;
        let (files, most, split) = match purpose {
            Use::Validation => (&data.val_files, data.val_max_samples, Split::Validation),
            _ => (&data.train_files, data.train_max_samples, Split::Train),
        };
        let has_task = preparer.task.is_some();
        let columns = data.columns(preparer.objective.shape());
        let columns = Columns {
            keeps_all: has_task || preparer.keeps_columns,
            needs_prompt: !has_task,
            samples_responses: preparer.samples_responses,
            takes_demonstrations: preparer.objective == Objective::Distill,
            ..columns
        };
        let store = RowStore::read(files, split, &columns)?;
        let name = files.join(", ");
        ensure!(u32::try_from(store.count()).is_ok(), "{name} has more than {} rows; use a part of it", u32::MAX);

        let mut chosen: Vec<u32> = match most.filter(|&most| most < store.count()) {
            Some(most) if data.shuffle => {
                let mut rng = stream(Draws::Subset.key(seed, 0, 0, 0));
                index::sample(&mut rng, store.count(), most).into_iter().map(|index| index as u32).collect()
            }
            most => (0..most.unwrap_or(store.count()) as u32).collect(),
        };
        chosen.sort_unstable();
        let is_offline = (purpose == Use::Training || preparer.objective != Objective::Ppo) && store.has_responses;
        let mut dataset = Self { store, preparer, is_offline, facts: Facts::default() };

        // Collected first, so that the error is the first row's and not the fastest thread's.
        let bar = Bar::new("checking rows", chosen.len());
        let share = chosen.len().div_ceil(rayon::current_num_threads());
        let parts: Vec<Result<Facts>> = chosen.par_chunks(share.max(1)).map(|part| dataset.check(part, &bar)).collect();
        for part in parts {
            dataset.facts.add(part?);
        }
        if dataset.task().is_some() {
            // An agent or an environment writes its own prompts.
            let Preparer { data, .. } = &dataset.preparer;
            let longest = dataset.preparer.prompt_limit(data.max_response_length)?;
            (dataset.facts.longest_prompt, dataset.facts.longest_sequence) =
                (longest, longest + data.max_response_length);
        }
        dataset.warn(&name, chosen.len());
        ensure!(
            dataset.count() > 0,
            "{name}: no rows are left of {}; raise data.max_prompt_length, or see why above",
            chosen.len()
        );
        Ok(dataset)
    }

    fn check(&self, indices: &[u32], bar: &Bar) -> Result<Facts> {
        let Preparer { tokenizer, vocabulary, .. } = &self.preparer;
        let mut facts = Facts::default();
        let mut estimator = LengthEstimator::new(tokenizer, *vocabulary);
        let mut whole_roles = HashSet::new();
        for (row, &index) in self.store.rows(indices.iter().map(|&index| index as usize)).zip(indices) {
            let mut row = row?;
            let origin = row.origin.clone();
            let has_system_prompt = self.complete(&mut row).with_context(|| origin.to_string())?;
            let last = row.prompt.last();
            let is_rendered = row.prompt_ids.is_none() && row.templated_prompt.is_none();
            let drops_reasoning =
                is_rendered && self.require_whole(&row, &mut whole_roles).with_context(|| origin.to_string())?;
            let is_closed = last.is_some_and(|last| last.role == "assistant") && !tokenizer.continues_final_message();
            facts.remark(Remark::LacksSystemPrompt, !has_system_prompt);
            facts.remark(Remark::DroppedReasoning, drops_reasoning);
            facts.remark(Remark::ClosedReply, is_rendered && is_closed);
            facts.with_rewards += usize::from(row.reward.is_some());
            facts.with_margins += usize::from(row.margin.is_some());
            facts.plain_texts += usize::from(matches!(row.transcripts.first(), Some(Transcript::Text { .. })));
            match self.check_row(row, &mut estimator, &mut facts).with_context(|| origin.to_string())? {
                Some(why) => facts.remark(Remark::Dropped(why), true),
                None => facts.kept.push(index),
            }
            if index % 1024 == 0 {
                bar.advance(1024);
            }
        }
        Ok(facts)
    }

    /// Refuses a row whose tools or prompt would not reach the model whole, and says whether the reasoning of earlier
    /// turns is left out. Prompts of plain questions are checked once for each list of roles, which `whole_roles`
    /// holds.
    fn require_whole(&self, row: &Row, whole_roles: &mut HashSet<Vec<String>>) -> Result<bool> {
        let Preparer { tokenizer, keeps_columns, .. } = &self.preparer;
        // A column of that name may be for the user's own code.
        ensure!(
            row.tools.is_none() || row.tool_schemas().is_some() || *keeps_columns || self.task().is_some(),
            "its `tools` are not a list of JSON schemas, so the model cannot see them; mend the column, or rename it"
        );
        // An agent writes its own prompts.
        if !row.transcripts.is_empty() || self.task().is_some_and(Task::is_agent) {
            return Ok(false);
        }
        // A task says for itself whether the model sees its tools.
        let inputs = row.template_inputs();
        let inputs = TemplateInputs { tools: inputs.tools.filter(|_| self.task().is_none()), ..inputs };
        let roles = Vec::from_iter(row.prompt.iter().map(|message| message.role.clone()));
        let is_plain =
            row.chat.is_none() && inputs == TemplateInputs::default() && !roles.iter().any(|it| it == "assistant");
        if is_plain && !whole_roles.insert(roles) {
            return Ok(false);
        }
        tokenizer.require_whole_prompt(row, inputs)
    }

    fn task(&self) -> Option<&Task> {
        self.preparer.task.as_deref().filter(|_| !self.is_offline)
    }

    /// Adds the task's tools and the system prompt. Says whether the row has the latter, if one is set.
    fn complete(&self, row: &mut Row) -> Result<bool> {
        self.task().map_or(Ok(()), |task| task.equip(row))?;
        Ok(self.preparer.data.system_prompt.as_ref().is_none_or(|text| row.add_system_prompt(text)))
    }

    /// Says why the row is dropped, if it is.
    fn check_row(&self, row: Row, estimator: &mut LengthEstimator, facts: &mut Facts) -> Result<Option<Dropped>> {
        let most_response = self.preparer.data.max_response_length;
        if !self.is_offline && row.prompt_ids.is_none() && row.templated_prompt.is_none() {
            let limit = self.preparer.prompt_limit(most_response)?;
            // A prompt that comes anywhere near the limit is measured exactly.
            let is_well_within = |&estimate: &usize| estimate > 0 && estimate + estimate / 4 + 8 <= limit;
            if let Some(estimate) = estimator.estimate(&row, limit)?.filter(is_well_within) {
                facts.note_lengths(estimate, most_response);
                return Ok(None);
            }
        }
        let (examples, changes) = match self.preparer.prepare(0, row, self.is_offline)? {
            Ok(prepared) => prepared,
            Err(why) => return Ok(Some(why)),
        };
        // A pair goes through a pass whole.
        let response = |example: &Example| example.stored.as_ref().map_or(most_response, |stored| stored.tokens.len());
        let example = &examples[0];
        let last = &examples[examples.len() - 1];
        let shared = example.prompt.iter().zip(&last.prompt).take_while(|(a, b)| a == b).count();
        let prompts = example.prompt.len() + last.prompt.len() - shared;
        facts.note_lengths(prompts, examples.iter().map(response).sum());
        facts.remark(Remark::CutPrompt, changes.cut_prompt);
        facts.remark(Remark::CutResponse, changes.cut_response);
        facts.remark(Remark::LacksSpecialTokens, changes.lacks_special_tokens);
        facts.remark(Remark::DroppedReasoning, changes.drops_reasoning);
        if let Some(stored) = &example.stored {
            facts.with_log_probs += usize::from(stored.rollout_log_probs.is_some());
            let identity = example.row.uid.as_deref().ok_or(&example.prompt);
            facts.groups.push(BuildHasherDefault::<DefaultHasher>::new().hash_one(identity));
        }
        Ok(None)
    }

    fn warn(&self, name: &str, count: usize) {
        let Data { max_prompt_length, max_response_length, .. } = self.preparer.data;
        let shape = self.preparer.objective.shape();
        for (remark, affected) in &self.facts.remarks {
            let what = match remark {
                Remark::Dropped(Dropped::Overlong) if self.is_offline => &format!(
                    "were dropped as too long (data.max_prompt_length={max_prompt_length}, \
                     data.max_response_length={max_response_length}, or the model's context)"
                ),
                Remark::Dropped(Dropped::Overlong) => {
                    &format!("were dropped for overlong prompts (data.max_prompt_length={max_prompt_length})")
                }
                Remark::Dropped(Dropped::NothingToTrain) => "were dropped, since they have nothing to train on",
                Remark::Dropped(Dropped::EqualSides) => "were dropped, since `chosen` and `rejected` are the same",
                Remark::Dropped(Dropped::LowReward) => "were left out, since their reward is below data.min_reward",
                Remark::CutPrompt => &format!("had their prompts cut (data.max_prompt_length={max_prompt_length})"),
                Remark::CutResponse => {
                    &format!("had their responses cut (data.max_response_length={max_response_length})")
                }
                Remark::LacksSpecialTokens => {
                    "have a dumped prompt that this model's template does not give, so it is used without special \
                     tokens"
                }
                Remark::LacksSystemPrompt => {
                    "do not get data.system_prompt, since they have a system message or are past the chat template"
                }
                Remark::Dropped(Dropped::Undesirable) => "were left out, since their `label` is false",
                Remark::DroppedReasoning => "have reasoning in earlier turns, which the chat template leaves out",
                Remark::ClosedReply => {
                    "end with the assistant's message, after which the model begins another; to have it go on with \
                     that one, set data.template_args.continue_final_message=true"
                }
            };
            console::warn(format!("{name}: {affected} of {count} rows {what}"));
        }
        if shape == Shape::Demonstrations && self.facts.with_rewards > 0 && self.preparer.data.min_reward.is_none() {
            console::warn(format!(
                "{name} has rewards, and all its rows are imitated; data.min_reward picks the good ones"
            ));
        }
        if self.is_offline && self.facts.with_rewards == 0 && shape == Shape::Prompts {
            console::note(format!(
                "{name} has responses, which are trained on, and none is sampled; data.ignore_responses=true takes its \
                 rows as prompts"
            ));
        }
    }

    pub fn count(&self) -> usize {
        self.facts.kept.len()
    }

    pub fn sources(&self) -> &[Arc<DataFile>] {
        self.store.sources()
    }

    pub fn fingerprint(&self) -> &str {
        &self.store.fingerprint
    }

    pub fn tools_fingerprint(&self) -> &str {
        &self.store.tools_fingerprint
    }

    /// In tokens. Well below the limit it is an estimate, good enough for planning memory.
    pub fn longest_prompt(&self) -> usize {
        self.facts.longest_prompt
    }

    pub fn longest_sequence(&self) -> usize {
        self.facts.longest_sequence
    }

    pub fn mean_sequence(&self) -> usize {
        self.facts.tokens.div_ceil(self.count())
    }

    pub fn rows_with_log_probs(&self) -> usize {
        self.facts.with_log_probs
    }

    pub fn rows_with_margins(&self) -> usize {
        self.facts.with_margins
    }

    /// Whether most of its demonstrations or pairs are text, and no chats.
    pub fn is_plain_text(&self) -> bool {
        2 * self.facts.plain_texts > self.count()
    }

    /// What a stored row has in common with the rest of its group.
    pub fn group(&self, index: usize) -> u64 {
        self.facts.groups[index]
    }

    /// The stored rows of each group, in the order that the groups first appear.
    pub fn groups(&self) -> Vec<Vec<u32>> {
        grouped(numbered(&self.facts.groups), 0..)
    }

    /// The rows that came of each name in the settings.
    pub fn sets(&self) -> Vec<Range<u32>> {
        let kept_before = |end: usize| self.facts.kept.partition_point(|&index| (index as usize) < end) as u32;
        let ends: Vec<u32> = [0].iter().chain(&self.store.ends).copied().map(kept_before).collect();
        ends.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    pub fn rows(&self, indices: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Result<Row>> {
        self.store.rows(indices.into_iter().map(|index| self.facts.kept[index] as usize))
    }

    /// Those that have no stored reward.
    pub fn unscored_rows(&self) -> impl Iterator<Item = Result<Row>> {
        self.rows(0..self.count()).filter(|row| !row.as_ref().is_ok_and(|row| self.is_offline && row.reward.is_some()))
    }

    /// One for each row, or two for a pair.
    pub fn examples(&self, indices: &[usize]) -> Result<Vec<Arc<Example>>> {
        let rows: Vec<Row> = self.rows(indices.iter().copied()).collect::<Result<_>>()?;
        let prepare = |(mut row, &index): (Row, &usize)| {
            self.complete(&mut row)?;
            let origin = row.origin.clone();
            let prepared = self.preparer.prepare(index, row, self.is_offline).with_context(|| origin.to_string())?;
            Ok(prepared.ok().with_context(|| format!("{origin}: the prompt is too long"))?.0)
        };
        let examples: Vec<Vec<Example>> = rows.into_par_iter().zip(indices).map(prepare).collect::<Result<_>>()?;
        Ok(examples.into_iter().flatten().map(Arc::new).collect())
    }

    /// All the examples in order, some at a time.
    pub fn chunks(&self) -> impl Iterator<Item = Result<Vec<Arc<Example>>>> {
        (0..self.count())
            .step_by(CHUNK)
            .map(|start| self.examples(&(start..self.count().min(start + CHUNK)).collect::<Vec<_>>()))
    }

    /// The most examples in one of those.
    pub fn chunk_size(&self) -> usize {
        self.count().min(CHUNK)
    }
}

impl Facts {
    fn remark(&mut self, remark: Remark, is_true: bool) {
        if is_true {
            *self.remarks.entry(remark).or_default() += 1;
        }
    }

    fn note_lengths(&mut self, prompt: usize, response: usize) {
        self.longest_prompt = self.longest_prompt.max(prompt);
        self.longest_sequence = self.longest_sequence.max(prompt + response);
        self.tokens += prompt + response;
    }

    fn add(&mut self, later: Self) {
        self.kept.extend(later.kept);
        self.groups.extend(later.groups);
        self.longest_prompt = self.longest_prompt.max(later.longest_prompt);
        self.longest_sequence = self.longest_sequence.max(later.longest_sequence);
        self.tokens += later.tokens;
        self.with_log_probs += later.with_log_probs;
        self.with_rewards += later.with_rewards;
        self.with_margins += later.with_margins;
        self.plain_texts += later.plain_texts;
        later.remarks.into_iter().for_each(|(remark, more)| *self.remarks.entry(remark).or_default() += more);
    }
}
