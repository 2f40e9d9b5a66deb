//! The tables that `rlhf settings` prints, and that `docs/settings.md` and `docs/from-verl.md` hold. Both are Markdown.

use crate::tree::Settings;
use crate::value::Section;
use crate::value::text;
use crate::verl;

pub fn reference() -> String {
    let mut lines = vec!["| Setting | Default | Meaning |\n|---|---|---|".to_owned()];
    for entry in Settings::default().entries() {
        lines.push(format!("| `{}` | `{}` | {} |", entry.key, text(&entry.value), entry.about));
    }
    lines.join("\n") + "\n"
}

pub fn verl_reference() -> String {
    let mut lines = vec!["`A.` stands for `actor_rollout_ref.`, and `*` for any text.".to_owned()];
    let code = |keys: &str| format!("`{}`", keys.split_whitespace().collect::<Vec<_>>().join("`, `"));

    lines.push("\n| verl's keys | Here |\n|---|---|".into());
    let switches = verl::Switches::default().entries();
    let mut targets = Vec::new();
    for (_, ours) in verl::aliases() {
        targets.extend((!targets.contains(&ours)).then_some(ours));
    }
    for target in targets {
        let keys: Vec<String> = verl::aliases().filter(|(_, ours)| *ours == target).map(|(theirs, _)| theirs).collect();
        let switch = switches.iter().find(|entry| target.strip_prefix("verl.") == Some(&entry.key));
        let here = switch.map_or(code(&target), |entry| entry.about.into());
        lines.push(format!("| {} | {here} |", code(&keys.join(" ").replace("actor_rollout_ref.", "A."))));
    }

    lines.push("\n| Listed as not applying | Because |\n|---|---|".into());
    lines.extend(verl::NOT_APPLYING.iter().map(|(reason, keys)| format!("| {} | {reason} |", code(keys))));
    lines.push("\n| Refused, unless null or at the value shown | rlhf lacks |\n|---|---|".into());
    lines.extend(verl::LACKING.iter().map(|(feature, keys)| format!("| {} | {feature} |", code(keys))));
    lines.join("\n") + "\n"
}
