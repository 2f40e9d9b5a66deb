//! The table that ends an ablation, and `summary.csv`: one row for each variant, over its finished runs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use rlhf_track::console;

use super::variants::{Axis, Variant};
use crate::folder::{METRICS, is_finished};
use crate::statistics::{mean, variance};

const TRAINING_SCORE: &str = "critic/score/mean";

/// How one run ended.
struct Outcome {
    metric: String,
    score: f64,
    /// In its steps, without loading and validation.
    seconds: f64,
}

/// The main validation metric after the last step, as a mean over data sources; with none, that step's mean score.
fn outcome(run: &Path) -> Result<Outcome> {
    let text = std::fs::read_to_string(run.join(METRICS))?;
    let steps: Vec<BTreeMap<String, Option<f64>>> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let last = steps.last().context("it has no steps")?;
    let named = |start: &str| -> (Vec<&str>, Vec<f64>) {
        let matching = last.iter().filter(|(name, _)| name.starts_with(start));
        matching.map(|(name, value)| (name.as_str(), value.unwrap_or(f64::NAN))).unzip()
    };
    let (names, scores) =
        Some(named("val-core/")).filter(|(names, _)| !names.is_empty()).unwrap_or_else(|| named(TRAINING_SCORE));
    let seconds = steps.iter().filter_map(|step| *step.get("timing_s/step")?).sum();
    Ok(Outcome { metric: names.join(" & "), score: mean(&scores), seconds })
}

pub fn write(axes: &[Axis], variants: &[Variant], seeds: u64, out: &Path) -> Result<()> {
    let names = axes.iter().map(|axis| axis.name.as_str());
    let mut table: Vec<Vec<String>> =
        vec![names.chain(["mean", "std", "seconds", "seeds", "failed", "metric"]).map(Into::into).collect()];
    for variant in variants {
        let finished = (0..seeds).map(|offset| variant.folder(offset, out)).filter(|run| is_finished(run));
        let read = |run: std::path::PathBuf| {
            outcome(&run).with_context(|| format!("cannot read the metrics in {}", run.display()))
        };
        let outcomes = finished.map(read).collect::<Result<Vec<_>>>()?;
        let (scores, seconds): (Vec<f64>, Vec<f64>) =
            outcomes.iter().map(|outcome| (outcome.score, outcome.seconds)).unzip();
        let number =
            |value: f64, digits: usize| if value.is_finite() { format!("{value:.digits$}") } else { String::new() };
        let spread = if scores.len() > 1 { variance(&scores).sqrt() } else { f64::NAN };
        let cells = [
            number(mean(&scores), 6),
            number(spread, 6),
            number(mean(&seconds), 2),
            outcomes.len().to_string(),
            (seeds - outcomes.len() as u64).to_string(),
            outcomes.first().map(|outcome| outcome.metric.clone()).unwrap_or_default(),
        ];
        table.push([&variant.values[..], &cells].concat());
    }

    let path = out.join("summary.csv");
    let save = || {
        std::fs::create_dir_all(out)?;
        let mut writer = csv::Writer::from_path(&path)?;
        table.iter().try_for_each(|row| writer.write_record(row))?;
        anyhow::Ok(writer.flush()?)
    };
    save().with_context(|| format!("cannot write {}", path.display()))?;

    console::result("");
    for row in &table {
        let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{:1$}", console::one_line(cell, 200), width(column)));
        console::result(cells.collect::<Vec<_>>().join("  ").trim_end());
    }
    console::note(format!("The table is also in {}", path.display()));
    Ok(())
}
