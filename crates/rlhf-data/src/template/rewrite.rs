//! Rewrites a template's source for the Jinja2 behaviour that minijinja has no hook for: line endings, the `generation`
//! tag, and the operators `%`, `~` and `+`.

use anyhow::Result;
use minijinja::machinery::parse;
use minijinja::syntax::SyntaxConfig;
use serde_json::Value;

use super::filters::{ADD, CONCAT, MODULO};

/// A binary operator that is replaced by a filter.
struct Operator {
    /// The operator's name in minijinja's syntax tree.
    node_name: &'static str,
    sign: char,
    filter: &'static str,
}

/// Replaces `removed` bytes of the source at the offset `at` with `inserted`.
struct Edit {
    at: usize,
    removed: usize,
    inserted: String,
}

pub fn for_minijinja(source: &str, syntax: SyntaxConfig) -> Result<String> {
    // Jinja2 reads every line ending as LF.
    let mut source = with_generation_marks(&source.replace("\r\n", "\n").replace('\r', "\n"));
    let tree = serde_json::to_value(parse(&source, super::TEMPLATE_NAME, syntax)?)?;
    let mut operators = vec![
        Operator { node_name: "Rem", sign: '%', filter: MODULO },
        Operator { node_name: "Concat", sign: '~', filter: CONCAT },
    ];
    // `+` differs from Jinja2's only for strings that are marked `safe`.
    if tree.to_string().contains(r#""name":"safe""#) {
        operators.push(Operator { node_name: "Add", sign: '+', filter: ADD });
    }
    let mut edits = Vec::new();
    collect_operator_edits(&operators, &tree, &source, &mut edits);
    edits.sort_by_key(|edit| (edit.at, edit.removed));
    for edit in edits.into_iter().rev() {
        source.replace_range(edit.at..edit.at + edit.removed, &edit.inserted);
    }
    Ok(source)
}

pub const GENERATION_START: &str = "rlhf_generation_start";
pub const GENERATION_END: &str = "rlhf_generation_end";

/// Rewrites transformers' `{% generation %}` blocks, which mark the assistant's text. Each block's content is put
/// between two variables, which are set only when that text has to be located.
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

/// Collects the edits that turn `a % b` into `(a)|python_modulo(b)`, and likewise for the other operators. The syntax
/// tree is walked as JSON, in which a node is `{"inner": [fields, span]}`.
fn collect_operator_edits(operators: &[Operator], node: &Value, source: &str, edits: &mut Vec<Edit>) {
    if let Some(node_edits) = operator_edits(operators, node, source) {
        edits.extend(node_edits);
    }
    match node {
        Value::Array(items) => items.iter().for_each(|item| collect_operator_edits(operators, item, source, edits)),
        Value::Object(fields) => {
            fields.values().for_each(|field| collect_operator_edits(operators, field, source, edits))
        }
        _ => {}
    }
}

/// Returns the edits for one node, or `None` if it is not one of the `operators`.
fn operator_edits(operators: &[Operator], node: &Value, source: &str) -> Option<[Edit; 3]> {
    let offset = |node: &Value, name: &str| node["inner"][1][name].as_u64().map(|offset| offset as usize);
    let operator_of = |node: &Value| operators.iter().find(|operator| node["inner"][0]["op"] == operator.node_name);
    let Operator { sign, filter, .. } = operator_of(node)?;
    let left = &node["inner"][0]["left"];
    // A chain of filters needs no parentheses, and the parser limits how deeply they nest.
    let [open, close] = if operator_of(left).is_some() { ["", ""] } else { ["(", ")"] };
    let after_left = offset(left, "end_offset")?;
    let sign_at = after_left + source[after_left..].find(*sign)?;
    Some([
        Edit { at: offset(node, "start_offset")?, removed: 0, inserted: open.into() },
        Edit { at: sign_at, removed: 1, inserted: format!("{close}|{filter}(") },
        Edit { at: offset(node, "end_offset")?, removed: 0, inserted: ")".into() },
    ])
}
