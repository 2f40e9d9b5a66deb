//! Hydra's syntax for values on the command line: `1e-6`, `null`, `[x,y]`, `{k:v}` and quoted strings.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 32;

/// Parses a value. Scalars other than `null` stay text, which the setting's type interprets.
pub fn parse(text: &str) -> Result<Value> {
    parse_with(text, Value::clone)
}

/// Parses a value that is passed on to the user's code. Numbers and booleans get their types unless they are quoted.
pub fn parse_typed(text: &str) -> Result<Value> {
    parse_with(text, typed)
}

/// Converts a scalar that is not quoted.
type Bare = fn(&Value) -> Value;

fn parse_with(text: &str, bare: Bare) -> Result<Value> {
    let mut rest = text.trim();
    let value = value(&mut rest, &[], 0, bare)?;
    ensure!(rest.is_empty(), "`{rest}` follows the end of the value");
    Ok(value)
}

/// Converts text that spells a finite number or a boolean, and returns any other value unchanged.
pub fn typed(value: &Value) -> Value {
    let Some(text) = value.as_str().map(str::to_lowercase) else { return value.clone() };
    let digits = text.replace('_', "");
    (text.parse::<bool>().ok().map(Value::from))
        .or(digits.parse::<u64>().ok().map(Value::from))
        .or(digits.parse::<i64>().ok().map(Value::from))
        .or(digits.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from))
        .unwrap_or_else(|| value.clone())
}

/// Consumes one value from the start of `rest`. Unquoted text ends at any of `stops`.
fn value(rest: &mut &str, stops: &[char], depth: usize, bare: Bare) -> Result<Value> {
    ensure!(depth < MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
    let value = if eat(rest, '[') {
        let mut items = Vec::new();
        while more(rest, ']', items.is_empty())? {
            items.push(value(rest, &[',', ']'], depth + 1, bare)?);
        }
        Value::Array(items)
    } else if eat(rest, '{') {
        let mut map = Map::new();
        while more(rest, '}', map.is_empty())? {
            let Value::String(key) = value(rest, &[':', ',', '}'], depth + 1, Value::clone)? else {
                bail!("a key must be text")
            };
            ensure!(eat(rest, ':'), "`{key}` is not followed by a colon and a value");
            map.insert(key, value(rest, &[',', '}'], depth + 1, bare)?);
        }
        Value::Object(map)
    } else if let Some(quote) = ['"', '\''].into_iter().find(|&quote| rest.starts_with(quote)) {
        let closes = |&(at, _): &(usize, &str)| at > 0 && !rest[..at].ends_with('\\');
        let (end, _) = rest.match_indices(quote).find(closes).with_context(|| format!("a {quote} is not closed"))?;
        let text = rest[1..end].replace(&format!("\\{quote}"), &quote.to_string());
        *rest = &rest[end + 1..];
        text.into()
    } else {
        let (text, after) = rest.split_at(bare_length(rest, stops));
        *rest = after;
        if text.trim().eq_ignore_ascii_case("null") { Value::Null } else { bare(&text.trim().into()) }
    };
    *rest = rest.trim_start();
    Ok(value)
}

/// Returns the length of the unquoted text before the first stop. A stop within `${...}` does not count.
fn bare_length(text: &str, stops: &[char]) -> usize {
    let mut open = 0;
    let is_stop = |&(at, c): &(usize, char)| {
        let was_open = open > 0;
        open += usize::from(c == '{' && text[..at].ends_with('$'));
        open -= usize::from(c == '}' && was_open);
        !was_open && stops.contains(&c)
    };
    text.char_indices().find(is_stop).map_or(text.len(), |(at, _)| at)
}

/// Whether another item follows in a list or mapping that ends with `close`.
fn more(rest: &mut &str, close: char, is_first: bool) -> Result<bool> {
    if eat(rest, close) {
        return Ok(false);
    }
    ensure!(
        (is_first || eat(rest, ',')) && !rest.is_empty(),
        "a `{close}` is missing; quote the whole KEY=VALUE for the shell"
    );
    Ok(true)
}

fn eat(rest: &mut &str, symbol: char) -> bool {
    rest.strip_prefix(symbol).inspect(|after| *rest = after.trim_start()).is_some()
}
