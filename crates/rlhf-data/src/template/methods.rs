//! The methods of Python's strings, lists and dicts that minijinja's `pycompat` lacks, or has with fewer arguments.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback as pycompat;

use super::{charge, failure};

pub fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.kind(), method) {
        (ValueKind::String, _) => of_text(state, value, method, args),
        (ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let place = value.try_iter()?.position(|item| item == *wanted);
            place.map(Value::from).ok_or_else(|| failure(format!("{wanted:?} is not in the list")))
        }
        _ => pycompat(state, value, method, args),
    }
}

fn of_text(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let text = value.as_str().unwrap_or_default();
    let one_text = || from_args::<(&str,)>(args).map(|(text,)| text);
    Ok(match method {
        "strip" | "lstrip" | "rstrip" if args.iter().all(Value::is_none) => match method {
            "strip" => text.trim_matches(is_space).into(),
            "lstrip" => text.trim_start_matches(is_space).into(),
            _ => text.trim_end_matches(is_space).into(),
        },
        "split" | "rsplit" => split(state, text, method == "rsplit", args)?,
        "partition" | "rpartition" => {
            let separator = one_text()?;
            let parts =
                match if method == "partition" { text.split_once(separator) } else { text.rsplit_once(separator) } {
                    Some((before, after)) => [before, separator, after],
                    None if method == "partition" => [text, "", ""],
                    None => ["", "", text],
                };
            Tuple::from(parts.map(Value::from)).into()
        }
        "removeprefix" => text.strip_prefix(one_text()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(one_text()?).unwrap_or(text).into(),
        "index" | "rindex" => match of_text(state, value, &method.replace("index", "find"), args)? {
            place if place.as_i64() == Some(-1) => return Err(failure("substring not found")),
            place => place,
        },
        "find" | "rfind" | "count" | "startswith" | "endswith" if args.len() > 1 => {
            let (_, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
            let length = text.chars().count() as i64;
            let [start, end] = [start.unwrap_or(0), end.unwrap_or(length)]
                .map(|at| if at < 0 { at + length } else { at }.clamp(0, length) as usize);
            let part: String = text.chars().take(end).skip(start).collect();
            let found = pycompat(state, &part.into(), method, &args[..1])?;
            let place = found.as_usize().filter(|_| method.ends_with("find"));
            place.map_or(found, |place| (start + place).into())
        }
        "ljust" | "rjust" | "center" | "zfill" => {
            let (width, fill): (usize, Option<char>) = from_args(args)?;
            let missing = width.saturating_sub(text.chars().count());
            let (left, sign) = match method {
                "ljust" => (0, 0),
                "center" => (missing / 2 + (missing & width & 1), 0),
                _ => (missing, usize::from(method == "zfill" && text.starts_with(['+', '-']))),
            };
            charge(state, missing)?;
            let fill = fill.unwrap_or(if method == "zfill" { '0' } else { ' ' }).to_string();
            [&text[..sign], &fill.repeat(left), &text[sign..], &fill.repeat(missing - left)].concat().into()
        }
        "title" => title(text).into(),
        "istitle" => (text == title(text) && text.chars().any(char::is_uppercase)).into(),
        "casefold" => text.to_lowercase().replace('ß', "ss").into(),
        "swapcase" => text.chars().map(|c| with_case(c, c.is_lowercase())).collect::<String>().into(),
        "isdecimal" => pycompat(state, value, "isdigit", args)?,
        _ => pycompat(state, value, method, args)?,
    })
}

/// Python counts ASCII's four separators too.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn with_case(c: char, is_upper: bool) -> String {
    if is_upper { c.to_uppercase().collect() } else { c.to_lowercase().collect() }
}

/// A word starts after anything but a letter.
fn title(text: &str) -> String {
    let follows_letter = [false].into_iter().chain(text.chars().map(|c| c.is_lowercase() || c.is_uppercase()));
    text.chars().zip(follows_letter).map(|(c, follows_letter)| with_case(c, !follows_letter)).collect()
}

fn split(state: &State, text: &str, from_end: bool, args: &[Value]) -> Result<Value, Error> {
    let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = separator.or(named.get("sep")?);
    let most = most.or(named.get("maxsplit")?);
    named.assert_all_used()?;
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
            _ if most == Some(parts.len() as i64) => None,
            (Some(separator), false) => rest.split_once(separator),
            (None, false) => rest.split_once(is_space),
            (Some(separator), true) => rest.rsplit_once(separator).map(|(rest, part)| (part, rest)),
            (None, true) => rest.rsplit_once(is_space).map(|(rest, part)| (part, rest)),
        };
        let Some((part, left)) = cut else { break };
        parts.push(Value::from(part));
        rest = left;
    }
    parts.extend((separator.is_some() || !rest.is_empty()).then(|| rest.into()));
    if from_end {
        parts.reverse();
    }
    Ok(parts.into())
}
