//! An LLM judge behind an OpenAI-compatible API. It scores responses by a rubric, either one at a time or a group side
//! by side.

mod prompt;
mod verdict;

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Error, Result, bail, ensure};
use rlhf_data::{Episode, Tokenizer, dense_ids, read_text, split_by_id};
use rlhf_settings::{JudgeMode, Reward, RewardJudge};
use serde_json::{Map, Value, json};

use crate::http::{JsonClient, MAX_CONCURRENT_REQUESTS, StatusError};
use crate::outcomes::{Outcomes, RewardOutput, note};

const KEY_VARIABLE: &str = "RLHF_JUDGE_API_KEY";
const ROUTE: &str = "/chat/completions";
/// `reward.judge.options` may not set these request fields, because reading the reply depends on them.
const RESERVED_FIELDS: [&str; 4] = ["model", "messages", "stream", "n"];

pub struct Judge {
    client: JsonClient,
    /// The fields of every request, apart from its messages.
    request_fields: Map<String, Value>,
    /// Whether requests ask for temperature 0. They do unless the user sets a temperature, or the judge has rejected
    /// the parameter, as reasoning models do.
    is_greedy: AtomicBool,
    system_prompt: String,
    max_score: f64,
    pub(crate) compares_groups: bool,
    /// The maximum number of concurrent requests, over all ranks.
    pub(crate) concurrency: usize,
    pub(crate) rubric_file: Option<PathBuf>,
}

impl Judge {
    /// Returns `None` if the settings name no judge.
    pub fn new(settings: &Reward) -> Result<Option<Self>> {
        let judge = &settings.judge;
        let Some(url) = &judge.url else {
            let is_partly_configured = judge.model.is_some() || judge.rubric.is_some() || judge.rubric_file.is_some();
            ensure!(
                !is_partly_configured,
                "the judge has no address; set reward.judge.url, as in http://localhost:8000/v1"
            );
            return Ok(None);
        };
        let rubric = read_rubric(judge)?;
        // The message does not quote the setting, since the user may have put the key itself there.
        ensure!(
            judge.key_env.as_ref().is_none_or(|name| std::env::var(name).is_ok_and(|key| !key.is_empty())),
            "reward.judge.key_env must be the name of an environment variable that is set, and holds the key"
        );
        let request_fields = request_fields(judge)?;

        let key_variable = judge.key_env.as_deref().unwrap_or(KEY_VARIABLE);
        let mut client = JsonClient::new(url, "reward.judge.url", key_variable, judge.retries, settings.timeout)?;
        let base_path = client.url.path().trim_end_matches('/').trim_end_matches(ROUTE).to_owned();
        client.url.set_path(&(base_path + ROUTE));
        let compares_groups = judge.mode == JudgeMode::Group;
        Ok(Some(Self {
            client,
            request_fields,
            is_greedy: AtomicBool::new(!judge.options.contains_key("temperature")),
            system_prompt: prompt::system_message(rubric.trim(), judge.max_score, compares_groups),
            max_score: judge.max_score,
            compares_groups,
            concurrency: judge.concurrency.min(MAX_CONCURRENT_REQUESTS),
            rubric_file: judge.rubric_file.clone(),
        }))
    }

    /// `rank_count` is the number of ranks that share the limit on concurrent requests.
    pub(crate) fn score(
        &self,
        episodes: &[&Episode],
        rank_count: usize,
        tokenizer: &Tokenizer,
        outcomes: &Outcomes,
    ) -> Result<()> {
        let requests: Vec<Vec<usize>> = if self.compares_groups {
            split_by_id(dense_ids(episodes.iter().map(|episode| episode.group)), 0..)
        } else {
            (0..episodes.len()).map(|index| vec![index]).collect()
        };
        let error_context = format!("the judge at {} failed", self.client.url);
        outcomes.run_jobs(&mut vec![(); self.concurrency / rank_count], requests.len(), |(), request| {
            let members: Vec<&Episode> = requests[request].iter().map(|&index| episodes[index]).collect();
            outcomes.record_call(&requests[request], self.request_scores(&members, tokenizer), &error_context);
        })
    }

