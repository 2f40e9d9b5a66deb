//! Reads the rollout dumps that verl writes to `trainer.rollout_data_dir`. Their columns are `input`, `output`, `gts`,
//! `score`, `step` and sometimes `uid`.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::hash::sha256;
use crate::message::Message;
use crate::record::{Record, to_text};

pub(crate) fn is_dump(record: Record, prompt_column: &str) -> Result<bool> {
    let has = |name: &str| record.has(name);
    Ok(!has(prompt_column)? && has("input")? && has("output")? && (has("score")? || has("gts")?))
}

/// Adds the columns of a stored trajectory to a record of a dump.
pub(crate) fn as_trajectory(mut fields: Map<String, Value>, prompt_column: &str) -> Result<Map<String, Value>> {
    let record = Record(&fields);
    let input =
        record.get("input")?.map(to_text).filter(|input| !input.is_empty()).context("`input` is null or empty")?;
    let group = match record.get("uid")?.map(to_text) {
        Some(uid) => group_of(&uid).to_owned(),
        None => format!("{}-{}", record.get("step")?.map(to_text).unwrap_or_default(), &sha256(&input)[..32]),
    };
    let renamed = [
        (prompt_column, json!(guess_messages(&input))),
        ("templated_prompt", input.into()),
        ("response", record.get("output")?.context("`output` is null or missing")?.clone()),
        ("ground_truth", json!(record.get("gts")?)),
        ("reward", json!(record.get_or_nan("score")?)),
        ("uid", group.into()),
    ];
    fields.extend(renamed.map(|(name, value)| (name.to_owned(), value)));
    Ok(fields)
}

/// Extracts the group from verl's `uid`, which has the form `<group>_<rollout>_<output>`.
fn group_of(uid: &str) -> &str {
    match uid.rsplitn(3, '_').collect::<Vec<_>>()[..] {
        [output, rollout, group] if output.parse::<u32>().is_ok() && rollout.parse::<u32>().is_ok() => group,
        _ => uid,
    }
}

/// Reconstructs the chat from a ChatML prompt whose special tokens were stripped, which leaves each role on a line of
/// its own. This is a guess, which `Tokenizer::encode_prompt` checks by rendering it again.
fn guess_messages(input: &str) -> Vec<Message> {
    let mut messages: Vec<Message> = Vec::new();
    for line in input.strip_suffix("assistant\n").unwrap_or_default().split_inclusive('\n') {
        let role = line.strip_suffix('\n').filter(|role| ["system", "user", "assistant"].contains(role));
        match (role, messages.last_mut()) {
            (Some(role), _) => messages.push(Message::new(role, "")),
            (None, Some(message)) => message.content += line,
            (None, None) => break,
        }
    }
    // Remove the line break that separated each message from the next.
    for message in &mut messages {
        message.content.pop();
    }
    if messages.is_empty() { vec![Message::user(input)] } else { messages }
}
