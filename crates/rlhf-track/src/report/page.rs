//! Builds the data for the report's template. With one group of runs, a chart has a line for each metric. With several
//! groups, it has a line for each group.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use serde_json::{Value, json};

use super::chart::{Chart, EventMark, Series, format_number};
use super::run::{CHARTS, POLICY_KL, REFERENCE_KL, RunSummary, is_reward_metric};
use crate::console::duration;
use crate::metrics::is_core_score;
use crate::statistics::mean;
use crate::{ROLLBACK, Sample, TextSpan};

/// The kinds of event that are marked on the charts, because they changed the course of the run.
const MARKED_EVENTS: [&str; 4] = [ROLLBACK, "target_kl", "not_finite", "all_rejected"];
const MAX_VALIDATION_CHARTS: usize = 12;
/// A reward may return differently named details for every row, so their charts are limited.
const MAX_REWARD_CHARTS: usize = 60;
/// Longer prompts and responses are truncated.
const MAX_TEXT_CHARS: usize = 4000;

/// One or more runs that are shown under one label.
pub struct LabelledRuns<'a> {
    pub label: &'a str,
    pub runs: &'a [RunSummary],
}

/// Renders the page. `state` is the status badge beside the title, or empty for none.
pub fn render(title: &str, state: &str, groups: &[LabelledRuns]) -> Result<String> {
    let context = json!({
        "title": title,
        "state": state,
        "is_overlay": groups.len() > 1,
        "groups": groups.iter().map(group_summary).collect::<Vec<_>>(),
        "charts": charts(groups),
        "settings": settings(groups),
    });
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    Ok(environment.render_str(include_str!("page.html"), Serde(&context))?)
}

fn all_runs<'a>(groups: &[LabelledRuns<'a>]) -> impl Iterator<Item = &'a RunSummary> {
    groups.iter().flat_map(|group| group.runs)
}

/// Returns the charts in page order: validation, the total reward, each reward, and then the other fixed charts.
fn charts(groups: &[LabelledRuns]) -> Vec<Chart> {
    let steps = all_runs(groups).map(|run| run.last_step).max().unwrap_or(0);
    let marks = event_marks(groups);
    let mut charts = Vec::new();
    let mut add_chart = |title: &str, metrics: &[&str]| {
        if let Some((title, series)) = titled_series(groups, title, metrics) {
            let target = all_runs(groups).find_map(|run| target_kl(&title, run));
            charts.extend(Chart::new(&title, series, steps, target, &marks));
        }
    };

    let names: BTreeSet<&str> = all_runs(groups).flat_map(|run| run.series.keys()).map(String::as_str).collect();
    for name in names.iter().filter(|name| is_core_score(name)).take(MAX_VALIDATION_CHARTS) {
        add_chart(&format!("Validation: {}", validation_label(name)), &[name]);
    }
    let [(title, metrics), other_charts @ ..] = CHARTS;
    add_chart(title, metrics);
    let mut reward_names: Vec<&str> = names.into_iter().filter(|name| is_reward_metric(name)).collect();
    // Sorting by depth puts every reward before any detail.
    reward_names.sort_by_key(|name| name.matches('/').count());
    for name in reward_names.into_iter().take(MAX_REWARD_CHARTS) {
        add_chart(&name.replacen("reward/", "Reward: ", 1).replacen("shaper/", "Shaper: ", 1), &[name]);
    }
    for (title, metrics) in other_charts {
        add_chart(title, metrics);
    }
    charts
}

fn event_marks<'a>(groups: &[LabelledRuns<'a>]) -> Vec<EventMark<'a>> {
    let mut marks = Vec::new();
    for run in all_runs(groups) {
        for history in MARKED_EVENTS.iter().filter_map(|kind| run.events.get(*kind)) {
            for (step, event) in &history.first {
                marks.push(EventMark { step: *step, kind: &event.kind, message: &event.message });
            }
        }
    }
    marks
}

/// Returns a chart's full title and its lines. An overlay plots only the first of `metrics` that any run has.
fn titled_series(groups: &[LabelledRuns], title: &str, metrics: &[&str]) -> Option<(String, Vec<Series>)> {
    let series = |label: &str, colour: usize, runs: &[RunSummary], metric: &str| Series {
        label: label.into(),
        colour,
        points: runs.iter().filter_map(|run| run.series.get(metric)).flatten().copied().collect(),
    };
    if let [group] = groups {
        let lines = metrics.iter().enumerate().map(|(colour, metric)| series(metric, colour, group.runs, metric));
        return Some((title.into(), lines.collect()));
    }
    let metric = metrics.iter().find(|metric| all_runs(groups).any(|run| run.series.contains_key(**metric)))?;
    let title = if metrics.len() > 1 { format!("{title}: {metric}") } else { title.into() };
    let lines = groups.iter().enumerate().map(|(colour, group)| series(group.label, colour, group.runs, metric));
    Some((title, lines.collect()))
}

/// Shortens `val-core/arithmetic/acc/mean@1` to `arithmetic/acc`.
fn validation_label(metric: &str) -> &str {
    metric.trim_start_matches("val-core/").rsplit_once('/').map_or(metric, |(source, _)| source)
}

/// Returns the KL target to draw on a chart: the guard's for the policy KL, or a KL controller's for the reference KL.
fn target_kl(chart_title: &str, run: &RunSummary) -> Option<f64> {
    let target: f64 = if chart_title == POLICY_KL {
        run.settings.get("guard.target_kl")?.as_f64()?
    } else if chart_title.starts_with(REFERENCE_KL) {
        run.plugins.iter().find_map(|plugin| plugin["params"]["target_kl"].as_str()?.parse().ok())?
    } else {
        return None;
    };
    (target as f32).is_finite().then_some(target)
}

