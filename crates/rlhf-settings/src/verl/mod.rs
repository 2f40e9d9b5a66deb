//! verl's keys. Each one sets a setting, is listed as not applying, or is refused because its feature is unsupported.

mod switches;
mod tables;

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use serde_json::Value;

pub(crate) use self::switches::{Engine, Resume, Switches};
use self::tables::{ALIASES, LEARNING, LOW_PRIORITY};
pub(crate) use self::tables::{NOT_APPLYING, UNSUPPORTED};
use crate::syntax::typed;
use crate::value::text;

/// Expands the tables' abbreviation `A.`
fn expand(key: &str) -> String {
    key.strip_prefix("A.").map_or(key.into(), |rest| format!("actor_rollout_ref.{rest}"))
}

/// Returns every pair of a verl key and the key of ours that it sets.
pub fn aliases() -> impl Iterator<Item = (String, String)> {
    PAIRS.iter().cloned()
}

static PAIRS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let learning = [("A.actor", "actor"), ("critic", "critic")].into_iter().flat_map(|(theirs, ours)| {
        LEARNING.iter().map(move |(their_key, our_key)| (format!("{theirs}.{their_key}"), format!("{ours}.{our_key}")))
    });
    let all = ALIASES.iter().map(|(theirs, ours)| (theirs.to_string(), ours.to_string())).chain(learning);
    all.filter(|(theirs, ours)| theirs != ours).map(|(theirs, ours)| (expand(&theirs), ours)).collect()
});

/// Returns the keys of ours that a verl key sets. The list is empty for any other key.
pub(crate) fn translate(key: &str) -> Vec<String> {
    let exact: Vec<String> = PAIRS.iter().filter(|(theirs, _)| theirs == key).map(|(_, ours)| ours.clone()).collect();
    let by_pattern =
        |(theirs, ours): &(String, String)| Some(ours.replace('*', key.strip_prefix(theirs.strip_suffix('*')?)?));
    if exact.is_empty() { PAIRS.iter().filter_map(by_pattern).collect() } else { exact }
}

/// Whether a newer or more specific key overrides this one, even if that key comes first.
pub(crate) fn is_low_priority(key: &str) -> bool {
    LOW_PRIORITY.split_whitespace().any(|pattern| matches(&expand(pattern), key))
}

/// For a key that has no setting here, returns why it can be ignored, or `None` if it is not one of verl's. Fails if
/// its value asks for an unsupported feature.
pub(crate) fn why_no_effect(key: &str, value: &Value) -> Result<Option<String>> {
    for (feature, entries) in UNSUPPORTED {
        let harmless = entries.split_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, "null")));
        let harmless: Vec<&str> =
            harmless.filter(|(pattern, _)| matches(&expand(pattern), key)).map(|(_, value)| value).collect();
        if !harmless.is_empty() {
            let is_given = |spelt: &&str| {
                *spelt == "*"
                    || spelt.eq_ignore_ascii_case(&text(value))
                    || typed(value).as_f64().is_some_and(|number| spelt.parse() == Ok(number))
            };
            ensure!(
                value.is_null() || harmless.iter().any(is_given),
                "{key}={} would change what is learned or saved, and rlhf does not support {feature}; leave the key \
                 out",
                text(value)
            );
            return Ok(Some("they ask for nothing that rlhf lacks".into()));
        }
    }
    let covers = |keys: &str| keys.split_whitespace().any(|pattern| matches(&expand(pattern), key));
    Ok(NOT_APPLYING.iter().find(|(_, keys)| covers(keys)).map(|(why, _)| why.to_string()))
}

/// `*` in the pattern stands for any text.
fn matches(pattern: &str, key: &str) -> bool {
    let Some((start, more)) = pattern.split_once('*') else { return pattern == key };
    key.strip_prefix(start)
        .is_some_and(|rest| (0..=rest.len()).any(|skip| rest.get(skip..).is_some_and(|end| matches(more, end))))
}

/// Returns our spelling of a key, which may be ours already.
pub fn our_key(key: &str) -> String {
    translate(key).pop().unwrap_or_else(|| key.into())
}
