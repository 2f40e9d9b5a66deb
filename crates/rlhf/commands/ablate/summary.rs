//! The table that ends an ablation, and `summary.csv`: one row for each variant, over its finished runs.

use std::path::Path;

use anyhow::{Context, Result};
use rlhf_track::statistics::{mean, variance};
use rlhf_track::{METRICS, Metrics, StepLog, console, report};

use super::variants::{Axis, Variant};
use crate::checkpoint::Manifest;

const TRAINING: [&str; 2] = ["critic/score/mean", "actor/loss"];

/// How one run ended.
struct Outcome {
    metric: String,
    score: f64,
    /// In its steps, without loading and validation.
    seconds: f64,
}

/// The main validation metric after the last step, as a mean over data sources; with none, that step's mean score or
/// loss.
fn outcome(run: &Path) -> Result<Outcome> {
    let mut last = Metrics::default();
    let mut seconds = 0.0;
    for line in StepLog::read(&run.join(METRICS))? {
        last = line.into();
        seconds += last.get("timing_s/step").unwrap_or(0.0);
    }
    let names: Vec<&str> = last.core_scores().map(|(name, _)| name).collect();
    let (metric, score) = match last.core_score() {
        Some(score) => (names.join(" & "), score),
        None => {
            TRAINING.into_iter().find_map(|name| Some((name.into(), last.get(name)?))).context("it has no steps")?
        }
    };
    Ok(Outcome { metric, score, seconds })
}

fn is_finished(run: &Path) -> bool {
    Manifest::read(run).is_ok_and(|manifest| manifest.is_some_and(|manifest| manifest.finished.is_some()))
}

pub fn write(axes: &[Axis], variants: &[Variant], seeds: u64, out: &Path) -> Result<()> {
    let names = axes.iter().map(|axis| axis.name.as_str());
    let mut table: Vec<Vec<String>> =
        vec![names.chain(["mean", "std", "seconds", "seeds", "failed", "metric"]).map(Into::into).collect()];
    let mut groups = Vec::new();
    for variant in variants {
        let finished = (0..seeds).map(|offset| variant.folder(offset, out)).filter(|run| is_finished(run));
        let read = |run: std::path::PathBuf| {
            outcome(&run).with_context(|| format!("cannot read the metrics in {}", run.display()))
        };
        let outcomes = finished.clone().map(read).collect::<Result<Vec<_>>>()?;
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
        groups.extend(
            (!outcomes.is_empty()).then(|| report::Group { label: variant.label.clone(), folders: finished.collect() }),
        );
        table.push([&variant.values[..], &cells].concat());
    }

    let path = out.join("summary.csv");
    let save = || {
        std::fs::create_dir_all(out)?;
        let mut writer = csv::Writer::from_path(&path)?;
        table.iter().try_for_each(|row| writer.write_record(row.iter().map(|cell| as_text(cell))))?;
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
    let page = out.join(report::FILE);
    report::write(&out.file_name().unwrap_or_default().to_string_lossy(), &groups, &page)?;
    console::note(format!("The table is also in {}, and the curves are in {}", path.display(), page.display()));
    Ok(())
}

/// A spreadsheet would take a cell that starts so for a formula.
fn as_text(cell: &str) -> String {
    let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r']) && cell.parse::<f64>().is_err();
    if is_formula { format!("'{cell}") } else { cell.into() }
}
