//! A LaTeX answer in one spelling, with the name before it and the unit after it set apart.

use regex::Captures;

use super::units::Unit;
use crate::text::braced;

/// One character or command, which TeX takes as an argument without braces.
const BARE: &str = r"([0-9A-Za-z]|\\[A-Za-z]+)";
/// Text with no number of its own. Digits may be a power, or part of a word.
const TEXT: &str = r"\\(?:text|textrm|mbox|mathrm)\s*\{(?:[^{}0-9]|[A-Za-z][0-9]|\^-?[0-9]|\^\{-?[0-9]\})*\}";
const POWER: &str = r"\^(?:-?[0-9]|(?:\\text)?\{-?[0-9]\})";

pub struct Answer {
    /// The `x` of `x = 3`.
    pub name: Option<String>,
    /// All that follows any name.
    pub whole: String,
    /// The same in two parts, if it ends in a unit.
    pub quantity: Option<(String, Unit)>,
}

impl Answer {
    pub fn parse(text: &str) -> Self {
        let text = without_decoration(text);
        let named = pattern!(r"(?s)^((?:[A-Za-z]|\\[A-Za-z]+)(?:[0-9A-Za-z']|_\w|_\{{\w+\}})?)?\s*=([^=]*)$");
        let (name, text) = match named.captures(&text) {
            Some(found) => (found.get(1).map(|name| canonical(name.as_str())), found[2].trim().to_owned()),
            None => (None, text.clone()),
        };
        let after = pattern!(r"(?s)^(.*?\S)\s*({TEXT}(?:{TEXT}|{POWER}|\\cdot|[\s/.]|/\s*[A-Za-z]+)*)$");
        let quantity = after.captures(&text).and_then(|found| Some((canonical(&found[1]), Unit::parse(&found[2])?)));
        Self { name, whole: canonical(&text), quantity }
    }

    pub fn without_unit(&self) -> &str {
        self.quantity.as_ref().map_or(&self.whole, |(amount, _)| amount)
    }
}

/// What the last `\boxed` holds. With no braces it runs to the end of the formula, or of the text.
pub fn last_boxed(text: &str) -> Option<&str> {
    let after = text.rsplit_once(r"\boxed")?.1;
    let Some(rest) = after.trim_start().strip_prefix('{') else {
        let rest = after.strip_prefix(' ')?.trim_start();
        let end =
            pattern!(r"\\.|\{{[^{{}}]*\}}|\$").find_iter(rest).find(|at| ["$", r"\)", r"\]"].contains(&at.as_str()));
        return Some(end.map_or(rest, |end| &rest[..end.start()]));
    };
    braced(rest)
}

/// Decoration becomes a space, so that it never joins two numbers.
fn without_decoration(text: &str) -> String {
    // Outside a matrix, a doubled backslash is one that was escaped once too often.
    let has_rows = text.contains(r"\begin") && !text.contains(r"\\begin");
    let text = if has_rows { text.to_owned() } else { text.replace(r"\\", r"\") };
    let text = pattern!(r"\\[dt]frac").replace_all(&text, r"\frac").replace("{,}", ",").replace(r",\!", ",");
    let decoration =
        pattern!(r"\\\\|\\(?:left|right|displaystyle|q?quad)\b|\\[!,;: ]|\\?[$%]|\^\{{\\circ\}}|\^\\circ|[~°]");
    decoration.replace_all(&text, |found: &Captures| if &found[0] == r"\\" { r"\\" } else { " " }).trim().to_owned()
}

/// The only spaces left are those that part two numbers, as in `1 1/2` and `1, 234`.
fn canonical(text: &str) -> String {
    let mut text = text.to_owned();
    for (pattern, replacement) in [
        (pattern!(r"\\(?:text|textrm|textbf|mbox|mathrm|mathbf)\s*\{{([^{{}}]*)\}}"), " $1 "),
        (pattern!(r"(\\sqrt(?:\s*\[[^\]]*\])?|\\frac|[\^_])\s*{BARE}"), "$1{$2}"),
        (pattern!(r"(\\frac\s*\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})\s*{BARE}"), "$1{$2}"),
        (pattern!(r"(^|[^0-9.])\.([0-9])"), "${1}0.$2"),
        // A full stop, but not the dots of `0.33...`.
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
    // A space between groups of three digits only makes them easier to read.
    let grouped =
        pattern!(r"(^|[^0-9.])([1-9][0-9]{{0,2}}(?: [0-9]{{3}})+|[0-9]+\.(?:[0-9]{{3}} )+[0-9]{{1,3}})($|[^0-9/])");
    grouped.replace_all(&joined, |found: &Captures| [&found[1], &found[2].replace(' ', ""), &found[3]].concat()).into()
}
