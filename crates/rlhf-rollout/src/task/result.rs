//! Reads what an agent or an environment returns: a score, and perhaps scores for turns and roles.

use anyhow::{Context, Result, bail, ensure};
use rlhf_serve::Recording;
use serde_json::Value;

/// Gives any `turn_scores` to the recording, and returns the rest of the result, which is the episode's score.
pub fn read_result(mut result: Value, recording: &Recording) -> Result<Option<Value>> {
    if let Some(fields) = result.as_object_mut()
        && let Some(turn_scores) = fields.shift_remove("turn_scores").filter(|scores| !scores.is_null())
    {
        recording.set_turn_scores(parse_turn_scores(&turn_scores)?)?;
        fields.entry("score").or_insert(0.into());
    }
    if let Some(role_scores) = result["score"].as_object() {
        for role in recording.roles() {
            let role = role
                .context("its `score` maps roles to numbers, but a request has no role; give each request a `user`")?;
            ensure!(role_scores.contains_key(&role), "its `score` has no entry for the role `{role}`");
            // Plugins get the role as a C string.
            ensure!(
                !role.is_empty() && !role.contains(char::is_control),
                "the role {role:?} is empty or has control characters"
            );
        }
    }
    Ok(Some(result).filter(|result| !result.is_null()))
}

fn parse_turn_scores(scores: &Value) -> Result<Vec<Option<f32>>> {
    let parse = |score: &Value| match score.as_f64().or(score.as_bool().map(f64::from)) {
        Some(number) if (number as f32).is_finite() => Ok(Some(number as f32)),
        _ if score.is_null() => Ok(None),
        _ => bail!("`turn_scores` holds {score}, which is not a finite number"),
    };
    scores.as_array().context("`turn_scores` must be a list, with a number for each reply")?.iter().map(parse).collect()
}
