//! Parses a LaTeX answer into a canonical form, and separates any leading variable name and trailing unit.

use regex::Captures;

use super::units::Unit;
use crate::text::until_closing_brace;

/// Matches one character or command, which TeX accepts as an argument without braces.
const BARE_ARGUMENT: &str = r"([0-9A-Za-z]|\\[A-Za-z]+)";
/// Matches a text command that contains no number. Digits are allowed only in an exponent or as part of a word.
const TEXT: &str = r"\\(?:text|textrm|mbox|mathrm)\s*\{(?:[^{}0-9]|[A-Za-z][0-9]|\^-?[0-9]|\^\{-?[0-9]\})*\}";
const POWER: &str = r"\^(?:-?[0-9]|(?:\\text)?\{-?[0-9]\})";

pub struct Answer {
    /// The variable that the answer assigns to, such as the `x` of `x = 3`.
    pub name: Option<String>,
    /// Everything after the variable name, including any unit.
    pub whole: String,
    /// The amount and the unit separately, if the answer ends in a unit.
    pub quantity: Option<(String, Unit)>,
}

impl Answer {
    pub fn parse(text: &str) -> Self {
        let text = without_decoration(text);
        let assignment = pattern!(r"(?s)^((?:[A-Za-z]|\\[A-Za-z]+)(?:[0-9A-Za-z']|_\w|_\{{\w+\}})?)?\s*=([^=]*)$");
        let (name, text) = match assignment.captures(&text) {
            Some(found) => (found.get(1).map(|name| canonical(name.as_str())), found[2].trim().to_owned()),
            None => (None, text.clone()),
        };
        let with_unit = pattern!(r"(?s)^(.*?\S)\s*({TEXT}(?:{TEXT}|{POWER}|\\cdot|[\s/.]|/\s*[A-Za-z]+)*)$");
        let quantity =
            with_unit.captures(&text).and_then(|found| Some((canonical(&found[1]), Unit::parse(&found[2])?)));
        Self { name, whole: canonical(&text), quantity }
    }

    pub fn without_unit(&self) -> &str {
        self.quantity.as_ref().map_or(&self.whole, |(amount, _)| amount)
    }
}

/// Returns the argument of the last `\boxed`. An argument without braces extends to the end of the formula, or of the
/// text.
pub fn last_boxed(text: &str) -> Option<&str> {
    let after = text.rsplit_once(r"\boxed")?.1;
    let Some(rest) = after.trim_start().strip_prefix('{') else {
        let rest = after.strip_prefix(' ')?.trim_start();
        let mut tokens = pattern!(r"\\.|\{{[^{{}}]*\}}|\$").find_iter(rest);
        let end = tokens.find(|token| ["$", r"\)", r"\]"].contains(&token.as_str()));
        return Some(end.map_or(rest, |end| &rest[..end.start()]));
    };
    until_closing_brace(rest)
}

/// Replaces markup that does not affect the value, such as `\left`, `$` and degree signs, with a space. Deleting it
/// instead could join two numbers into one.
fn without_decoration(text: &str) -> String {
    // Outside a matrix, a double backslash is a single one that was escaped once too often.
    let has_rows = text.contains(r"\begin") && !text.contains(r"\\begin");
    let text = if has_rows { text.to_owned() } else { text.replace(r"\\", r"\") };
    let text = pattern!(r"\\[dt]frac").replace_all(&text, r"\frac").replace("{,}", ",").replace(r",\!", ",");
    let decoration =
        pattern!(r"\\\\|\\(?:left|right|displaystyle|q?quad)\b|\\[!,;: ]|\\?[$%]|\^\{{\\circ\}}|\^\\circ|[~°]");
    decoration.replace_all(&text, |found: &Captures| if &found[0] == r"\\" { r"\\" } else { " " }).trim().to_owned()
}

/// Rewrites LaTeX in a canonical form. The only spaces that remain separate two numbers, as in `1 1/2` and `1, 234`.
fn canonical(text: &str) -> String {
    let mut text = text.to_owned();
    for (pattern, replacement) in [
        (pattern!(r"\\(?:text|textrm|textbf|mbox|mathrm|mathbf)\s*\{{([^{{}}]*)\}}"), " $1 "),
        (pattern!(r"(\\sqrt(?:\s*\[[^\]]*\])?|\\frac|[\^_])\s*{BARE_ARGUMENT}"), "$1{$2}"),
        (pattern!(r"(\\frac\s*\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})\s*{BARE_ARGUMENT}"), "$1{$2}"),
        (pattern!(r"(^|[^0-9.])\.([0-9])"), "${1}0.$2"),
        // This removes a final full stop, but not the dots of `0.33...`.
        (pattern!(r"([^.])\.\s*$"), "$1"),
    ] {
        text = pattern.replace_all(&text, replacement).into_owned();
    }
    let mut joined = String::new();
    for word in text.split_whitespace() {
        let is_digit = |c: char| c.is_ascii_digit();
        if joined.strip_suffix(',').unwrap_or(&joined).ends_with(is_digit) && word.starts_with(is_digit) {
            joined.push(' ');
        }
        joined.push_str(word);
    }
    // A space between groups of three digits is a thousands separator, so it is removed.
    let grouped =
        pattern!(r"(^|[^0-9.])([1-9][0-9]{{0,2}}(?: [0-9]{{3}})+|[0-9]+\.(?:[0-9]{{3}} )+[0-9]{{1,3}})($|[^0-9/])");
    grouped.replace_all(&joined, |found: &Captures| [&found[1], &found[2].replace(' ', ""), &found[3]].concat()).into()
}
