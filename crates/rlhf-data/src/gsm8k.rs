//! Converts GSM8K (Cobbe et al. 2021, arXiv:2110.14168) to verl's schema, with the same values as verl's script.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, StructArray};
use parquet::arrow::ArrowWriter;

use crate::locate::locate;
use crate::trajectories::{verl_columns, writer_properties};
use crate::{ColumnOptions, Message, Row, read_rows};

pub const ON_THE_HUB: &str = "openai/gsm8k";
const INSTRUCTION: &str = "Let's think step by step and output the final answer after \"####\".";

/// Writes `train.parquet` and `test.parquet` to `out`, from the local copy `from` or else from the hub. Returns each
/// file's path and number of rows.
pub fn prepare(from: Option<&str>, out: &Path) -> Result<Vec<(PathBuf, usize)>> {
    // Both splits are checked before either is written.
    let mut splits = Vec::new();
    for split in ["train", "test"] {
        let problems = read_problems(from, split)?;
        if problems.is_empty() {
            continue;
        }
        let path = out.join(format!("{split}.parquet"));
        let bytes = to_parquet(&problems, split)?;
        let differs = std::fs::read(&path).is_ok_and(|existing| existing != bytes);
        ensure!(!differs, "{} already exists, with other contents; remove it, or choose another --out", path.display());
        splits.push(EncodedSplit { path, rows: problems.len(), bytes });
    }
    ensure!(!splits.is_empty(), "{} has no file with `train` or `test` in its name", from.unwrap_or(ON_THE_HUB));
    for EncodedSplit { path, bytes, .. } in &splits {
        let write = || {
            std::fs::create_dir_all(out)?;
            let partial = path.with_added_extension("partial");
            std::fs::write(&partial, bytes)?;
            std::fs::rename(&partial, path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(splits.into_iter().map(|split| (split.path, split.rows)).collect())
}

struct EncodedSplit {
    path: PathBuf,
    rows: usize,
    bytes: Vec<u8>,
}

fn read_problems(from: Option<&str>, split: &str) -> Result<Vec<Problem>> {
    let mut rows = Vec::new();
    for name in split_files(from, split)? {
        rows.extend(read_rows(&name, &ColumnOptions::default())?);
    }
    rows.iter().map(|row| Problem::from_row(row).with_context(|| row.origin.to_string())).collect()
}

fn split_files(from: Option<&str>, split: &str) -> Result<Vec<String>> {
    let Some(from) = from else { return Ok(vec![format!("hf://datasets/{ON_THE_HUB}/main/{split}-*")]) };
    let root = Path::new(from);
    let is_wanted = |path: &Path| {
        let within = path.strip_prefix(root).ok().filter(|_| root.is_dir()).or(path.file_name().map(Path::new));
        let name = within.unwrap_or(path).to_string_lossy().to_lowercase();
        // The published copies also contain a Socratic variant and models' solutions, which are skipped.
        name.contains(split) && !name.contains("socratic") && !name.contains("solutions")
    };
    Ok(locate(from, None)?
        .into_iter()
        .filter(|file| is_wanted(&file.path))
        .map(|file| file.path.to_string_lossy().into())
        .collect())
}

struct Problem {
    question: String,
    /// The worked solution, which ends in `#### NUMBER`.
    answer: String,
}

impl Problem {
    /// Reads a row that has the published columns, or one that is already in verl's schema.
    fn from_row(row: &Row) -> Result<Self> {
        let extra = row.extra_as_json();
        let question = extra["question"].as_str().or(row.prompt.last().map(|message| &*message.content));
        let answer = extra["answer"].as_str().or(row.ground_truth.as_deref()).filter(|answer| answer.contains("#### "));
        let (question, answer) =
            question.zip(answer).context("it has no `answer` that ends in `#### NUMBER`, so it is not GSM8K")?;
        Ok(Self { question: question.into(), answer: answer.into() })
    }

    fn row(&self) -> Row {
        Row {
            data_source: Some(ON_THE_HUB.into()),
            prompt: vec![Message::user(format!("{} {INSTRUCTION}", self.question))],
            ability: Some("math".into()),
            ground_truth: self.answer.rsplit("#### ").next().map(|number| number.trim().replace(',', "")),
            ..Row::default()
        }
    }
}

fn to_parquet(problems: &[Problem], split: &str) -> Result<Vec<u8>> {
    let texts =
        |field: fn(&Problem) -> &str| Arc::new(StringArray::from_iter_values(problems.iter().map(field))) as ArrayRef;
    let extra_info = StructArray::try_from(vec![
        ("split", Arc::new(StringArray::from(vec![split; problems.len()])) as ArrayRef),
        ("index", Arc::new(Int64Array::from_iter_values(0..problems.len() as i64))),
        ("answer", texts(|problem| &problem.answer)),
        ("question", texts(|problem| &problem.question)),
    ])?;
    let columns = verl_columns(&problems.iter().map(Problem::row).collect::<Vec<_>>(), Arc::new(extra_info))?;
    let batch = RecordBatch::try_from_iter(columns)?;
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(writer_properties()))?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}
