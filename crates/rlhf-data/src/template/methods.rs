//! The methods of Python's strings, lists and dicts that minijinja's `pycompat` lacks or supports only in part.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback as pycompat;

use super::{charge, failure};

pub fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.kind(), method) {
        (ValueKind::String, _) => call_string_method(state, value, method, args),
        (ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| failure(format!("{wanted:?} is not in the list")))
        }
        _ => pycompat(state, value, method, args),
    }
}

fn call_string_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let text = value.as_str().unwrap_or_default();
    let string_argument = || from_args::<(&str,)>(args).map(|(text,)| text);
    Ok(match method {
        "strip" | "lstrip" | "rstrip" if args.iter().all(Value::is_none) => match method {
            "strip" => text.trim_matches(is_space).into(),
            "lstrip" => text.trim_start_matches(is_space).into(),
            _ => text.trim_end_matches(is_space).into(),
        },
        "split" | "rsplit" => split(state, text, method == "rsplit", args)?,
        "partition" | "rpartition" => {
            let separator = string_argument()?;
            let found = if method == "partition" { text.split_once(separator) } else { text.rsplit_once(separator) };
            let parts = match found {
                Some((before, after)) => [before, separator, after],
                None if method == "partition" => [text, "", ""],
                None => ["", "", text],
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "removeprefix" => text.strip_prefix(string_argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(string_argument()?).unwrap_or(text).into(),
        "index" | "rindex" => match call_string_method(state, value, &method.replace("index", "find"), args)? {
            index if index.as_i64() == Some(-1) => return Err(failure("substring not found")),
            index => index,
        },
        "find" | "rfind" | "count" | "startswith" | "endswith" if args.len() > 1 => {
            let (_, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
            let length = text.chars().count() as i64;
            let [start, end] = [start.unwrap_or(0), end.unwrap_or(length)]
                .map(|at| if at < 0 { at + length } else { at }.clamp(0, length) as usize);
            let part: String = text.chars().take(end).skip(start).collect();
            let found = pycompat(state, &part.into(), method, &args[..1])?;
            let index = found.as_usize().filter(|_| method.ends_with("find"));
            index.map_or(found, |index| (start + index).into())
        }
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, method, args)?,
        "title" => title(text).into(),
        "istitle" => (text == title(text) && text.chars().any(char::is_uppercase)).into(),
        "casefold" => text.to_lowercase().replace('ß', "ss").into(),
        "swapcase" => text.chars().map(|c| with_case(c, c.is_lowercase())).collect::<String>().into(),
        "isdecimal" => pycompat(state, value, "isdigit", args)?,
        _ => pycompat(state, value, method, args)?,
    })
}

/// Implements `ljust`, `rjust`, `center` and `zfill`.
fn pad(state: &State, text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let (width, fill): (usize, Option<char>) = from_args(args)?;
    let missing = width.saturating_sub(text.chars().count());
    let left = match method {
        "ljust" => 0,
        // Python puts an odd fill character on the left only if the width is odd.
        "center" => missing / 2 + (missing & width & 1),
        _ => missing,
    };
    let sign_bytes = usize::from(method == "zfill" && text.starts_with(['+', '-']));
    let (sign, rest) = text.split_at(sign_bytes);
    charge(state, missing)?;
    let fill = fill.unwrap_or(if method == "zfill" { '0' } else { ' ' }).to_string();
    Ok([sign, &fill.repeat(left), rest, &fill.repeat(missing - left)].concat().into())
}

/// Python's white space also includes ASCII's four separator characters.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn with_case(c: char, is_upper: bool) -> String {
    if is_upper { c.to_uppercase().collect() } else { c.to_lowercase().collect() }
}

/// Python's `str.title`, in which a word starts after any character that is not a letter.
fn title(text: &str) -> String {
    let follows_letter = [false].into_iter().chain(text.chars().map(|c| c.is_lowercase() || c.is_uppercase()));
    text.chars().zip(follows_letter).map(|(c, follows_letter)| with_case(c, !follows_letter)).collect()
}

fn split(state: &State, text: &str, from_end: bool, args: &[Value]) -> Result<Value, Error> {
    let (separator, max_splits, kwargs): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = separator.or(kwargs.get("sep")?);
    let max_splits = max_splits.or(kwargs.get("maxsplit")?);
    kwargs.assert_all_used()?;
    if separator == Some("") {
        return Err(failure("empty separator"));
    }
    let mut rest = text;
    let mut parts = Vec::new();
    loop {
        charge(state, 64)?;
        if separator.is_none() {
            rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        }
        let cut = match (separator, from_end) {
            _ if max_splits == Some(parts.len() as i64) => None,
            (Some(separator), false) => rest.split_once(separator),
            (None, false) => rest.split_once(is_space),
            (Some(separator), true) => rest.rsplit_once(separator).map(|(rest, part)| (part, rest)),
            (None, true) => rest.rsplit_once(is_space).map(|(rest, part)| (part, rest)),
        };
        let Some((part, left)) = cut else { break };
        parts.push(Value::from(part));
        rest = left;
    }
    if separator.is_some() || !rest.is_empty() {
        parts.push(rest.into());
    }
    if from_end {
        parts.reverse();
    }
    Ok(parts.into())
}
