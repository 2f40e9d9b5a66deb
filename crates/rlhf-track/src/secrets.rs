//! Finds the secrets among settings, so that none is written to a run's folder, its report or a tracker.
//!
//! A secret is known by the name that the user gave it, by its form, or by being the value of a variable in the
//! environment that is known to hold one.

use std::path::Path;

use serde_json::Value;

use crate::console;
pub use crate::console::MASK;

/// Shorter text is too likely to be something else as well.
const SHORTEST: usize = 8;
const COMMAND: &str = "agent.command";
/// The sections in which the user chooses the names.
const OPEN: [&str; 7] = [
    COMMAND,
    "reward.function.kwargs",
    "reward.http.url",
    "reward.judge.url",
    "reward.judge.options",
    "data.template_args",
    "plugins.",
];

const SECRET_WORDS: &str = "password passwd passphrase secret secrets credential credentials apikey authorization";
/// These name a secret only if it is long, and if they follow none of [`HARMLESS_BEFORE`].
const VAGUE_WORDS: &str = "token key keys auth bearer cookie";
const HARMLESS_BEFORE: &str = "bos eos pad unk sep cls mask stop start end think special per answer prompt question \
    score reward sort group data label input output response text truth metric column field result info cache";
/// As a name's last word, these say where a secret is, or what sort.
const HARMLESS_LAST: &str = "file path dir env var name url mode type sock";
const SECRET_STARTS: [&str; 8] = ["hf_", "sk-", "ghp_", "github_pat_", "xoxb-", "AKIA", "Bearer ", "Basic "];

#[derive(Clone, Debug, Default)]
pub struct Secrets(Vec<Variable>);

#[derive(Clone, Debug)]
struct Variable {
    name: String,
    value: String,
    /// Or else only in the [`OPEN`] sections.
    is_sought_everywhere: bool,
}

impl Secrets {
    /// Those variables of the environment whose names say that they are secrets, and which a shell may have put in.
    pub fn of_environment() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some(Variable {
                name: name.into_string().ok()?,
                value: value.into_string().ok()?,
                is_sought_everywhere: false,
            })
        });
        Self(variables.filter(|each| each.value.len() >= SHORTEST && is_secret(&each.name, &each.value)).collect())
    }

    /// Notes that a setting took a variable's value. `is_passed_on` if that goes to the user's own code, where any long
    /// text may be a secret.
    pub fn refer_to(&mut self, name: &str, value: &str, is_passed_on: bool) {
        let is_known = !value.is_empty() && is_secret(name, value);
        let is_plain = value.parse::<f64>().is_ok() || Path::new(value).exists() || has_word(name, "model");
        if is_known || (is_passed_on && value.len() >= SHORTEST && !is_plain) {
            self.0.insert(0, Variable { name: name.into(), value: value.into(), is_sought_everywhere: is_known });
        }
    }

    /// A setting with [`MASK`] for each secret.
    pub fn masked(&self, key: &str, value: Value) -> Value {
        self.replaced(key, value, &mut |_, _| MASK.into())
    }

    /// The same for one of a plugin's parameters.
    pub fn masked_param(&self, name: &str, value: &str) -> String {
        self.in_text(Some(name), value, true, &mut |_, _| MASK.into())
    }

    /// Keeps a setting's secrets out of all that is printed from now on, since output is often kept as a log.
    pub fn hide_from_console(&self, key: &str, value: Value) {
        self.replaced(key, value, &mut |_, secret| {
            (secret.len() >= SHORTEST).then(|| console::hide(secret));
            String::new()
        });
    }

    /// The same for the environment's. They are also masked in what a model is shown, so a password that is a plain
    /// word is left alone.
    pub fn hide_environment(&self) {
        let is_no_word = |value: &str| value.len() >= 2 * SHORTEST || !value.chars().all(char::is_alphabetic);
        for Variable { name, value, .. } in &self.0 {
            if value.len() >= SHORTEST && is_secret(name, value) && is_no_word(value) && !Path::new(value).exists() {
                console::hide(value);
            }
        }
    }

    /// A setting with what `stand_in` gives for each secret. That is told the variable that holds it, or else one that
    /// could, and the secret.
    pub fn replaced(&self, key: &str, value: Value, stand_in: &mut impl FnMut(&str, &str) -> String) -> Value {
        let is_open = OPEN.iter().any(|section| key.starts_with(section));
        // Only the user's part of a name counts: `data.prompt_key` is no secret.
        let own_name =
            OPEN.iter().find_map(|section| key.strip_prefix(section)).filter(|_| !key.starts_with("plugins."));
        match value {
            Value::Array(items) => items.into_iter().map(|item| self.replaced(key, item, stand_in)).collect(),
            Value::Object(fields) => {
                let field =
                    |(name, value)| (String::clone(&name), self.replaced(&format!("{key}.{name}"), value, stand_in));
                fields.into_iter().map(field).collect()
            }
            Value::String(spec) if key.starts_with("plugins.") => self.in_params(&spec, stand_in).into(),
            Value::String(command) if key == COMMAND => self.in_command(&command, stand_in).into(),
            Value::String(text) => self.in_text(own_name, &text, is_open, stand_in).into(),
            Value::Number(number) if own_name.is_some_and(|name| is_secret(name, "")) => {
                self.in_text(own_name, &number.to_string(), is_open, stand_in).into()
            }
            other => other,
        }
    }

    /// In a shell's command, where a secret may follow an option or a variable that names it.
    fn in_command(&self, command: &str, stand_in: &mut impl FnMut(&str, &str) -> String) -> String {
        let mut command = self.in_text(None, command, true, stand_in);
        let words =
            Vec::from_iter(command.split([' ', '=', '"', '\'']).filter(|word| !word.is_empty()).map(String::from));
        for (before, word) in words.iter().zip(words.iter().skip(1)) {
            let is_name = before.starts_with('-') || !before.contains(char::is_lowercase);
            let name = if is_name { before.as_str() } else { "" };
            if word.len() >= SHORTEST && !word.starts_with(['$', '-', '[']) && is_secret(name, word) {
                let name = self::words(&format!("agent {name}")).join("_").to_uppercase();
                command = command.replace(word, &stand_in(&format!("RLHF_SECRET_{name}"), word));
            }
        }
        command
    }

    /// In `NAME:key=value,...`, where a value may hold commas.
    fn in_params(&self, spec: &str, stand_in: &mut impl FnMut(&str, &str) -> String) -> String {
        let Some((plugin, params)) = spec.split_once(':') else { return spec.into() };
        let mut pairs: Vec<(&str, String)> = Vec::new();
        for piece in params.split(',') {
            match (piece.split_once('='), pairs.last_mut()) {
                (Some((name, value)), _) => pairs.push((name, value.into())),
                (None, Some((_, value))) => *value += &format!(",{piece}"),
                (None, None) => return spec.into(),
            }
        }
        let pair =
            |(name, value): &(&str, String)| format!("{name}={}", self.in_text(Some(name), value, true, stand_in));
        format!("{plugin}:{}", pairs.iter().map(pair).collect::<Vec<_>>().join(","))
    }

    fn in_text(
        &self,
        name: Option<&str>,
        text: &str,
        is_open: bool,
        stand_in: &mut impl FnMut(&str, &str) -> String,
    ) -> String {
        let is_in = |each: &&Variable| match each.value.len() {
            SHORTEST.. => (is_open || each.is_sought_everywhere) && text.contains(&each.value),
            _ => is_open && text == each.value,
        };
        let found: Vec<&Variable> = self.0.iter().filter(is_in).collect();
        match name.filter(|name| {
            found.is_empty() && !text.is_empty() && !text.starts_with("${oc.env:") && is_secret(name, text)
        }) {
            Some(name) => stand_in(&format!("RLHF_SECRET_{}", words(name).join("_").to_uppercase()), text),
            None => found
                .iter()
                .fold(text.into(), |text, each| text.replace(&each.value, &stand_in(&each.name, &each.value))),
        }
    }
}

