//! 1 if the last `Answer:` line holds the ground truth, else -1; the rule of DAPO (Yu et al. 2025, arXiv:2503.14476),
//! scored as verl's `math_dapo` scores it.
//!
//! Only the last 300 characters count. Both sides are normalised as for Minerva (Lewkowycz et al. 2022,
//! arXiv:2206.14858, appendix D), and compared as text. With no such line, a `\boxed{}` in the last 100 characters
//! must hold the ground truth letter for letter.

use regex::Regex;
use rlhf_core::{Needs, Params, Plugin, Report, Response, Result, Reward};

use crate::text::{braced, is_cut_number, last_characters, report_text};

/// What verl takes for the answer when there is no line with one.
const NO_ANSWER: &str = "[INVALID]";
/// Order matters in all of these lists, since each change may make a match for a later one.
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
    line: Regex,
    rewrites: Vec<(Regex, &'static str)>,
    whole_number: Regex,
}

impl Plugin for MathDapo {
    const NAME: &str = "math_dapo";
    const ABOUT: &str = "1 if the last `Answer:` line holds the ground truth, else -1";
    const NEEDS: Needs = Needs::GROUND_TRUTH;

    fn new(_: &Params) -> Result<Self> {
        let rewrites = REWRITTEN.iter().map(|&(pattern, with)| Ok((Regex::new(pattern)?, with)));
        Ok(Self {
            line: Regex::new(r"(?i)answer\s*:\s*(.+)")?,
            rewrites: rewrites.collect::<Result<_>>()?,
            whole_number: Regex::new(r"^,*\d[\d,]*$")?,
        })
    }
}

impl MathDapo {
    fn normalise(&self, text: &str) -> String {
        let nothing = |dropped| (dropped, "");
        let changes = ARTICLES.map(nothing).into_iter().chain(REPLACED).chain(DROPPED.split(' ').map(nothing));
        let result = text.rsplit('=').next().unwrap_or(text).to_owned();
        let text = changes.fold(result, |text, (from, to)| text.replace(from, to));
        let text = self.rewrites.iter().fold(text, |text, (pattern, with)| pattern.replace_all(&text, *with).into());
        let text = text.replace('$', "");
        if self.whole_number.is_match(&text) { text.replace(',', "") } else { text.trim().into() }
    }
}

impl Reward for MathDapo {
    const DATA_SOURCES: &[&str] = &["math_dapo", "math", "math_dapo_reasoning", "aime*"];

    fn score(&mut self, response: &Response, details: &mut Report) -> Result<f64> {
        let text = last_characters(response.text, 300);
        let truth = response.ground_truth.unwrap_or_default();
        let line = self.line.captures_iter(text).last();
        let line = line.filter(|line| !is_cut_number(response, &line[1], &text[line.get_match().end()..]));
        let stated = line.map_or(NO_ANSWER.into(), |line| self.normalise(&line[1]));
        let boxed = last_characters(text, 100).rsplit_once(r"\boxed{").and_then(|(_, rest)| braced(rest));
        let (answer, is_right) = match boxed.filter(|_| stated == NO_ANSWER) {
            Some(boxed) => (boxed, boxed == truth),
            None => (stated.as_str(), stated == self.normalise(truth)),
        };
        let score = if is_right { 1.0 } else { -1.0 };
        details.add("score", score);
        details.add("acc", is_right.into());
        report_text(answer, details);
        Ok(score)
    }
}
