//! The files of verl's `trainer.rollout_data_dir`: `input`, `output`, `gts`, `score`, `step` and sometimes `uid`.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::record::{Record, text};
use crate::{Message, sha256};

pub(crate) fn is_dump(record: Record, prompt_column: &str) -> Result<bool> {
    let has = |name: &str| record.has(name);
    Ok(!has(prompt_column)? && has("input")? && has("output")? && (has("score")? || has("gts")?))
}

/// The same record under our columns' names.
pub(crate) fn as_trajectory(mut fields: Map<String, Value>, prompt_column: &str) -> Result<Map<String, Value>> {
    let record = Record(&fields);
    let input = record.get("input")?.map(text).filter(|input| !input.is_empty()).context("`input` is null or empty")?;
    let group = match record.get("uid")?.map(text) {
        Some(uid) => group_of(&uid).to_owned(),
        None => format!("{}-{}", record.get("step")?.map(text).unwrap_or_default(), &sha256(&input)[..32]),
    };
    let renamed = [
        (prompt_column, json!(messages(&input))),
        ("templated_prompt", input.into()),
        ("response", record.get("output")?.context("`output` is null or missing")?.clone()),
        ("ground_truth", json!(record.get("gts")?)),
        ("reward", json!(record.number("score")?)),
        ("uid", group.into()),
    ];
    fields.extend(renamed.map(|(name, value)| (name.to_owned(), value)));
    Ok(fields)
}

/// verl's `uid` is `<group>_<rollout>_<output>`.
fn group_of(uid: &str) -> &str {
    match uid.rsplitn(3, '_').collect::<Vec<_>>()[..] {
        [output, rollout, group] if output.parse::<u32>().is_ok() && rollout.parse::<u32>().is_ok() => group,
        _ => uid,
    }
}

/// The likely chat behind a ChatML prompt that has lost its special tokens: each role stands on a line of its own.
/// Whoever has the tokenizer can tell whether the guess is right.
fn messages(input: &str) -> Vec<Message> {
    let mut messages: Vec<Message> = Vec::new();
    for line in input.strip_suffix("assistant\n").unwrap_or_default().split_inclusive('\n') {
        let role = line.strip_suffix('\n').filter(|role| ["system", "user", "assistant"].contains(role));
        match (role, messages.last_mut()) {
            (Some(role), _) => messages.push(Message::new(role, "")),
            (None, Some(message)) => message.content += line,
            (None, None) => break,
        }
    }
    for message in &mut messages {
        message.content.pop();
    }
    if messages.is_empty() { vec![Message::user(input)] } else { messages }
}
