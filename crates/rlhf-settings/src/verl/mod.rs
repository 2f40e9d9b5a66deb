//! verl's keys. Each takes effect, or is listed as not applying, or is refused because we lack what it asks for.

mod switches;
mod tables;

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use serde_json::Value;

use self::tables::{ALIASES, LEARNING, YIELDING};
use crate::syntax::typed;
use crate::value::text;
use crate::verl;

pub(crate) use self::switches::{Engine, Resume, Switches};
pub(crate) use self::tables::{LACKING, NOT_APPLYING};

/// `A.` written out.
fn spell(key: &str) -> String {
    key.strip_prefix("A.").map_or(key.into(), |rest| format!("actor_rollout_ref.{rest}"))
}

/// Every pair of verl's key and ours.
pub fn aliases() -> impl Iterator<Item = (String, String)> {
    PAIRS.iter().cloned()
}

static PAIRS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let learning = [("A.actor", "actor"), ("critic", "critic")].into_iter().flat_map(|(theirs, ours)| {
        LEARNING.iter().map(move |(their_key, our_key)| (format!("{theirs}.{their_key}"), format!("{ours}.{our_key}")))
    });
    let all = ALIASES.iter().map(|(theirs, ours)| (theirs.to_string(), ours.to_string())).chain(learning);
    all.filter(|(theirs, ours)| theirs != ours).map(|(theirs, ours)| (spell(&theirs), ours)).collect()
});

/// The settings that one of verl's keys sets; none if it is not one.
pub(crate) fn translate(key: &str) -> Vec<String> {
    let exact: Vec<String> = PAIRS.iter().filter(|(theirs, _)| theirs == key).map(|(_, ours)| ours.clone()).collect();
    let by_pattern =
        |(theirs, ours): &(String, String)| Some(ours.replace('*', key.strip_prefix(theirs.strip_suffix('*')?)?));
    if exact.is_empty() { PAIRS.iter().filter_map(by_pattern).collect() } else { exact }
}

/// Whether a key yields to newer or more specific ones, wherever they stand.
pub(crate) fn yields(key: &str) -> bool {
    YIELDING.split_whitespace().any(|pattern| matches(&spell(pattern), key))
}

/// Why a key with no setting here may be passed over; an error if it may not, and `None` if it is not one of verl's.
pub(crate) fn why_no_effect(key: &str, value: &Value) -> Result<Option<String>> {
    for (feature, entries) in LACKING {
        let harmless = entries.split_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, "null")));
        let harmless: Vec<&str> =
            harmless.filter(|(pattern, _)| matches(&spell(pattern), key)).map(|(_, value)| value).collect();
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
    let covers = |keys: &str| keys.split_whitespace().any(|pattern| matches(&spell(pattern), key));
    Ok(NOT_APPLYING.iter().find(|(_, keys)| covers(keys)).map(|(why, _)| why.to_string()))
}

fn matches(pattern: &str, key: &str) -> bool {
    let Some((start, more)) = pattern.split_once('*') else { return pattern == key };
    key.strip_prefix(start)
        .is_some_and(|rest| (0..=rest.len()).any(|skip| rest.get(skip..).is_some_and(|end| matches(more, end))))
}

pub fn our_key(key: &str) -> String {
    verl::translate(key).pop().unwrap_or_else(|| key.into())
}