    /// Posts a chat completion request, and returns the body of the reply.
    fn post(&self, messages: Value) -> Result<String> {
        let mut request = Value::Object(self.request_fields.clone());
        request["messages"] = messages;
        if self.is_greedy.load(Ordering::Relaxed) {
            let mut greedy_request = request.clone();
            greedy_request["temperature"] = 0.into();
            match self.client.post(&greedy_request, verdict::is_empty) {
                Err(error) if rejects_temperature(&error) => self.is_greedy.store(false, Ordering::Relaxed),
                result => return result,
            }
        }
        self.client.post(&request, verdict::is_empty)
    }

    /// Scores responses to one prompt with one request.
    fn request_scores(&self, episodes: &[&Episode], tokenizer: &Tokenizer) -> Result<Vec<Result<RewardOutput>>> {
        let user_message = prompt::user_message(episodes, self.compares_groups, tokenizer)?;
        let messages =
            json!([{"role": "system", "content": self.system_prompt}, {"role": "user", "content": user_message}]);
        let body = match self.post(messages) {
            Ok(body) => body,
            Err(error) => match error.downcast_ref::<StatusError>() {
                Some(rejection) if verdict::is_refusal(&rejection.body) => rejection.body.clone(),
                _ => return Err(error),
            },
        };
        if verdict::is_refusal(&body) {
            // A refusal scores 0. As a failure it would be dropped, and the policy could avoid a low score by provoking
            // one.
            let refused = || RewardOutput {
                notes: vec![note("reason", "The judge refused to read it.")],
                ..RewardOutput::default()
            };
            return Ok(episodes.iter().map(|_| Ok(refused())).collect());
        }

        let unreadable = |text: &str| format!("its reply cannot be read ({})", self.client.excerpt(text));
        let reply = verdict::message_content(&body).with_context(|| unreadable(&body))?;
        let sequences = episodes.iter().flat_map(|episode| episode.earlier_sequences.iter().chain([*episode]));
        let policy_texts: Vec<&str> = sequences.map(|sequence| sequence.text.as_str()).collect();
        let group_size = self.compares_groups.then_some(episodes.len());
        let verdicts =
            verdict::parse(&reply, &policy_texts, group_size, self.max_score).with_context(|| unreadable(&reply))?;

        let mut outputs = Vec::new();
        for verdict in verdicts {
            let mut output = RewardOutput { score: verdict.score / self.max_score, ..RewardOutput::default() };
            if let Some(reason) = verdict.reason {
                output.notes.push(note("reason", &self.client.redact(&reason)));
            }
            outputs.push(Ok(output));
        }
        Ok(outputs)
    }
}

fn read_rubric(settings: &RewardJudge) -> Result<String> {
    let rubric = match (&settings.rubric, &settings.rubric_file) {
        (Some(text), None) => text.clone(),
        (None, Some(file)) => {
            read_text(file).with_context(|| format!("cannot read {} (reward.judge.rubric_file)", file.display()))?
        }
        _ => bail!("a judge needs a rubric; set one of reward.judge.rubric and reward.judge.rubric_file"),
    };
    ensure!(!rubric.trim().is_empty(), "the judge's rubric is empty; say what a good response is");
    Ok(rubric)
}

fn request_fields(settings: &RewardJudge) -> Result<Map<String, Value>> {
    for name in RESERVED_FIELDS {
        ensure!(!settings.options.contains_key(name), "reward.judge.options.{name} is set by rlhf; leave it out");
    }
    let model = settings
        .model
        .as_deref()
        .context("the judge has no model; set reward.judge.model to the model's name on that server")?;
    let mut fields = Map::from_iter([("model".into(), model.into())]);
    fields.extend(settings.options.clone());
    fields.retain(|_, value| !value.is_null());
    Ok(fields)
}

fn rejects_temperature(error: &Error) -> bool {
    let rejection = error.downcast_ref::<StatusError>();
    rejection.is_some_and(|rejection| rejection.status.is_client_error() && rejection.body.contains("temperature"))
}

impl fmt::Display for Judge {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let model = &self.request_fields["model"];
        let url = &self.client.url;
        let unit = if self.compares_groups { "a group side by side" } else { "each response alone" };
        write!(f, "{model} at {url}, on {unit}, with up to {} concurrent requests", self.concurrency)
    }
}
