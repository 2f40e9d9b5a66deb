//! Scores 1 if the last `Answer:` line matches the ground truth, and -1 otherwise. This is DAPO's rule (Yu et al. 2025,
//! arXiv:2503.14476), and gives the same scores as verl's `math_dapo`.
//!
//! Only the last 300 characters are searched. The answer and the ground truth are normalised as for Minerva (Lewkowycz
//! et al. 2022, arXiv:2206.14858, appendix D), and compared as text. If there is no `Answer:` line, a `\boxed{}` in the
//! last 100 characters must contain exactly the ground truth.

use regex::Regex;
use rlhf_core::{Needs, Params, Plugin, Report, Response, Result, Reward};

use crate::text::{last_characters, may_be_truncated_number, report_answer_hash, until_closing_brace};

/// The placeholder that verl uses as the answer when there is no `Answer:` line.
const NO_ANSWER: &str = "[INVALID]";
/// Normalisation applies this list and the next three in order. The order within each matters too, because one
/// replacement can create a match for a later one.
const ARTICLES: [&str; 2] = ["an ", "a "];
const REPLACED: [(&str, &str); 8] = [
    (".$", "$"),
    (r"\$", ""),
    (r"\ ", ""),
    (" ", ""),
    ("mbox", "text"),
    (r",\text{and}", ","),
    (r"\text{and}", ","),
    (r"\text{m}", r"\text{}"),
];
const DROPPED: &str = "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits \
    cents degrees cm gm pounds meters meals edges students childrentickets multiples \\text{s} \\text{.} \\text{\ns} \
    \\text{}^2 \\text{}^3 \\text{\n} \\text{} \\mathrm{th} ^\\circ ^{\\circ} \\; ,\\! {,} \" \\dots";
const REWRITTEN: [(&str, &str); 7] = [
    (r".*?(\$.*?\$).*", "$1"),
    (r"\\text\{(.*?)\}", "$1"),
    (r"\\textbf\{(.*?)\}", "$1"),
    (r"\\overline\{(.*?)\}", "$1"),
    (r"\\boxed\{(.*)\}", "$1"),
    (r"frac([^{])(.)", "frac{$1}{$2}"),
    (r"sqrt([^{])", "sqrt{$1}"),
];

pub struct MathDapo {
    answer_line: Regex,
    rewrites: Vec<(Regex, &'static str)>,
    whole_number: Regex,
}

impl Plugin for MathDapo {
    const NAME: &str = "math_dapo";
    const ABOUT: &str = "1 if the last `Answer:` line matches the ground truth, else -1";
    const NEEDS: Needs = Needs::GROUND_TRUTH;

    fn new(_: &Params) -> Result<Self> {
        let rewrites = REWRITTEN.iter().map(|&(pattern, with)| Ok((Regex::new(pattern)?, with)));
        Ok(Self {
            answer_line: Regex::new(r"(?i)answer\s*:\s*(.+)")?,
            rewrites: rewrites.collect::<Result<_>>()?,
            whole_number: Regex::new(r"^,*\d[\d,]*$")?,
        })
    }
}

impl MathDapo {
    fn normalise(&self, text: &str) -> String {
        // Of an equation, only the right-hand side counts.
        let mut text = text.rsplit('=').next().unwrap_or(text).to_owned();
        for article in ARTICLES {
            text = text.replace(article, "");
        }
        for (from, to) in REPLACED {
            text = text.replace(from, to);
        }
        for dropped in DROPPED.split(' ') {
            text = text.replace(dropped, "");
        }
        for (pattern, replacement) in &self.rewrites {
            text = pattern.replace_all(&text, *replacement).into_owned();
        }
        let text = text.replace('$', "");
        if self.whole_number.is_match(&text) { text.replace(',', "") } else { text.trim().into() }
    }
}

impl Reward for MathDapo {
    const DATA_SOURCES: &[&str] = &["math_dapo", "math", "math_dapo_reasoning", "aime*"];

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let text = last_characters(response.text, 300);
        let truth = response.ground_truth.unwrap_or_default();
        let line = self.answer_line.captures_iter(text).last();
        let line = line.filter(|line| !may_be_truncated_number(response, &line[1], &text[line.get_match().end()..]));
        let stated = line.map_or(NO_ANSWER.into(), |line| self.normalise(&line[1]));
        let boxed = last_characters(text, 100).rsplit_once(r"\boxed{").and_then(|(_, rest)| until_closing_brace(rest));
        let (answer, is_correct) = match boxed {
            Some(boxed) if stated == NO_ANSWER => (boxed, boxed == truth),
            _ => (stated.as_str(), stated == self.normalise(truth)),
        };
        let score = if is_correct { 1.0 } else { -1.0 };
        details.add("score", score);
        details.add("acc", is_correct.into());
        report_answer_hash(answer, details);
        Ok(score)
    }
}
