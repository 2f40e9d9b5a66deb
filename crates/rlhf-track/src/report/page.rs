//! What a report shows. With one run a chart's lines are its metrics, and with several they are the runs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use serde_json::{Value, json};

use super::chart::{Chart, Series, figure};
use super::run::{CHARTS, Events, POLICY_KL, REFERENCE_KL, Run, is_of_a_reward};
use crate::console::duration;
use crate::metrics::is_core_score;
use crate::{Sample, Span};

/// The events that are marked on the curves, since they changed the run's course.
const ACTIONS: [&str; 4] = ["rollback", "target_kl", "not_finite", "all_rejected"];
const MOST_SOURCES: usize = 12;
/// A reward may name a detail after each row.
const MOST_REWARDS: usize = 60;
const MOST_CHARACTERS: usize = 4000;

type Groups<'a> = [(&'a str, &'a [Run])];

/// No group is empty.
pub fn render(title: &str, state: &str, groups: &Groups) -> Result<String> {
    let context = json!({
        "title": title,
        "state": state,
        "is_overlay": groups.len() > 1,
        "groups": groups.iter().map(|(label, runs)| describe(label, runs)).collect::<Vec<_>>(),
        "charts": charts(groups),
        "settings": settings(groups),
    });
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    Ok(environment.render_str(include_str!("page.html"), Serde(&context))?)
}

fn charts(groups: &Groups) -> Vec<Chart> {
    let runs = || groups.iter().flat_map(|(_, runs)| *runs);
    let steps = runs().map(|run| run.last_step).max().unwrap_or(0);
    let events =
        runs().flat_map(|run| ACTIONS.iter().filter_map(|kind| run.events.get(*kind))).flat_map(|(_, first)| first);
    let marks: Vec<(usize, &str, &str)> = events.map(|(step, event)| (*step, &*event.kind, &*event.message)).collect();
    let points =
        |runs: &[Run], metric: &str| runs.iter().filter_map(|run| run.series.get(metric)).flatten().copied().collect();
    let chart = |title: &str, metrics: &[&str]| {
        let (series, title) = if let [(_, runs)] = groups {
            let series = |(colour, metric): (usize, &&str)| Series {
                label: metric.to_string(),
                colour,
                points: points(runs, metric),
            };
            (metrics.iter().enumerate().map(series).collect(), title.to_owned())
        } else {
            let metric = metrics.iter().find(|metric| runs().any(|run| run.series.contains_key(**metric)))?;
            let series = |(colour, (label, runs)): (usize, &(&str, &[Run]))| Series {
                label: label.to_string(),
                colour,
                points: points(runs, metric),
            };
            (
                groups.iter().enumerate().map(series).collect(),
                if metrics.len() > 1 { format!("{title}: {metric}") } else { title.into() },
            )
        };
        Chart::new(&title, series, steps, runs().find_map(|run| target(&title, run)), &marks)
    };

    let sources: BTreeSet<&String> =
        runs().flat_map(|run| run.series.keys()).filter(|name| is_core_score(name)).collect();
    let validation =
        sources.into_iter().take(MOST_SOURCES).map(|name| chart(&format!("Validation: {}", source(name)), &[name]));
    // Every reward comes before any detail.
    let of_rewards = runs().flat_map(|run| run.series.keys()).filter(|name| is_of_a_reward(name));
    let of_rewards: BTreeSet<(usize, &String)> = of_rewards.map(|name| (name.matches('/').count(), name)).collect();
    let rewards = of_rewards
        .into_iter()
        .take(MOST_REWARDS)
        .map(|(_, name)| chart(&name.replacen("reward/", "Reward: ", 1).replacen("shaper/", "Shaper: ", 1), &[name]));
    let mut fixed = CHARTS.iter().map(|(title, metrics)| chart(title, metrics));
    validation.chain(fixed.next()).chain(rewards).chain(fixed).flatten().collect()
}

/// `val-core/arithmetic/acc/mean@1` as `arithmetic/acc`.
fn source(metric: &str) -> &str {
    metric.trim_start_matches("val-core/").rsplit_once('/').map_or(metric, |(source, _)| source)
}

fn target(chart: &str, run: &Run) -> Option<f64> {
    let controllers = || run.plugins.iter().find_map(|plugin| plugin["params"]["target_kl"].as_str()?.parse().ok());
    let target = match chart {
        POLICY_KL => run.settings.get("guard.target_kl")?.as_f64(),
        _ => chart.starts_with(REFERENCE_KL).then(controllers)?,
    };
    target.filter(|&target: &f64| (target as f32).is_finite())
}

