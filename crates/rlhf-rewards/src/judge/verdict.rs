//! Parses a judge's reply. Parsing is strict, because a judge may quote a response that was written to look like a
//! verdict.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::{Captures, Regex};
use rlhf_data::content_text;
use serde_json::{Deserializer, Value};

/// The finish reasons and error codes with which OpenAI, Azure and Anthropic report filtered content.
const CONTENT_FILTER_CODES: [&str; 4] = ["content_filter", "content_policy_violation", "invalid_prompt", "refusal"];
/// A verdict starts the reply, or follows one of these.
const VERDICT_PREFIXES: [&str; 4] = ["\n", "</think>", "```json", "```"];

pub struct Verdict {
    pub score: f64,
    pub reason: Option<String>,
}

/// A JSON object within a text.
struct EmbeddedObject {
    value: Value,
    /// The byte offset just past the object.
    end: usize,
}

/// Returns the judge's message from the body of a chat completion.
pub fn message_content(body: &str) -> Result<String> {
    let completion: Value = serde_json::from_str(body).context("it is not JSON")?;
    let choice = &completion["choices"][0];
    ensure!(choice["finish_reason"] != "length", "it was cut off; raise reward.judge.options.max_tokens");
    Ok(content_text(choice["message"].get("content").context("it has no message")?))
}

/// Whether a chat completion has no content and gives no reason for that. Routers and overloaded servers send these.
pub fn is_empty(body: &str) -> bool {
    let Ok(completion) = serde_json::from_str::<Value>(body) else { return body.trim().is_empty() };
    let choice = &completion["choices"][0];
    let has_reason = choice["finish_reason"] == "length" || is_refusal(body);
    content_text(&choice["message"]["content"]).trim().is_empty() && !has_reason
}

/// Whether a completion or an error says that the judge, or a content filter in front of it, refused the request.
pub fn is_refusal(body: &str) -> bool {
    let completion: Value = serde_json::from_str(body).unwrap_or_default();
    let choice = &completion["choices"][0];
    let is_filter_code = |code: &Value| CONTENT_FILTER_CODES.iter().any(|known| code == known);
    is_filter_code(&choice["finish_reason"])
        || is_filter_code(&completion["error"]["code"])
        || choice["message"]["refusal"].as_str().is_some_and(|text| !text.is_empty())
}

/// Parses one verdict, or with `group_size` one for each response in the order of their ids. A JSON object that also
/// appears in `policy_texts` is never taken as the verdict.
pub fn parse(reply: &str, policy_texts: &[&str], group_size: Option<usize>, max_score: f64) -> Result<Vec<Verdict>> {
    let object = find_verdict(reply, policy_texts).context("it does not end with a JSON object on lines of its own")?;
    let Some(group_size) = group_size else {
        return Ok(vec![parse_verdict(&object, max_score)?]);
    };
    let entries = match object["scores"].as_array() {
        Some(entries) if entries.len() == group_size => entries,
        _ => bail!("it does not have {group_size} `scores`"),
    };
    let mut verdicts = Vec::new();
    for id in 1..=group_size {
        let entry = entries.iter().find(|entry| as_number(&entry["id"]) == Some(id as f64));
        let entry = entry.with_context(|| format!("it has no score with the id {id}"))?;
        verdicts.push(parse_verdict(entry, max_score)?);
    }
    Ok(verdicts)
}

fn parse_verdict(object: &Value, max_score: f64) -> Result<Verdict> {
    match as_number(&object["score"]) {
        Some(score) if (0.0..=max_score).contains(&score) => {
            Ok(Verdict { score, reason: object["reason"].as_str().map(Into::into) })
        }
        _ => bail!("it has no `score` from 0 to {max_score} (reward.judge.max_score)"),
    }
}

/// Returns the JSON object that ends the reply. Reasoning or prose may come before it, and a code fence may surround
/// it. If that object only quotes the policy, returns the last earlier one that does not.
fn find_verdict(reply: &str, policy_texts: &[&str]) -> Option<Value> {
    let mut policy_objects = Vec::new();
    for text in policy_texts {
        let objects = embedded_objects(&fix_escapes(text), |_| true);
        policy_objects.extend(objects.into_iter().map(|object| object.value));
    }
    let is_quotation = |object: &EmbeddedObject| policy_objects.contains(&object.value);

    let reply = fix_escapes(reply);
    let mut candidates = embedded_objects(&reply, may_precede_verdict);
    let last = candidates.pop()?;
    if !is_quotation(&last) {
        let ends_reply = reply[last.end..].trim().trim_end_matches("```").is_empty();
        return ends_reply.then_some(last.value);
    }
    // An object within the judge's reasoning is only a draft.
    let reasoning_end = reply.rfind("</think>").unwrap_or(0);
    let verdict = candidates.into_iter().rfind(|object| object.end > reasoning_end && !is_quotation(object))?;
    Some(verdict.value)
}

fn may_precede_verdict(text: &str) -> bool {
    let text = text.trim_end_matches([' ', '\t']);
    text.is_empty() || VERDICT_PREFIXES.iter().any(|prefix| text.ends_with(prefix))
}

/// Finds the outermost JSON objects in `text`. `may_precede` gets the text before a `{`, and says whether to try it.
fn embedded_objects(text: &str, may_precede: impl Fn(&str) -> bool) -> Vec<EmbeddedObject> {
    let mut objects: Vec<EmbeddedObject> = Vec::new();
    for (start, _) in text.match_indices('{') {
        let is_nested = objects.last().is_some_and(|previous| start < previous.end);
        if is_nested || !may_precede(&text[..start]) {
            continue;
        }
        let mut values = Deserializer::from_str(&text[start..]).into_iter();
        if let Some(Ok(value)) = values.next() {
            objects.push(EmbeddedObject { value, end: start + values.byte_offset() });
        }
    }
    objects
}

/// Doubles each backslash that does not start a valid JSON escape, as in LaTeX's `\(` and `\sqrt`.
fn fix_escapes(text: &str) -> String {
    static BACKSLASH: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?"#).expect("the pattern is valid"));
    let fix = |found: &Captures| {
        let is_valid_escape = found.get(1).is_some();
        if is_valid_escape { found[0].to_owned() } else { r"\\".into() }
    };
    BACKSLASH.replace_all(text, fix).into()
}

/// Reads a number, or a string that holds one.
fn as_number(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(text) => text.trim().parse().ok(),
        None => value.as_f64(),
    }
}
