//! Scores responses with each reward that is named, and adds the scores up by weight. With none named, a row's
//! `data_source` picks a plugin.

mod arguments;
mod endpoint;
mod failures;
mod function;
mod http;
mod judge;
mod learned;
mod native;
mod shaping;
mod sheet;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Error, Result, bail, ensure};
use rlhf_data::{Conversation, Episode, Row, Tokenizer, group_numbers};
use rlhf_dist::Group;
use rlhf_host::{Instance, Registry, suggestion};
use rlhf_settings::Reward;
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;

pub use self::endpoint::Endpoint;
pub use self::failures::Round;
pub(crate) use self::function::split as split_function;
pub use self::function::{Function, locate as locate_function};
pub use self::judge::Judge;
pub use self::learned::Learned;
pub use self::native::Native;
use self::sheet::{Scored, Sheet};

const NO_SCORE: &str = "the agent or environment gave no score, and the run has no reward of its own; return a \
    score, or name a reward";

const NONE_APPLIES: &str = "every reward function gave None for it; have one of them give a score";

pub struct Rewards {
    /// The ranks that share the scoring.
    world: Group,
    parts: Vec<Part>,
    pub shapers: Vec<Instance>,
}

struct Part {
    /// As `reward.weights` and the metrics call it.
    name: String,
    weight: f64,
    scorer: Scorer,
}

pub enum Scorer {
    Native(Native),
    Function(Function),
    Learned(Box<Learned>),
    Endpoint(Endpoint),
    Judge(Judge),
    /// The agent or the environment, which has scored the episode as it played.
    Task,
}

impl Rewards {
    pub fn new(world: Group) -> Self {
        Self { world, parts: Vec::new(), shapers: Vec::new() }
    }