/// With [`MASK`] for each known secret in any of its texts.
pub fn mask_within(value: &mut Value) {
    match value {
        Value::String(text) => *text = console::masked(text),
        Value::Array(items) => items.iter_mut().for_each(mask_within),
        Value::Object(fields) => fields.values_mut().for_each(mask_within),
        _ => {}
    }
}

/// Whether a name, or the form of its value, says that it is a secret.
fn is_secret(name: &str, value: &str) -> bool {
    let (words, is_in) = (words(name), |list: &str, word: &String| list.split_whitespace().any(|known| known == word));
    let is_vague_one =
        |at: usize| is_in(VAGUE_WORDS, &words[at]) && (at == 0 || !is_in(HARMLESS_BEFORE, &words[at - 1]));
    // Special tokens are written in brackets.
    let is_long = value.len() >= SHORTEST && !value.starts_with(['<', '[']);
    let is_named = has_word(name, SECRET_WORDS) || (is_long && (0..words.len()).any(is_vague_one));
    let has_form = value.len() >= 2 * SHORTEST
        && SECRET_STARTS.iter().any(|start| value.strip_prefix(start).is_some_and(|rest| !rest.contains(' ')));
    (is_named && !words.last().is_some_and(|last| is_in(HARMLESS_LAST, last))) || has_form || is_url_with_one(value)
}

fn has_word(name: &str, list: &str) -> bool {
    let words = words(name);
    words.iter().any(|word| list.split(' ').any(|known| known == word))
        || words.windows(2).any(|two| two == ["api", "key"])
}

fn is_url_with_one(text: &str) -> bool {
    let Some((_, rest)) = text.split_once("://") else { return false };
    let mut query = rest.split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
    rest.split('/').next().is_some_and(|host| host.contains('@')) || query.any(|(name, value)| is_secret(name, value))
}

/// Of `api_key`, `X-Api-Key` or `apiKey`, in lower case.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut last = ' ';
    for c in name.chars() {
        spaced.extend((last.is_lowercase() && c.is_uppercase()).then_some(' '));
        spaced.push(if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
        last = c;
    }
    spaced.split_whitespace().map(Into::into).collect()
}

/// Whether two settings may be the same, where either may have been masked.
pub fn may_agree(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| may_agree(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| may_agree(a, b)))
        }
        _ => a == b || [a, b].iter().any(|value| value.as_str().is_some_and(|text| text.contains(MASK))),
    }
}
