//! A model behind OpenAI's API that scores responses by a rubric, each alone or a group side by side.

mod request;
mod verdict;

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{Episode, Tokenizer, grouped, numbered, read_text};
use rlhf_settings::{JudgeMode, Reward, RewardJudge};
use serde_json::{Map, Value, json};

use super::http::{Rejected, Service};
use super::sheet::{Scored, Sheet, note};

const KEY: &str = "RLHF_JUDGE_API_KEY";
const PATH: &str = "/chat/completions";
/// Of a request's fields, those that the judge's reply could not be read without.
const OURS: [&str; 4] = ["model", "messages", "stream", "n"];

pub struct Judge {
    service: Service,
    /// A request, but for its messages.
    fields: Map<String, Value>,
    /// Whether requests ask for temperature 0. They do unless the user says, or the judge has refused it, as reasoning
    /// models do.
    is_greedy: AtomicBool,
    instructions: String,
    max_score: f64,
    pub compares_groups: bool,
    /// Requests at once, over all ranks.
    pub concurrency: usize,
    pub rubric_file: Option<PathBuf>,
}

impl Judge {
    pub fn new(Reward { judge, timeout, .. }: &Reward) -> Result<Option<Self>> {
        let RewardJudge { url, model, rubric, rubric_file, max_score, key_env, options, .. } = judge;
        let Some(url) = url else {
            let is_meant = model.is_some() || rubric.is_some() || rubric_file.is_some();
            ensure!(!is_meant, "the judge has no address; set reward.judge.url, as in http://localhost:8000/v1");
            return Ok(None);
        };
        let rubric = match (rubric, rubric_file) {
            (Some(text), None) => text.clone(),
            (None, Some(file)) => {
                read_text(file).with_context(|| format!("cannot read {} (reward.judge.rubric_file)", file.display()))?
            }
            _ => bail!("a judge needs a rubric; set one of reward.judge.rubric and reward.judge.rubric_file"),
        };
        ensure!(!rubric.trim().is_empty(), "the judge's rubric is empty; say what a good response is");
        // It is not quoted, since it may be the key itself.
        ensure!(
            key_env.as_ref().is_none_or(|name| std::env::var(name).is_ok_and(|key| !key.is_empty())),
            "reward.judge.key_env must be the name of an environment variable that is set, and holds the key"
        );
        if let Some(name) = OURS.into_iter().find(|name| options.contains_key(*name)) {
            bail!("reward.judge.options.{name} is rlhf's to set; leave it out");
        }
        let model = model.as_deref().context("the judge has no model; set reward.judge.model to its name there")?;
        let mut fields = Map::from_iter([("model".into(), model.into())]);
        fields.extend(options.clone());
        fields.retain(|_, value| !value.is_null());

        let mut service =
            Service::new(url, "reward.judge.url", key_env.as_deref().unwrap_or(KEY), judge.retries, *timeout)?;
        let base = service.url.path().trim_end_matches('/').trim_end_matches(PATH).to_owned();
        service.url.set_path(&(base + PATH));
        let compares_groups = judge.mode == JudgeMode::Group;
        Ok(Some(Self {
            service,
            fields,
            is_greedy: (!options.contains_key("temperature")).into(),
            instructions: request::instructions(rubric.trim(), *max_score, compares_groups),
            max_score: *max_score,
            compares_groups,
            concurrency: judge.concurrency.min(1024),
            rubric_file: rubric_file.clone(),
        }))
    }

    /// `ranks` are asking at the same time.
    pub fn score(&self, batch: &[&Episode], ranks: usize, tokenizer: &Tokenizer, sheet: &Sheet) -> Result<()> {
        let requests: Vec<Vec<usize>> = match self.compares_groups {
            true => grouped(numbered(batch.iter().map(|episode| episode.group)), 0..),
            false => (0..batch.len()).map(|at| vec![at]).collect(),
        };
        sheet.share_out(&mut vec![(); self.concurrency / ranks], requests.len(), |(), request| {
            let members: Vec<&Episode> = requests[request].iter().map(|&at| batch[at]).collect();
            let failure = format!("the judge at {} failed", self.service.url);
            sheet.record_all(&requests[request], self.ask(&members, tokenizer), &failure);
        })
    }

    fn post(&self, body: Map<String, Value>) -> Result<String> {
        let mut body = Value::Object(body);
        if self.is_greedy.load(Ordering::Relaxed) {
            body["temperature"] = 0.into();
            let outcome = self.service.post(&body, verdict::is_empty);
            let rejected = outcome.as_ref().err().and_then(|error| error.downcast_ref::<Rejected>());
            if !rejected.is_some_and(|it| it.status.is_client_error() && it.body.contains("temperature")) {
                return outcome;
            }
            self.is_greedy.store(false, Ordering::Relaxed);
            body.as_object_mut().map(|fields| fields.remove("temperature"));
        }
        self.service.post(&body, verdict::is_empty)
    }

    fn ask(&self, members: &[&Episode], tokenizer: &Tokenizer) -> Result<Vec<Result<Scored>>> {
        let mut body = self.fields.clone();
        let case = request::case(members, self.compares_groups, tokenizer)?;
        let messages = json!([{"role": "system", "content": self.instructions}, {"role": "user", "content": case}]);
        body.insert("messages".into(), messages);
        let text = match self.post(body) {
            Err(error) => match error.downcast_ref::<Rejected>() {
                Some(rejected) if verdict::is_refusal(&rejected.body) => rejected.body.clone(),
                _ => return Err(error),
            },
            Ok(text) => text,
        };
        if verdict::is_refusal(&text) {
            // As a failure it would be left out, and a response could escape a low score by being unreadable.
            let refused =
                || Ok(Scored { notes: vec![note("reason", "The judge refused to read it.")], ..Scored::default() });
            return Ok(members.iter().map(|_| refused()).collect());
        }
        let unread = |text: &str| format!("its reply cannot be read ({})", self.service.shown(text));
        let said = verdict::content(&text).with_context(|| unread(&text))?;
        let written = Vec::from_iter(
            members.iter().flat_map(|episode| episode.earlier.iter().chain([*episode])).map(|it| &*it.text),
        );
        let verdicts = verdict::read(&said, &written, self.compares_groups.then_some(members.len()), self.max_score);
        let scored = |verdict: verdict::Verdict| {
            let notes = Vec::from_iter(verdict.reason.map(|why| note("reason", &self.service.without_token(&why))));
            Ok(Scored { score: verdict.score / self.max_score, notes, ..Scored::default() })
        };
        Ok(verdicts.with_context(|| unread(&said))?.into_iter().map(scored).collect())
    }
}

impl fmt::Display for Judge {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let model = &self.fields["model"];
        let url = &self.service.url;
        let unit = if self.compares_groups { "a group side by side" } else { "each response alone" };
        write!(f, "{model} at {url}, on {unit}, with up to {} requests at once", self.concurrency)
    }
}
