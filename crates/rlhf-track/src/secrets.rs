//! Finds secrets in settings, so that none is written to a run's folder, its report or a tracker.
//!
//! A value counts as a secret because of its name, because of its format, or because it is the value of an environment
//! variable that holds a secret.

use std::path::Path;

use serde_json::Value;

use crate::console;
pub use crate::console::MASK;

/// Shorter values are too likely to occur in ordinary text.
const MIN_SECRET_LEN: usize = 8;
const AGENT_COMMAND: &str = "agent.command";
/// The settings whose keys or contents the user chooses freely.
const FREE_FORM_SECTIONS: [&str; 7] = [
    AGENT_COMMAND,
    "reward.function.kwargs",
    "reward.http.url",
    "reward.judge.url",
    "reward.judge.options",
    "data.template_args",
    "plugins.",
];

/// A name with one of these words marks a secret.
const SECRET_WORDS: &str = "password passwd passphrase secret secrets credential credentials apikey authorization";
/// These words mark a secret only if the value is long and the word does not follow one of [`HARMLESS_BEFORE`].
const AMBIGUOUS_WORDS: &str = "token key keys auth bearer cookie";
const HARMLESS_BEFORE: &str = "bos eos pad unk sep cls mask stop start end think special per answer prompt question \
    score reward sort group data label input output response text truth metric column field result info cache";
/// A name that ends in one of these words gives a secret's location or type, not the secret itself.
const HARMLESS_LAST: &str = "file path dir env var name url mode type sock";
const SECRET_PREFIXES: [&str; 8] = ["hf_", "sk-", "ghp_", "github_pat_", "xoxb-", "AKIA", "Bearer ", "Basic "];

/// The environment variables whose values are treated as secrets.
#[derive(Clone, Debug, Default)]
pub struct Secrets(Vec<Variable>);

#[derive(Clone, Debug)]
struct Variable {
    name: String,
    value: String,
    /// Whether the value is masked in every setting, or only in [`FREE_FORM_SECTIONS`].
    is_masked_everywhere: bool,
}

impl Secrets {
    /// Collects the environment variables that look like secrets. A shell may have expanded them into the settings.
    pub fn from_environment() -> Self {
        let mut variables = Vec::new();
        for (name, value) in std::env::vars_os() {
            if let Ok(name) = name.into_string()
                && let Ok(value) = value.into_string()
                && value.len() >= MIN_SECRET_LEN
                && is_secret(&name, &value)
            {
                variables.push(Variable { name, value, is_masked_everywhere: false });
            }
        }
        Self(variables)
    }

    /// Records that a setting interpolated the environment variable `name`. `is_passed_on` means that the setting goes
    /// to the user's own code, where any long text may be a secret.
    pub fn record_interpolation(&mut self, name: &str, value: &str, is_passed_on: bool) {
        let is_known = !value.is_empty() && is_secret(name, value);
        let is_plain = value.parse::<f64>().is_ok() || Path::new(value).exists() || has_word(name, "model");
        if is_known || (is_passed_on && value.len() >= MIN_SECRET_LEN && !is_plain) {
            self.0.insert(0, Variable { name: name.into(), value: value.into(), is_masked_everywhere: is_known });
        }
    }

    /// Returns a setting's value with each secret replaced by [`MASK`].
    pub fn masked(&self, key: &str, value: Value) -> Value {
        self.replaced(key, value, &mut |_, _| MASK.into())
    }

    /// Returns a plugin parameter's value with each secret replaced by [`MASK`].
    pub fn masked_param(&self, name: &str, value: &str) -> String {
        self.replace_in_text(Some(name), value, true, &mut |_, _| MASK.into())
    }

    /// Masks a setting's secrets in all later terminal output, which is often kept as a log.
    pub fn hide_from_console(&self, key: &str, value: Value) {
        self.replaced(key, value, &mut |_, secret| {
            if secret.len() >= MIN_SECRET_LEN {
                console::hide(secret);
            }
            String::new()
        });
    }