/// Figures are means over the group's runs. Its events, answers and plugins are the first run's.
fn describe(label: &str, runs: &[Run]) -> Value {
    let first = &runs[0];
    let count = runs.len() as f64;
    let headline =
        first.series.keys().filter(|name| is_core_score(name)).take(3).map(|name| (source(name), name.as_str()));
    let changes = headline
        .chain([("reward", "critic/score/mean"), ("response length", "response_length/mean")])
        .filter_map(|(label, metric)| {
            let ends: Vec<[f64; 2]> = runs
                .iter()
                .filter_map(|run| run.series.get(metric))
                .map(|all| [0, all.len() - 1].map(|at| all[at][1].into()))
                .collect();
            let [from, to] =
                [0, 1].map(|end| figure(ends.iter().map(|ends| ends[end]).sum::<f64>() / ends.len() as f64));
            (!ends.is_empty()).then(|| json!({"label": label, "from": from, "to": to}))
        });

    let mut phases = BTreeMap::<&str, f64>::new();
    runs.iter()
        .flat_map(|run| &run.seconds)
        .for_each(|(phase, seconds)| *phases.entry(phase).or_default() += seconds / count);
    let total: f64 = phases.values().sum();
    let phase = |(colour, (name, seconds)): (usize, (&str, f64))| {
        let percent = format!("{:.1}", 100.0 * seconds / total);
        (seconds > 0.002 * total)
            .then(|| json!({"name": name, "colour": colour, "percent": percent, "time": duration(seconds)}))
    };
    let event = |(kind, (count, first)): (&String, &Events)| {
        let shown = first.iter().take(if kind == "rollback" { usize::MAX } else { 1 });
        let first: Vec<_> = shown.map(|(step, event)| json!([step, event.message])).collect();
        json!({"kind": kind, "count": count, "first": first})
    };
    json!({
        "label": label,
        "runs": runs.len(),
        "model": first.settings.get("model.path"),
        "steps": first.last_step,
        "time": duration(total),
        "changes": changes.collect::<Vec<_>>(),
        "phases": phases.into_iter().enumerate().filter_map(phase).collect::<Vec<_>>(),
        "events": first.events.iter().map(event).collect::<Vec<_>>(),
        "answers": answers(first),
        "plugins": first.plugins,
    })
}

/// The same prompts at the first and the latest validation; with none, the latest step's best and worst.
fn answers(run: &Run) -> Vec<Value> {
    let cut = |text: &str| {
        text.char_indices().nth(MOST_CHARACTERS).map_or(text.into(), |(at, _)| format!("{}…", &text[..at]))
    };
    let answer = |when: String, sample: &Sample| {
        let score = figure(sample.score);
        let text = cut(&sample.response);
        let span = |span: &Span| json!({"text": cut(&span.text), "trained": span.trained});
        let sequences: Vec<Value> = sample.conversation.iter().map(|spans| spans.iter().map(span).collect()).collect();
        let numbers = sample.details.iter().filter_map(|(name, value)| Some(json!([name, figure(value.as_f64()?)])));
        let notes = sample.details.iter().filter_map(|(name, value)| Some(json!([name, value.as_str()?])));
        let (numbers, notes): (Value, Value) = (numbers.collect(), notes.collect());
        json!({"when": when, "score": score, "text": text, "sequences": sequences, "numbers": numbers, "notes": notes})
    };
    let card = |Sample { prompt, ground_truth, .. }: &Sample, times: Vec<Value>| json!({"prompt": cut(prompt), "truth": ground_truth.as_deref().map(cut), "times": times});
    let Some((_, first)) = run.answers.first() else {
        let when = |sample: &Sample| format!("the {} of step {}", sample.kind, run.last_step);
        return run.extremes.iter().map(|sample| card(sample, vec![answer(when(sample), sample)])).collect();
    };
    let row = |sample @ Sample { prompt, .. }: &Sample| {
        let at = |(step, samples): &(usize, Vec<Sample>)| {
            Some(answer(format!("step {step}"), samples.iter().find(|s| s.prompt == *prompt)?))
        };
        card(sample, run.answers.iter().filter_map(at).collect())
    };
    first.iter().map(row).collect()
}

/// The settings on which the groups differ, with each group's values, and the rest with their one value. A group that
/// has no use for a setting does not differ on it.
fn settings(groups: &Groups) -> Value {
    let keys: BTreeSet<&String> = groups.iter().flat_map(|(_, runs)| runs[0].settings.keys()).collect();
    let mut shared = Vec::new();
    let mut differing = Vec::new();
    for key in keys {
        let text = |run: &Run| run.settings.get(key).map(|value| value.as_str().map_or(value.to_string(), Into::into));
        let cell = |runs: &[Run]| Vec::from_iter(runs.iter().filter_map(text).collect::<BTreeSet<_>>()).join(", ");
        let cells: Vec<String> = groups.iter().map(|(_, runs)| cell(runs)).collect();
        let values: BTreeSet<&String> = cells.iter().filter(|cell| !cell.is_empty()).collect();
        if values.len() > 1 { differing.push(json!([key, cells])) } else { shared.push(json!([key, values.first()])) }
    }
    json!({"shared": shared, "differing": differing})
}
