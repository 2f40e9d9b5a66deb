//! The version of `config.yaml`, and the one place that brings a file that an earlier release wrote up to date.
//!
//! A run stores the final value of every setting that it uses, so a changed default never affects it. A setting that
//! was added later takes its default. Only a removed setting or metric needs a migration.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Assignment;
use crate::syntax::typed;
use crate::value::text;

pub const CONFIG_VERSION: u64 = 1;

/// Settings that earlier releases stored, and that no longer exist.
const REMOVED: [&str; 1] = [
    // A ground truth now always keeps its type.
    "reward.keep_types",
];

/// Takes the `version` out of a file's assignments, and migrates the rest. A file with no version was not written by
/// rlhf, and is left as it is.
pub fn migrate(assignments: &mut Vec<Assignment>) -> Result<()> {
    let versions: Vec<Assignment> = assignments.extract_if(.., |(key, _)| key == "version").collect();
    for (_, version) in versions {
        ensure!(
            typed(&version).as_f64() == Some(CONFIG_VERSION as f64),
            "its version is {}, and this rlhf reads version {CONFIG_VERSION}; upgrade rlhf",
            text(&version)
        );
        assignments.retain(|(key, _)| !REMOVED.contains(&key.as_str()));
        for (key, value) in assignments.iter_mut() {
            if let ("checkpoint.best", Value::String(metric)) = (key.as_str(), value) {
                migrate_best_metric(metric);
            }
        }
    }
    Ok(())
}

/// Earlier releases also pooled the rows that have no data source as `unknown`. A run that chose its best checkpoint by
/// that metric now uses `core`, which is the same number if it has one validation file.
pub fn migrate_best_metric(metric: &mut String) {
    if metric.starts_with("val-core/unknown/") {
        *metric = "core".into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_after_migration(keys: &[&str]) -> Vec<String> {
        let mut assignments = keys.iter().map(|key| (key.to_string(), 1.into())).collect();
        migrate(&mut assignments).unwrap();
        assignments.into_iter().map(|(key, _)| key).collect()
    }

    #[test]
    fn a_removed_setting_is_dropped_from_a_stored_config() {
        assert_eq!(keys_after_migration(&["version", "seed", "reward.keep_types"]), ["seed"]);
    }

    #[test]
    fn a_users_own_config_is_left_as_it_is() {
        assert_eq!(keys_after_migration(&["reward.keep_types"]), ["reward.keep_types"]);
    }

    #[test]
    fn the_pooled_metric_becomes_the_core_score() {
        let best = ("checkpoint.best".into(), "val-core/unknown/acc/mean@1".into());
        let mut assignments = vec![("version".into(), 1.into()), best];
        migrate(&mut assignments).unwrap();
        assert_eq!(assignments, [("checkpoint.best".into(), "core".into())]);
    }

    #[test]
    fn a_later_version_is_refused() {
        let error = migrate(&mut vec![("version".into(), 2.into())]).unwrap_err();
        assert!(error.to_string().contains("upgrade rlhf"));
    }
}