    /// A second use of one plugin is called `NAME_2`.
    pub fn add(&mut self, name: &str, scorer: Scorer) {
        let mut names = [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
        let name = names.find(|name| self.parts.iter().all(|part| part.name != *name)).unwrap_or_default();
        self.parts.push(Part { name, weight: 1.0, scorer });
    }

    pub fn weigh(&mut self, settings: &Reward) -> Result<()> {
        let names: Vec<String> = self.parts.iter().map(|part| part.name.clone()).collect();
        for (name, weight) in &settings.weights {
            let Some(part) = self.parts.iter_mut().find(|part| part.name == *name) else {
                let hint = suggestion(name, names.iter().map(String::as_str));
                bail!("reward.weights.{name} names no reward of this run, which has {}{hint}", names.join(", "));
            };
            let number = weight.as_f64().or_else(|| weight.as_str()?.parse().ok()).filter(|number| number.is_finite());
            part.weight =
                number.with_context(|| format!("reward.weights.{name} is {weight}; it must be a finite number"))?;
        }
        Ok(())
    }

    /// Checks that each of these rows can be scored.
    pub fn admit(&mut self, rows: impl Iterator<Item = Result<Row>>, registry: &Registry) -> Result<()> {
        let reads_rows = natives(&mut self.parts).next().is_some() || self.functions().any(|it| it.reads_columns());
        for row in rows.take_while(|_| reads_rows) {
            let row = row?;
            self.functions().for_each(|function| function.admit(&row));
            let admitted = natives(&mut self.parts).try_for_each(|native| native.admit(&row, registry));
            admitted.with_context(|| row.origin.to_string())?;
        }
        self.functions().try_for_each(|function| function.check_columns())
    }

    pub fn functions(&mut self) -> impl Iterator<Item = &mut Function> {
        let parts = self.parts.iter_mut();
        parts.filter_map(|part| if let Scorer::Function(function) = &mut part.scorer { Some(function) } else { None })
    }

    /// With the names of their slots.
    pub fn plugins(&mut self) -> impl Iterator<Item = (&'static str, &mut Instance)> {
        let rewards = natives(&mut self.parts).flat_map(|native| &mut native.instances).map(|each| ("reward", each));
        rewards.chain(self.shapers.iter_mut().map(|each| ("shaper", each)))
    }

    pub fn learned(&self) -> Option<&Learned> {
        self.parts
            .iter()
            .find_map(|part| if let Scorer::Learned(learned) = &part.scorer { Some(&**learned) } else { None })
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// The users' files that rewards were read from, each with what to call it.
    pub fn files(&self) -> Vec<(String, &Path)> {
        let mut files = Vec::new();
        for Part { name, scorer, .. } in &self.parts {
            match scorer {
                Scorer::Function(function) => {
                    let label =
                        if name == "function" { "the reward function".into() } else { format!("the reward `{name}`") };
                    files.extend(function.file().map(|file| (label, file)));
                    files.extend(function.modules().iter().map(|file| (module_label(file), &**file)));
                }
                Scorer::Judge(judge) => files.extend(judge.rubric_file.as_deref().map(|it| ("the rubric".into(), it))),
                _ => {}
            }
        }
        files
    }

    /// A line for each reward that is no plugin, and one for the sum if there is more to it than one reward.
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for Part { name, scorer, .. } in &self.parts {
            match scorer {
                Scorer::Native(_) | Scorer::Task => {}
                Scorer::Function(function) => lines.push(format!("reward {name}: {function}")),
                Scorer::Learned(learned) => lines.push(format!("reward {name}: {learned}")),
                Scorer::Endpoint(endpoint) => lines.push(format!("reward {name}: {endpoint}")),
                Scorer::Judge(judge) => lines.push(format!("reward {name}: {judge}")),
            }
        }
        let is_agents = self.parts.iter().any(|part| matches!(part.scorer, Scorer::Task) && part.name == "agent");
        if is_agents && self.parts.len() > 1 {
            lines.push("score: the agent's, or where it gives none, the other rewards'".into());
        } else if self.parts.len() > 1 || self.parts.iter().any(|part| part.weight != 1.0) {
            let terms: Vec<String> = self.parts.iter().map(|part| format!("{} × {}", part.weight, part.name)).collect();
            lines.push(format!("score: {}", terms.join(" + ")));
        }
        lines
    }

    /// Scores a part of a round, which decides what becomes of the episodes for which a reward failed. A stored
    /// reward is used as it is. Gives each reward's mean and its details' means.
    pub fn score(&mut self, batch: &mut Vec<Episode>, tokenizer: &Tokenizer, round: &mut Round) -> Result<Metrics> {
        let mut columns = BTreeMap::<String, Vec<f64>>::new();
        let mut failures = BTreeMap::new();
        batch.iter_mut().for_each(|episode| episode.score.value = episode.example.row.reward.unwrap_or(0.0));
        let unscored: Vec<usize> = (0..batch.len()).filter(|&at| batch[at].example.row.reward.is_none()).collect();
        let applying = |episode| self.parts.iter().filter(|part| part.scorer.applies_to(episode)).count();
        let counts: Vec<usize> = batch.iter().map(applying).collect();
        for (at, Episode { example, conversation, truncated, .. }) in batch.iter().enumerate() {
            let unscored = || (counts[at] == 0 && !truncated).then(|| NO_SCORE.into());
            let failure = conversation.as_ref().and_then(|it| it.failure.clone().or_else(unscored));
            failures.extend(failure.map(|failure| (at, format!("{}: {failure}", example.row.origin))));
        }
        round.report_calls(batch);
        round.check(&failures, batch)?;
        let mut metrics =
            Conversation::describe(&Vec::from_iter(batch.iter().filter_map(|it| it.conversation.as_deref())));

        let mut waivers = vec![0; batch.len()];
        for part in &mut self.parts {
            let is_wanted = |at: &usize| !failures.contains_key(at) && part.scorer.applies_to(&batch[*at]);
            let wanted: Vec<usize> = unscored.iter().copied().filter(is_wanted).collect();
            let allowed = round.allowed(batch.len()) - failures.len();
            for (at, outcome) in part.scorer.score(batch, wanted, [allowed, round.steps], tokenizer, self.world)? {
                if outcome.as_ref().is_ok_and(|scored| scored.is_waived) {
                    waivers[at] += 1;
                    let is_last = waivers[at] == counts[at];
                    failures.extend(is_last.then(|| (at, format!("{}: {NONE_APPLIES}", batch[at].example.row.origin))));
                    continue;
                }
                let added = outcome
                    .map_err(Error::msg)
                    .and_then(|scored| part.add_to(&mut batch[at], scored, counts[at] > 1, &mut columns));
                failures.extend(added.err().map(|error| (at, format!("{}: {error:#}", batch[at].example.row.origin))));
            }
            round.check(&failures, batch)?;
        }

        // An episode that ran out of turns or tokens before its task could score it counts against the model.
        let is_sound = |at: &usize| !failures.contains_key(at);
        let lowest = (0..batch.len()).filter(is_sound).map(|at| batch[at].score.value).fold(0.0, f64::min);
        for at in unscored.into_iter().filter(|at| counts[*at] == 0 && is_sound(at)) {
            batch[at].score.value = lowest;
        }
        round.settle(batch, &failures);
        columns.into_iter().for_each(|(name, values)| metrics.set(format!("reward/{name}"), mean(&values)));

        Ok(metrics)
    }
}

impl Scorer {
    fn applies_to(&self, episode: &Episode) -> bool {
        let conversation = episode.conversation.as_deref();
        match self {
            Self::Task => conversation.is_some_and(|it| it.score.is_some()),
            _ => conversation.is_none_or(|it| !it.is_score_whole),
        }
    }

