//! Reads a judge's reply. Nothing is guessed: a judge may quote a response, and that may be written to look like a
//! verdict.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub struct Verdict {
    pub score: f64,
    pub reason: Option<String>,
}

/// What the model said, from the body of a chat completion.
pub fn content(body: &str) -> Result<String> {
    let reply: Value = serde_json::from_str(body).context("it is not JSON")?;
    let choice = &reply["choices"][0];
    ensure!(choice["finish_reason"] != "length", "it was cut off; raise reward.judge.options.max_tokens");
    Ok(choice["message"]["content"].as_str().context("it has no message")?.into())
}

/// One verdict, or those for a `group` of so many, in the order of their ids.
pub fn read(said: &str, group: Option<usize>, max_score: f64) -> Result<Vec<Verdict>> {
    let object = closing_object(said).context("it does not end with a JSON object on lines of its own")?;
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

/// Thinking or prose may come before it, and a code fence round it.
fn closing_object(said: &str) -> Option<Value> {
    let said = said.trim_end().trim_end_matches("```");
    let marks = ["\n", "</think>", "```json", "```"];
    let mut starts = said.match_indices('{').map(|(at, _)| at).filter(|&at| {
        let before = said[..at].trim_end_matches([' ', '\t']);
        before.is_empty() || marks.iter().any(|mark| before.ends_with(mark))
    });
    starts.find_map(|at| serde_json::from_str(&said[at..]).ok())
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}