    /// Masks the environment's secrets in all later terminal output. They are also masked in text that a model is
    /// shown, so a password that is an ordinary word is left alone.
    pub fn hide_environment(&self) {
        let is_unlike_a_word =
            |value: &str| value.len() >= 2 * MIN_SECRET_LEN || !value.chars().all(char::is_alphabetic);
        for Variable { name, value, .. } in &self.0 {
            if value.len() >= MIN_SECRET_LEN
                && is_secret(name, value)
                && is_unlike_a_word(value)
                && !Path::new(value).exists()
            {
                console::hide(value);
            }
        }
    }

    /// Returns a setting's value with each secret replaced by `replacement(variable, secret)`. `variable` is the
    /// environment variable that holds the secret, or a suggested name for one.
    pub fn replaced(&self, key: &str, value: Value, replacement: &mut impl FnMut(&str, &str) -> String) -> Value {
        let is_free_form = FREE_FORM_SECTIONS.iter().any(|section| key.starts_with(section));
        // Only the part of the key that the user chose counts, so `data.prompt_key` is not a secret.
        let user_name = FREE_FORM_SECTIONS
            .iter()
            .find_map(|section| key.strip_prefix(section))
            .filter(|_| !key.starts_with("plugins."));
        match value {
            Value::Array(items) => items.into_iter().map(|item| self.replaced(key, item, replacement)).collect(),
            Value::Object(fields) => {
                let field =
                    |(name, value)| (String::clone(&name), self.replaced(&format!("{key}.{name}"), value, replacement));
                fields.into_iter().map(field).collect()
            }
            Value::String(spec) if key.starts_with("plugins.") => self.replace_in_params(&spec, replacement).into(),
            Value::String(command) if key == AGENT_COMMAND => self.replace_in_command(&command, replacement).into(),
            Value::String(text) => self.replace_in_text(user_name, &text, is_free_form, replacement).into(),
            Value::Number(number) if user_name.is_some_and(|name| is_secret(name, "")) => {
                self.replace_in_text(user_name, &number.to_string(), is_free_form, replacement).into()
            }
            other => other,
        }
    }

    /// Replaces secrets in a shell command, where a secret may follow an option or a variable that names it.
    fn replace_in_command(&self, command: &str, replacement: &mut impl FnMut(&str, &str) -> String) -> String {
        let mut command = self.replace_in_text(None, command, true, replacement);
        let words =
            Vec::from_iter(command.split([' ', '=', '"', '\'']).filter(|word| !word.is_empty()).map(String::from));
        for (before, word) in words.iter().zip(words.iter().skip(1)) {
            let is_name = before.starts_with('-') || !before.contains(char::is_lowercase);
            let name = if is_name { before.as_str() } else { "" };
            if word.len() >= MIN_SECRET_LEN && !word.starts_with(['$', '-', '[']) && is_secret(name, word) {
                let name = self::words(&format!("agent {name}")).join("_").to_uppercase();
                command = command.replace(word, &replacement(&format!("RLHF_SECRET_{name}"), word));
            }
        }
        command
    }

    /// Replaces secrets in a plugin spec, `NAME:key=value,...`. A value may contain commas.
    fn replace_in_params(&self, spec: &str, replacement: &mut impl FnMut(&str, &str) -> String) -> String {
        let Some((plugin, params)) = spec.split_once(':') else { return spec.into() };
        let mut pairs: Vec<(&str, String)> = Vec::new();
        for piece in params.split(',') {
            match (piece.split_once('='), pairs.last_mut()) {
                (Some((name, value)), _) => pairs.push((name, value.into())),
                (None, Some((_, value))) => *value += &format!(",{piece}"),
                (None, None) => return spec.into(),
            }
        }
        let pair = |(name, value): &(&str, String)| {
            format!("{name}={}", self.replace_in_text(Some(name), value, true, replacement))
        };
        format!("{plugin}:{}", pairs.iter().map(pair).collect::<Vec<_>>().join(","))
    }

