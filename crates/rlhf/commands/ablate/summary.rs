//! Prints an ablation's results and writes them to `summary.csv`, with one row for each variant over its finished runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rlhf_track::statistics::{mean, variance};
use rlhf_track::{METRICS, Metrics, StepLog, console, report};

use super::variants::{Axis, Variant};
use rlhf_run::checkpoint::Manifest;

/// The metrics that a run without validation is compared by, in order of preference.
const FALLBACK_METRICS: [&str; 2] = ["critic/score/mean", "actor/loss"];

/// The final result of one run.
struct RunResult {
    metric: String,
    score: f64,
    /// The time spent in training steps, without loading and validation.
    seconds: f64,
}

/// Reads a run's core validation score after its last step, averaged over data sources. A run without validation gives
/// that step's mean score or loss instead.
fn read_result(run: &Path) -> Result<RunResult> {
    let mut last = Metrics::default();
    let mut seconds = 0.0;
    for line in StepLog::read(&run.join(METRICS))? {
        last = line.into();
        seconds += last.get("timing_s/step").unwrap_or(0.0);
    }
    let names: Vec<&str> = last.core_scores().map(|(name, _)| name).collect();
    let (metric, score) = match last.core_score() {
        Some(score) => (names.join(" & "), score),
        None => FALLBACK_METRICS
            .into_iter()
            .find_map(|name| Some((name.into(), last.get(name)?)))
            .context("it has no steps")?,
    };
    Ok(RunResult { metric, score, seconds })
}

fn is_finished(run: &Path) -> bool {
    Manifest::read(run).is_ok_and(|manifest| manifest.is_some_and(|manifest| manifest.finished.is_some()))
}

/// Writes `summary.csv` and the report to `out`, and prints the table.
pub fn write(axes: &[Axis], variants: &[Variant], seeds: u64, out: &Path) -> Result<()> {
    let names = axes.iter().map(|axis| axis.name.as_str());
    let header = names.chain(["mean", "std", "seconds", "seeds", "failed", "metric"]).map(Into::into).collect();
    let mut table: Vec<Vec<String>> = vec![header];
    let mut groups = Vec::new();
    for variant in variants {
        let finished: Vec<PathBuf> =
            (0..seeds).map(|offset| variant.folder(offset, out)).filter(|run| is_finished(run)).collect();
        let mut results = Vec::new();
        for run in &finished {
            results.push(read_result(run).with_context(|| format!("cannot read the metrics in {}", run.display()))?);
        }
        table.push([&variant.values[..], &result_cells(&results, seeds)].concat());
        if !finished.is_empty() {
            groups.push(report::RunGroup { label: variant.label.clone(), folders: finished });
        }
    }

    let path = out.join("summary.csv");
    let save = || {
        std::fs::create_dir_all(out)?;
        let mut writer = csv::Writer::from_path(&path)?;
        for row in &table {
            writer.write_record(row.iter().map(|cell| escape_formula(cell)))?;
        }
        anyhow::Ok(writer.flush()?)
    };
    save().with_context(|| format!("cannot write {}", path.display()))?;
    print_table(&table);

    let page = out.join(report::FILE);
    report::write(&out.file_name().unwrap_or_default().to_string_lossy(), &groups, &page)?;
    console::note(format!("The table is also in {}, and the curves are in {}", path.display(), page.display()));
    Ok(())
}

/// Returns a variant's cells from `mean` to `metric`. A statistic that is undefined is left empty.
fn result_cells(results: &[RunResult], seeds: u64) -> [String; 6] {
    let scores: Vec<f64> = results.iter().map(|result| result.score).collect();
    let std_dev = if scores.len() > 1 { variance(&scores).sqrt() } else { f64::NAN };
    let number =
        |value: f64, digits: usize| if value.is_finite() { format!("{value:.digits$}") } else { String::new() };
    [
        number(mean(&scores), 6),
        number(std_dev, 6),
        number(mean(results.iter().map(|result| result.seconds)), 2),
        results.len().to_string(),
        (seeds - results.len() as u64).to_string(),
        results.first().map(|result| result.metric.clone()).unwrap_or_default(),
    ]
}

fn print_table(table: &[Vec<String>]) {
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    console::result("");
    for row in table {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{:1$}", console::one_line(cell, 200), width(column)));
        console::result(cells.collect::<Vec<_>>().join("  ").trim_end());
    }
}

/// Prefixes a quote to a cell that a spreadsheet would otherwise evaluate as a formula.
fn escape_formula(cell: &str) -> String {
    let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r']) && cell.parse::<f64>().is_err();
    if is_formula { format!("'{cell}") } else { cell.into() }
}