/// Summarises a group. Its numbers are means over its runs. Its events, samples and plugins are those of its first run.
fn group_summary(&LabelledRuns { label, runs }: &LabelledRuns) -> Value {
    let first_run = &runs[0];
    let mut phase_seconds = BTreeMap::<&str, f64>::new();
    for (phase, seconds) in runs.iter().flat_map(|run| &run.seconds) {
        *phase_seconds.entry(phase).or_default() += seconds / runs.len() as f64;
    }
    let total_seconds: f64 = phase_seconds.values().sum();
    let mut phases = Vec::new();
    for (colour, (name, seconds)) in phase_seconds.into_iter().enumerate() {
        if seconds > 0.002 * total_seconds {
            let percent = format!("{:.1}", 100.0 * seconds / total_seconds);
            phases.push(json!({"name": name, "colour": colour, "percent": percent, "time": duration(seconds)}));
        }
    }
    let mut events = Vec::new();
    for (kind, history) in &first_run.events {
        let shown = history.first.iter().take(if kind == ROLLBACK { usize::MAX } else { 1 });
        let first: Vec<Value> = shown.map(|(step, event)| json!([step, event.message])).collect();
        events.push(json!({"kind": kind, "count": history.count, "first": first}));
    }
    json!({
        "label": label,
        "runs": runs.len(),
        "model": first_run.settings.get("model.path"),
        "steps": first_run.last_step,
        "time": duration(total_seconds),
        "changes": headline_changes(runs),
        "phases": phases,
        "events": events,
        "answers": sample_cards(first_run),
        "plugins": first_run.plugins,
    })
}

/// Returns the first and last value of up to three validation scores, the reward and the response length.
fn headline_changes(runs: &[RunSummary]) -> Vec<Value> {
    let scores = runs[0].series.keys().filter(|name| is_core_score(name)).take(3);
    let scores = scores.map(|name| (validation_label(name), name.as_str()));
    let mut changes = Vec::new();
    for (label, metric) in scores.chain([("reward", "critic/score/mean"), ("response length", "response_length/mean")])
    {
        let curves: Vec<&Vec<[f32; 2]>> = runs.iter().filter_map(|run| run.series.get(metric)).collect();
        if curves.is_empty() {
            continue;
        }
        let from = mean(curves.iter().map(|points| f64::from(points[0][1])));
        let to = mean(curves.iter().map(|points| f64::from(points[points.len() - 1][1])));
        changes.push(json!({"label": label, "from": format_number(from), "to": format_number(to)}));
    }
    changes
}

/// Returns a card for each validation prompt, with its responses at the first and the latest validation. A run without
/// validation shows the best and worst responses of its latest step instead.
fn sample_cards(run: &RunSummary) -> Vec<Value> {
    let card = |sample: &Sample, responses: Vec<Value>| {
        let truth = sample.ground_truth.as_deref().map(truncate);
        json!({"prompt": truncate(&sample.prompt), "truth": truth, "times": responses})
    };
    let mut cards = Vec::new();
    let Some((_, first_samples)) = run.answers.first() else {
        for sample in &run.extremes {
            let when = format!("the {} of step {}", sample.kind, run.last_step);
            cards.push(card(sample, vec![response_entry(&when, sample)]));
        }
        return cards;
    };
    for first in first_samples {
        let mut responses = Vec::new();
        for (step, samples) in &run.answers {
            if let Some(sample) = samples.iter().find(|sample| sample.prompt == first.prompt) {
                responses.push(response_entry(&format!("step {step}"), sample));
            }
        }
        cards.push(card(first, responses));
    }
    cards
}

fn response_entry(when: &str, sample: &Sample) -> Value {
    let span = |span: &TextSpan| json!({"text": truncate(&span.text), "trained": span.trained});
    let sequences: Vec<Value> = sample.conversation.iter().map(|spans| spans.iter().map(span).collect()).collect();
    let mut numbers = Vec::new();
    let mut notes = Vec::new();
    for (name, value) in &sample.details {
        if let Some(number) = value.as_f64() {
            numbers.push(json!([name, format_number(number)]));
        } else if let Some(text) = value.as_str() {
            notes.push(json!([name, text]));
        }
    }
    json!({
        "when": when,
        "score": format_number(sample.score),
        "text": truncate(&sample.response),
        "sequences": sequences,
        "numbers": numbers,
        "notes": notes,
    })
}

fn truncate(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// Separates the settings on which the groups differ from those that they share. A group that lacks a setting does not
/// count as differing on it.
fn settings(groups: &[LabelledRuns]) -> Value {
    let keys: BTreeSet<&String> = groups.iter().flat_map(|group| group.runs[0].settings.keys()).collect();
    let mut shared = Vec::new();
    let mut differing = Vec::new();
    for key in keys {
        let cells: Vec<String> = groups.iter().map(|group| setting_cell(group.runs, key)).collect();
        let values: BTreeSet<&String> = cells.iter().filter(|cell| !cell.is_empty()).collect();
        if values.len() > 1 {
            differing.push(json!([key, cells]));
        } else {
            shared.push(json!([key, values.first()]));
        }
    }
    json!({"shared": shared, "differing": differing})
}

/// Lists the distinct values of one setting among `runs`.
fn setting_cell(runs: &[RunSummary], key: &str) -> String {
    let values = runs.iter().filter_map(|run| run.settings.get(key));
    let texts: BTreeSet<String> = values.map(|value| value.as_str().map_or(value.to_string(), Into::into)).collect();
    Vec::from_iter(texts).join(", ")
}
