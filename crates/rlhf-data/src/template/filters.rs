//! The filters and tests that minijinja lacks, or that behave differently in Jinja2 and transformers.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, context};

use super::python::{self, ValueFormatter};
use super::{charge, failure, methods};

/// The names of the filters to which the operators `%`, `~` and `+` are rewritten.
pub const MODULO: &str = "python_modulo";
pub const CONCAT: &str = "python_concat";
pub const ADD: &str = "python_add";

pub fn add_to(environment: &mut Environment) {
    use ValueKind::{Map, Seq, String as Text, Undefined};
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| matches!(value.kind(), Text | Seq | Map | Undefined));
    environment.add_filter("tojson", to_json);
    environment.add_filter(MODULO, modulo);
    environment.add_filter(ADD, add);
    environment.add_filter(CONCAT, |state: &State, left: &Value, right: &Value| {
        Ok::<_, Error>([python::str(state, left)?, python::str(state, right)?].concat())
    });
    environment.add_filter("string", |state: &State, value: &Value| python::str(state, value).map(String::from));
    environment.add_filter("join", join);
    environment.add_filter("trim", |state: &mut State, value: &Value, characters: Rest<Value>| {
        let text = if value.kind() == Text { value.clone() } else { python::str(state, value)?.into_owned().into() };
        methods::call(state, &text, "strip", &characters)
    });
    environment.add_filter("center", |state: &mut State, text: String, width: Option<usize>| {
        methods::call(state, &text.into(), "center", &[width.unwrap_or(80).into()])
    });
    environment.add_filter("truncate", truncate);
    environment.add_filter("wordcount", |text: String| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count()
    });
}

/// transformers' `tojson` filter, which calls `json.dumps` and takes its positional arguments in this order.
fn to_json(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    kwargs: Kwargs,
) -> Result<String, Error> {
    let given = |name: &str| kwargs.get::<Option<Value>>(name);
    let indent = match indent.or(given("indent")?) {
        Some(indent) if indent.is_integer() => {
            let width = indent.as_usize().unwrap_or(0);
            charge(state, width)?;
            Some(" ".repeat(width))
        }
        indent => indent.map(|indent| indent.to_string()),
    };
    let separators = match kwargs.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| failure("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = ensure_ascii.or(given("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let sort_keys = given("sort_keys")?.is_some_and(|flag| flag.is_true());
    kwargs.assert_all_used()?;
    ValueFormatter { json: true, ensure_ascii, sort_keys, indent, separators }.format(state, value)
}

/// Python's `%`, which formats if its left operand is a string.
fn modulo(state: &mut State, left: Value, right: Value) -> Result<Value, Error> {
    if left.kind() != ValueKind::String {
        return state.env().compile_expression("left % right")?.eval(context! { left, right });
    }
    let arguments = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right] };
    state.apply_filter("format", &[vec![left], arguments].concat())
}

/// Jinja2's `+`. Even with autoescaping off, it escapes a string that is added to one marked `safe`.
fn add(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    const ESCAPES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    let escaped = |value: &Value| {
        let escapes = ESCAPES.iter().filter(|_| !value.is_safe());
        escapes.fold(value.to_string(), |text, (sign, name)| text.replace(*sign, name))
    };
    match left.as_str().zip(right.as_str()) {
        Some(_) if left.is_safe() || right.is_safe() => Ok(Value::from_safe_string(escaped(&left) + &escaped(&right))),
        Some((left, right)) => Ok([left, right].concat().into()),
        None => state.env().compile_expression("left + right")?.eval(context! { left, right }),
    }
}

/// Jinja2's `truncate` filter. minijinja's version accepts only keyword arguments, so positional ones are converted.
fn truncate(state: &mut State, text: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args = args.into_values();
    let (positional, kwargs): (&[Value], Kwargs) = from_args(&args)?;
    let argument =
        |(at, name): (usize, &'static str)| Some((name, positional.get(at).cloned().or(kwargs.get(name).ok()?)?));
    let arguments = ["length", "killwords", "end", "leeway"].into_iter().enumerate().filter_map(argument);
    minijinja_contrib::filters::truncate(state, text, arguments.collect())
}

fn join(state: &mut State, items: Value, separator: Option<String>, kwargs: Kwargs) -> Result<String, Error> {
    let separator = separator.or(kwargs.get("d")?).unwrap_or_default();
    let items = match kwargs.get::<Option<Value>>("attribute")? {
        Some(name) => state.apply_filter("map", &[items, Kwargs::from_iter([("attribute", name)]).into()])?,
        None => items,
    };
    kwargs.assert_all_used()?;
    let mut texts = Vec::new();
    for item in items.try_iter()? {
        let text = python::str(state, &item)?;
        charge(state, 64 + separator.len() + text.len())?;
        texts.push(text.into_owned());
    }
    Ok(texts.join(&separator))
}
