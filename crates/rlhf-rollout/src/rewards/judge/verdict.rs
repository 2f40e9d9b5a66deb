//! Reads a judge's reply. Nothing is guessed: a judge may quote a response, and that may be written to look like a
//! verdict.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::{Captures, Regex};
use rlhf_data::flattened;
use serde_json::{Deserializer, Value};

/// Finish reasons and error codes of OpenAI, Azure and Anthropic.
const FILTERED: [&str; 4] = ["content_filter", "content_policy_violation", "invalid_prompt", "refusal"];

pub struct Verdict {
    pub score: f64,
    pub reason: Option<String>,
}

/// What the model said, from the body of a chat completion.
pub fn content(body: &str) -> Result<String> {
    let reply: Value = serde_json::from_str(body).context("it is not JSON")?;
    let choice = &reply["choices"][0];
    ensure!(choice["finish_reason"] != "length", "it was cut off; raise reward.judge.options.max_tokens");
    Ok(flattened(choice["message"].get("content").context("it has no message")?))
}

/// Whether the body of a chat completion has nothing to read, as routers and overloaded servers send.
pub fn is_empty(body: &str) -> bool {
    let Ok(reply) = serde_json::from_str::<Value>(body) else { return body.trim().is_empty() };
    let choice = &reply["choices"][0];
    let has_cause = choice["finish_reason"] == "length" || is_refusal(body);
    flattened(&choice["message"]["content"]).trim().is_empty() && !has_cause
}

/// Whether a completion or an error says that the judge, or a filter before it, would not read the response.
pub fn is_refusal(body: &str) -> bool {
    let reply: Value = serde_json::from_str(body).unwrap_or_default();
    let choice = &reply["choices"][0];
    let is_filter = |reason: &Value| FILTERED.iter().any(|known| reason == known);
    is_filter(&choice["finish_reason"])
        || is_filter(&reply["error"]["code"])
        || choice["message"]["refusal"].as_str().is_some_and(|words| !words.is_empty())
}

/// One verdict, or those for a `group` of so many, in the order of their ids. None is one that the policy has
/// `written`.
pub fn read(said: &str, written: &[&str], group: Option<usize>, max_score: f64) -> Result<Vec<Verdict>> {
    let object = own_verdict(said, written).context("it does not end with a JSON object on lines of its own")?;
    let verdict = |fields: &Value| {
        let score = number(&fields["score"]).filter(|score| (0.0..=max_score).contains(score));
        let score =
            score.with_context(|| format!("it has no `score` from 0 to {max_score} (reward.judge.max_score)"))?;
        Ok(Verdict { score, reason: fields["reason"].as_str().map(Into::into) })
    };
    let Some(count) = group else { return verdict(&object).map(|only| vec![only]) };
    let Some(all) = object["scores"].as_array().filter(|all| all.len() == count) else {
        bail!("it does not have {count} `scores`");
    };
    let of = |id: usize| all.iter().find(|fields| number(&fields["id"]) == Some(id as f64));
    (1..=count).map(|id| verdict(of(id).with_context(|| format!("it has no score with the id {id}"))?)).collect()
}

/// The object that ends the reply, or if that is a quotation, the last one before it that is none. Thinking or prose
/// may come before it, and a code fence round it.
fn own_verdict(said: &str, written: &[&str]) -> Option<Value> {
    let quoted: Vec<Value> =
        written.iter().flat_map(|text| objects(&with_valid_escapes(text), |_| true)).map(|it| it.0).collect();
    let said = with_valid_escapes(said);
    let marks = ["\n", "</think>", "```json", "```"];
    let starts_line = |before: &str| before.is_empty() || marks.iter().any(|mark| before.ends_with(mark));
    let mut found = objects(&said, |before| starts_line(before.trim_end_matches([' ', '\t'])));
    let (last, end) = found.pop()?;
    if !quoted.contains(&last) {
        return said[end..].trim().trim_end_matches("```").is_empty().then_some(last);
    }
    // A verdict that the judge only weighed while thinking is none.
    let thought = said.rfind("</think>").unwrap_or(0);
    found.into_iter().rfind(|(object, end)| *end > thought && !quoted.contains(object)).map(|(object, _)| object)
}

/// Each JSON object that `may_start` after the text before it and lies in no other, with where it ends.
fn objects(text: &str, may_start: impl Fn(&str) -> bool) -> Vec<(Value, usize)> {
    let mut found: Vec<(Value, usize)> = Vec::new();
    for (at, _) in text.match_indices('{').filter(|&(at, _)| may_start(&text[..at])) {
        let mut values = Deserializer::from_str(&text[at..]).into_iter();
        if found.last().is_none_or(|&(_, end)| end <= at)
            && let Some(Ok(object)) = values.next()
        {
            found.push((object, at + values.byte_offset()));
        }
    }
    found
}

/// Doubles each backslash that begins no escape of JSON's, as in LaTeX's `\(` and `\sqrt`.
fn with_valid_escapes(text: &str) -> String {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?"#).expect("the pattern is valid"));
    ESCAPE
        .replace_all(text, |found: &Captures| if found.get(1).is_some() { found[0].to_owned() } else { r"\\".into() })
        .into()
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}
