//! Changes a template's source where minijinja has no hook: line ends, one tag and three operators.

use anyhow::Result;
use minijinja::machinery::parse;
use minijinja::syntax::SyntaxConfig;
use serde_json::Value;

use super::filters::{ADD, CONCAT, MODULO};

pub fn for_minijinja(source: &str, syntax: SyntaxConfig) -> Result<String> {
    // Jinja2 reads every line end as LF.
    let mut source = with_generation_marks(&source.replace("\r\n", "\n").replace('\r', "\n"));
    let mut edits = Vec::new();
    let tree = serde_json::to_value(parse(&source, super::NAME, syntax)?)?;
    let mut operators = vec![("Rem", '%', MODULO), ("Concat", '~', CONCAT)];
    operators.extend(tree.to_string().contains(r#""name":"safe""#).then_some(("Add", '+', ADD)));
    as_filters(&operators, &tree, &source, &mut edits);
    edits.sort_by_key(|&(at, removed, _)| (at, removed));
    for (at, removed, text) in edits.into_iter().rev() {
        source.replace_range(at..at + removed, &text);
    }
    Ok(source)
}

pub const GENERATION_START: &str = "rlhf_generation_start";
pub const GENERATION_END: &str = "rlhf_generation_end";

/// transformers' own `{% generation %}` block marks the assistant's text. It becomes its content between two variables,
/// which are set only to find that text.
fn with_generation_marks(source: &str) -> String {
    let rewrite = |piece: &str| match piece.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches(|c: char| c.is_whitespace() || "-+".contains(c)) {
            "generation" => {
                let (before, after) = tag.split_once("generation").unwrap_or_default();
                format!("{before}with %}}{{{{ {GENERATION_START} }}}}{{% with{after}%}}{rest}")
            }
            "endgeneration" => {
                let (before, after) = tag.split_once("endgeneration").unwrap_or_default();
                format!("{before}endwith %}}{{{{ {GENERATION_END} }}}}{{% endwith{after}%}}{rest}")
            }
            _ => piece.to_owned(),
        },
        None => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// Turns `a % b` into `(a)|modulo(b)`, and other operators likewise. An edit is a place, the bytes removed there, and
/// the text put in. The syntax tree is walked as JSON, in which a node is `{"inner": [fields, span]}`.
fn as_filters(operators: &[(&str, char, &str)], node: &Value, source: &str, edits: &mut Vec<(usize, usize, String)>) {
    let offset = |node: &Value, end: &str| node["inner"][1][end].as_u64().map(|offset| offset as usize);
    let operator = |node: &Value| operators.iter().find(|(name, ..)| node["inner"][0]["op"] == *name);
    let edit = || {
        let &(_, sign, filter) = operator(node)?;
        let left = &node["inner"][0]["left"];
        // A chain of filters needs no brackets, of which the parser allows only so many.
        let [open, close] = if operator(left).is_some() { ["", ""] } else { ["(", ")"] };
        let after_left = offset(left, "end_offset")?;
        Some([
            (offset(node, "start_offset")?, 0, open.into()),
            (after_left + source[after_left..].find(sign)?, 1, format!("{close}|{filter}(")),
            (offset(node, "end_offset")?, 0, ")".into()),
        ])
    };
    edits.extend(edit().into_iter().flatten());
    match node {
        Value::Array(items) => items.iter().for_each(|item| as_filters(operators, item, source, edits)),
        Value::Object(fields) => fields.values().for_each(|field| as_filters(operators, field, source, edits)),
        _ => {}
    }
}
