//! The table of settings that `rlhf settings` prints and `docs/settings.md` holds.

use super::value::text;
use super::{Section, Settings, verl};

/// As Markdown.
pub fn reference() -> String {
    let verl_keys = |is_match: &dyn Fn(&str) -> bool| {
        let keys = verl::aliases().filter(|(_, ours)| is_match(ours));
        keys.map(|(theirs, _)| format!("`{}`", theirs.replace("actor_rollout_ref.", "A.")))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let mut lines = vec!["`A.` stands for `actor_rollout_ref.`, and `*` for any text.\n".to_owned()];
    lines.push("| Setting | Default | Meaning | verl's keys, where they differ |\n|---|---|---|---|".into());
    let entries = Settings::default().entries();
    for entry in &entries {
        lines.push(format!(
            "| `{}` | `{}` | {} | {} |",
            entry.key,
            text(&entry.value),
            entry.about,
            verl_keys(&|ours| ours == entry.key)
        ));
    }

    lines.push("\n| Plugin parameter or template argument | verl's keys |\n|---|---|".into());
    let mut others: Vec<String> =
        verl::aliases().map(|(_, ours)| ours).filter(|ours| entries.iter().all(|e| e.key != *ours)).collect();
    others.sort();
    others.dedup();
    lines.extend(others.iter().map(|key| format!("| `{key}` | {} |", verl_keys(&|ours| ours == key))));

    lines.push("\n| verl's keys that are accepted and have no effect | Because |\n|---|---|".into());
    lines.extend(verl::NOT_APPLYING.iter().map(|(reason, keys)| format!("| `{}` | {reason} |", keys.join("`, `"))));
    lines.join("\n") + "\n"
}