    /// That can share its work.
    fn most_ranks(&mut self) -> Result<usize> {
        Ok(match self {
            // The first rank's state is the one that is saved, so it must see every response.
            Self::Native(native) => {
                if native.has_state()? {
                    1
                } else {
                    usize::MAX
                }
            }
            Self::Function(function) if function.takes_batches() => 1,
            Self::Judge(judge) => judge.concurrency,
            _ => usize::MAX,
        })
    }

    /// Shares the episodes at `wanted` among the ranks, and gives all their outcomes in order. Some are missing
    /// only if more than `allowed` have failed. The weights that responded had taken `steps` steps.
    fn score(
        &mut self,
        batch: &[Episode],
        mut wanted: Vec<usize>,
        [allowed, steps]: [usize; 2],
        tokenizer: &Tokenizer,
        world: Group,
    ) -> Result<Vec<(usize, Result<Scored, String>)>> {
        let world = if let Self::Learned(learned) = self { learned.workers().unwrap_or(world) } else { world };
        let ranks = world.lead(|| self.most_ranks())?.min(world.size());
        let groups = matches!(self, Self::Judge(judge) if judge.compares_groups).then(|| group_numbers(batch));
        wanted.retain(|&at| groups.as_ref().map_or(at, |groups| groups[at] as usize) % ranks == world.rank());
        let members: Vec<&Episode> = wanted.iter().map(|&at| &batch[at]).collect();
        let sheet = Sheet::new(members.len(), allowed);
        match self {
            Self::Native(native) => {
                // If it hangs on one rank, all must fail alike, since saving takes them all.
                let failure = native.score(&members, tokenizer, &sheet).err().map(|error| format!("{error:#}"));
                if let Some(failure) = world.exchange(failure)?.into_iter().flatten().next() {
                    bail!(failure);
                }
            }
            Self::Function(function) => function.score(&members, steps, tokenizer, &sheet)?,
            Self::Learned(learned) => learned.score(&members, tokenizer, &sheet)?,
            Self::Endpoint(endpoint) => endpoint.score(&members, &sheet)?,
            Self::Judge(judge) => judge.score(&members, ranks, tokenizer, &sheet)?,
            Self::Task => {
                let given = members.iter().filter_map(|episode| episode.conversation.as_ref()?.score.as_ref());
                given.enumerate().for_each(|(at, score)| sheet.record(at, Scored::from_json(score)));
            }
        }
        let own = wanted
            .into_iter()
            .zip(sheet.finish())
            .filter_map(|(at, outcome)| Some((at, outcome?.map_err(|error| format!("{error:#}")))));
        let mut all: Vec<_> = world.exchange(own.collect::<Vec<_>>())?.into_iter().flatten().collect();
        all.sort_by_key(|(at, _)| *at);
        Ok(all)
    }
}

impl Part {
    fn add_to(
        &self,
        episode: &mut Episode,
        scored: Scored,
        is_sum: bool,
        columns: &mut BTreeMap<String, Vec<f64>>,
    ) -> Result<()> {
        let name = match &self.scorer {
            Scorer::Native(native) => native.source_plugin(&episode.example.row).unwrap_or(&self.name),
            _ => &self.name,
        };
        episode.score.value += self.weight * scored.score;
        // Rewards are kept as float32.
        ensure!(
            (episode.score.value as f32).is_finite(),
            "the reward `{name}` gave {}; a score must be finite, and not NaN",
            scored.score
        );
        columns.entry(name.into()).or_default().push(scored.score);
        for (detail, value) in &scored.details {
            columns.entry(format!("{name}/{detail}")).or_default().push(*value);
            let is_taken = episode.score.details.iter().any(|(known, _)| known == detail);
            episode.score.details.add(&if is_taken { format!("{name}_{detail}") } else { detail.clone() }, *value);
        }
        // As in verl, a rule's bare score also counts as accuracy.
        let is_bare = scored.details.is_empty() && !matches!(self.scorer, Scorer::Learned(_) | Scorer::Judge(_));
        episode.score.bare = (is_bare && !is_sum).then_some(scored.score);
        if is_sum {
            episode.score.details.add(name, scored.score);
        }
        episode.score.notes.extend(scored.notes.into_iter().map(|(note, text)| (format!("{name}/{note}"), text)));
        episode.score.answer = episode.score.answer.take().or(scored.answer);
        Ok(())
    }
}

/// With its folder, since many are called `__init__.py`.
pub fn module_label(file: &Path) -> String {
    let folder = file.parent().and_then(Path::file_name).filter(|_| file.ends_with("__init__.py"));
    format!("the module {}", Path::new(folder.unwrap_or_default()).join(file.file_name().unwrap_or_default()).display())
}

fn natives(parts: &mut [Part]) -> impl Iterator<Item = &mut Native> {
    parts.iter_mut().filter_map(|part| if let Scorer::Native(native) = &mut part.scorer { Some(native) } else { None })
}
