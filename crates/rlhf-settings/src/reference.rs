//! The Markdown tables that `rlhf settings` prints, and that `docs/settings.md` and `docs/from-verl.md` end with.

use anyhow::{Result, ensure};
use rlhf_host::suggestion;

use crate::hints::trl_equivalent;
use crate::tree::{Entry, Section, Settings};
use crate::value::text;
use crate::verl;

/// Lists the settings that match every one of `words`: by key, by description, or by verl's or TRL's name for them.
pub fn settings_table(words: &[String]) -> Result<String> {
    let entries = Settings::default().entries();
    let matching = entries.iter().filter(|entry| words.iter().all(|word| is_match(entry, word)));
    let rows: Vec<String> =
        matching.map(|entry| format!("| `{}` | `{}` | {} |\n", entry.key, text(&entry.value), entry.about)).collect();
    if rows.is_empty() {
        let query = words.join(" ");
        let hint = match trl_equivalent(&query) {
            Some(ours) => format!("; it is TRL's name for {ours}"),
            None => suggestion(&query, entries.iter().flat_map(|entry| entry.key.split('.'))),
        };
        anyhow::bail!(
            "no setting matches `{query}`{hint}\n`rlhf settings` lists them all, and `--verl` lists verl's keys."
        );
    }
    Ok(format!("| Setting | Default | Meaning |\n|---|---|---|\n{}", rows.concat()))
}

fn is_match(entry: &Entry, word: &str) -> bool {
    let word = word.to_lowercase();
    let is_verl_name = |(theirs, ours): (String, String)| {
        ours == entry.key && (theirs == word || theirs.ends_with(&format!(".{word}")))
    };
    entry.key.contains(&word)
        || entry.about.to_lowercase().contains(&word)
        || trl_equivalent(&word).is_some_and(|ours| ours.contains(&format!("`{}", entry.key)))
        || verl::aliases().any(is_verl_name)
}

/// Lists what each of verl's keys does here. With `words`, it keeps only the rows that contain them all.
pub fn verl_tables(words: &[String]) -> Result<String> {
    let ignored = verl::NOT_APPLYING.iter().map(|(reason, keys)| format!("| {} | {reason} |", as_code(keys)));
    let refused = verl::UNSUPPORTED.iter().map(|(feature, keys)| format!("| {} | {feature} |", as_code(keys)));
    let tables = [
        ("| verl's keys | Here |", alias_rows()),
        ("| Listed as not applying | Because |", ignored.collect()),
        ("| Refused, unless null or at the value shown | rlhf lacks |", refused.collect()),
    ];

    let mut parts = vec!["`A.` stands for `actor_rollout_ref.`, and `*` for any text.".to_owned()];
    for (heading, mut rows) in tables {
        rows.retain(|row| words.iter().all(|word| row.to_lowercase().contains(&abbreviated(word).to_lowercase())));
        if !rows.is_empty() {
            parts.push(format!("{heading}\n|---|---|\n{}", rows.join("\n")));
        }
    }
    ensure!(
        parts.len() > 1,
        "none of verl's keys matches `{}`; `rlhf settings --verl` lists them all",
        words.join(" ")
    );
    Ok(parts.join("\n\n") + "\n")
}

/// Returns one row for each setting or switch that verl has keys for.
fn alias_rows() -> Vec<String> {
    let switches = verl::Switches::default().entries();
    let mut targets = Vec::new();
    for (_, ours) in verl::aliases() {
        if !targets.contains(&ours) {
            targets.push(ours);
        }
    }
    let row = |target: String| {
        let keys: Vec<String> = verl::aliases().filter(|(_, ours)| *ours == target).map(|(theirs, _)| theirs).collect();
        let switch = switches.iter().find(|entry| target.strip_prefix("verl.") == Some(&entry.key));
        let effect = switch.map_or(as_code(&target), |entry| entry.about.into());
        format!("| {} | {effect} |", as_code(&abbreviated(&keys.join(" "))))
    };
    targets.into_iter().map(row).collect()
}

fn abbreviated(keys: &str) -> String {
    keys.replace("actor_rollout_ref.", "A.")
}

fn as_code(keys: &str) -> String {
    format!("`{}`", keys.split_whitespace().collect::<Vec<_>>().join("`, `"))
}