    fn replace_in_text(
        &self,
        name: Option<&str>,
        text: &str,
        is_free_form: bool,
        replacement: &mut impl FnMut(&str, &str) -> String,
    ) -> String {
        let occurs = |variable: &&Variable| match variable.value.len() {
            MIN_SECRET_LEN.. => (is_free_form || variable.is_masked_everywhere) && text.contains(&variable.value),
            _ => is_free_form && text == variable.value,
        };
        let found: Vec<&Variable> = self.0.iter().filter(occurs).collect();
        let is_literal = found.is_empty() && !text.is_empty() && !text.starts_with("${oc.env:");
        if let Some(name) = name
            && is_literal
            && is_secret(name, text)
        {
            return replacement(&format!("RLHF_SECRET_{}", words(name).join("_").to_uppercase()), text);
        }
        let mut text = text.to_owned();
        for variable in found {
            text = text.replace(&variable.value, &replacement(&variable.name, &variable.value));
        }
        text
    }
}

/// Replaces each registered secret with [`MASK`] in every string of a JSON value.
pub fn mask_within(value: &mut Value) {
    match value {
        Value::String(text) => *text = console::masked(text),
        Value::Array(items) => items.iter_mut().for_each(mask_within),
        Value::Object(fields) => fields.values_mut().for_each(mask_within),
        _ => {}
    }
}

/// Returns whether `value` is a secret, judging by its name and its format.
fn is_secret(name: &str, value: &str) -> bool {
    let words = words(name);
    let is_in = |list: &str, word: &String| list.split_whitespace().any(|known| known == word);
    let is_suspect =
        |at: usize| is_in(AMBIGUOUS_WORDS, &words[at]) && (at == 0 || !is_in(HARMLESS_BEFORE, &words[at - 1]));
    // A value in brackets is a tokenizer's special token, not a credential.
    let is_long = value.len() >= MIN_SECRET_LEN && !value.starts_with(['<', '[']);
    let has_secret_name = has_word(name, SECRET_WORDS) || (is_long && (0..words.len()).any(is_suspect));
    let has_harmless_ending = words.last().is_some_and(|last| is_in(HARMLESS_LAST, last));
    let has_secret_prefix = value.len() >= 2 * MIN_SECRET_LEN
        && SECRET_PREFIXES.iter().any(|prefix| value.strip_prefix(prefix).is_some_and(|rest| !rest.contains(' ')));
    (has_secret_name && !has_harmless_ending) || has_secret_prefix || is_url_with_secret(value)
}

/// Returns whether `name` contains a word of the space-separated `list`, or the words "api key".
fn has_word(name: &str, list: &str) -> bool {
    let words = words(name);
    words.iter().any(|word| list.split(' ').any(|known| known == word))
        || words.windows(2).any(|two| two == ["api", "key"])
}

/// Returns whether `text` is a URL with credentials before its host or a secret in its query.
fn is_url_with_secret(text: &str) -> bool {
    let Some((_, rest)) = text.split_once("://") else { return false };
    let mut query = rest.split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
    rest.split('/').next().is_some_and(|host| host.contains('@')) || query.any(|(name, value)| is_secret(name, value))
}

/// Splits a name such as `api_key`, `X-Api-Key` or `apiKey` into lower-case words.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut last = ' ';
    for c in name.chars() {
        if last.is_lowercase() && c.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
        last = c;
    }
    spaced.split_whitespace().map(Into::into).collect()
}

/// Compares two values of a setting. A string that contains [`MASK`] matches anything.
pub fn equal_unless_masked(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal_unless_masked(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| equal_unless_masked(a, b)))
        }
        _ => a == b || [a, b].iter().any(|value| value.as_str().is_some_and(|text| text.contains(MASK))),
    }
}
