//! `rlhf data`

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use rlhf_data::{
    ChatOptions, Columns, Encoded, Prompt, Row, Shape, Split, Tokenizer, count_tokens, for_each_row, gsm8k, survey,
};
use rlhf_track::console::{self, one_line};
use serde_json::{Map, Value};

use crate::plan::adapter::locate_with_adapter;

const SHOWN_ROWS: usize = 3;
const SHOWN_NAMES: usize = 10;
const WIDTH: usize = 160;
/// A prompt of up to so many tokens is counted exactly, and shown whole.
const EXACT_TOKENS: usize = 1 << 15;

#[derive(Subcommand)]
pub enum Command {
    /// Print how a file, folder, glob or hub data set is understood, with a summary of its lengths
    Show {
        path: String,
        /// Print every row as one JSON object a line, in verl's schema
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Write GSM8K's train.parquet and test.parquet, as verl's script does
    Gsm8k {
        /// The folder to write them in
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// A local copy to convert, in place of the hub's: files with `train` or `test` in their names
        #[arg(long, value_name = "PATH")]
        from: Option<String>,
    },
}

#[derive(Args)]
pub struct Options {
    /// The column that holds the prompt, as data.prompt_key
    #[arg(long, value_name = "COLUMN", default_value = "prompt")]
    prompt_key: String,
    /// The column that holds the ground truth, as data.answer_key
    #[arg(long, value_name = "COLUMN")]
    answer_key: Option<String>,
    /// Take the rows as prompts, as data.ignore_responses
    #[arg(long)]
    ignore_responses: bool,
    /// Put before each prompt, as data.system_prompt
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Print the first row as this model will see it, with the trained tokens marked, and count tokens
    #[arg(long, value_name = "MODEL", conflicts_with = "json")]
    model: Option<String>,
    /// In place of the model's own, as data.chat_template
    #[arg(long, value_name = "FILE", requires = "model")]
    chat_template: Option<String>,
    /// Variables for the template, as data.template_args: '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", requires = "model", value_parser = object)]
    template_args: Option<Map<String, Value>>,
}

fn object(json: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(json)
}

impl Options {
    fn columns(&self) -> Columns {
        let prompt = self.prompt_key.clone();
        let answer = self.answer_key.clone();
        Columns {
            prompt,
            answer,
            ignores_responses: self.ignore_responses,
            shape: self.ignore_responses.then_some(Shape::Prompts),
            ..Columns::default()
        }
    }

    fn completed(&self, mut row: Row) -> Row {
        if let Some(text) = &self.system_prompt {
            row.add_system_prompt(text);
        }
        row
    }

    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let args = &self.template_args.clone().unwrap_or_default();
        let options = ChatOptions { template: self.chat_template.as_deref(), args };
        let Some(model) = &self.model else { return Ok(None) };
        let (base, adapter) = locate_with_adapter(model)?;
        Tokenizer::load_adapted(base.folder(), adapter.as_ref().map(|adapter| &*adapter.folder), options).map(Some)
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Show { path, json: true, options } => print_rows(&path, &options),
        Command::Show { path, json: false, options } => summarise(&path, &options),
        Command::Gsm8k { out, from } => {
            let written = gsm8k::prepare(from.as_deref(), &out)?;
            written
                .iter()
                .for_each(|(path, count)| console::result(format!("{count} problems are in {}", path.display())));
            Ok(())
        }
    }
}

fn print_rows(name: &str, options: &Options) -> Result<()> {
    let mut out = BufWriter::new(std::io::stdout());
    let printed = for_each_row(name, Split::Train, &options.columns(), &mut |row| {
        Ok(writeln!(out, "{}", Value::Object(options.completed(row).to_json()))?)
    });
    match printed.and_then(|()| Ok(out.flush()?)) {
        // As under `head`.
        Err(error)
            if error.downcast_ref().is_some_and(|error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

fn summarise(name: &str, options: &Options) -> Result<()> {
    let tokenizer = options.tokenizer()?;
    let mut summary = Summary::default();
    let unused = survey(name, &options.columns(), &mut |row| {
        let row = options.completed(row);
        summary.add(&row, tokenizer.as_ref()).with_context(|| row.origin.to_string())
    })?;
    summary.print(unused);
    Ok(())
}

#[derive(Default)]
struct Summary {
    /// Each file with its form, and its count of rows.
    files: Vec<(String, usize)>,
    columns: BTreeMap<String, usize>,
    sources: BTreeMap<String, usize>,
    lengths: BTreeMap<&'static str, Vec<u32>>,
    groups: HashSet<u64>,
    hasher: RandomState,
    rewards: Vec<f64>,
    first: Vec<(String, Map<String, Value>)>,
    /// The first prompt as the model sees it.
    seen: Option<String>,
    /// How many rows have none, one and two.
    transcripts: [usize; 3],
}

impl Summary {
    fn add(&mut self, row: &Row, tokenizer: Option<&Tokenizer>) -> Result<()> {
        let file = format!("{} ({})", row.origin.source.name, row.origin.source.form);
        let json = row.to_json();
        match self.files.last_mut() {
            Some((last, count)) if *last == file => *count += 1,
            _ => self.files.push((file, 1)),
        }
        json.keys().for_each(|column| *self.columns.entry(column.clone()).or_default() += 1);
        row.data_source.iter().for_each(|source| *self.sources.entry(source.clone()).or_default() += 1);
        if row.has_response() {
            let prompt = || format!("{:?}", json.get("prompt_ids").or(json.get("prompt")));
            self.groups.insert(self.hasher.hash_one(row.uid.clone().unwrap_or_else(prompt)));
            self.rewards.extend(row.reward);
        }

        let mut prompt_tokens = row.prompt_ids.as_ref().map(Vec::len);
        self.transcripts[row.transcripts.len()] += 1;
        if let Some(tokenizer) = tokenizer.filter(|_| !row.transcripts.is_empty()) {
            self.add_transcripts(row, tokenizer)?;
        } else if let Some(tokenizer) = tokenizer {
            let Prompt { ids, is_shortened, .. } = tokenizer.encode_prompt(row, EXACT_TOKENS)?;
            let tokens =
                if is_shortened { count_tokens(tokenizer, &tokenizer.render_prompt(row)?)? } else { ids.len() };
            prompt_tokens = Some(tokens);
            if row.prompt_ids.is_none() && row.templated_prompt.is_none() {
                tokenizer.require_whole_prompt(row, row.template_inputs())?;
            }
            if self.seen.is_none() {
                let text = tokenizer.decode_all(&ids[..ids.len().min(EXACT_TOKENS)])?;
                let about = if is_shortened { "about " } else { "" };
                let end = if tokens > EXACT_TOKENS { "(and so on)" } else { "(the response starts here)" };
                let response = row.response_ids.as_ref().map(|ids| {
                    let mask = row.response_mask.clone().unwrap_or(vec![true; ids.len()]);
                    marked(ids, &mask, tokenizer).map(|text| format!("\n{text}"))
                });
                let response = response
                    .transpose()?
                    .or(row.response.as_ref().map(|text| format!("\n⟦{text}⟧")))
                    .unwrap_or_default();
                self.seen = Some(format!(
                    "{}, as the model sees it, in {about}{tokens} tokens:\n{text}◀ {end}{response}",
                    row.origin
                ));
            }
        }
        let characters = row.prompt.iter().map(|message| message.content.chars().count()).sum();
        for (what, length) in [
            ("prompt characters", Some(characters).filter(|_| !row.prompt.is_empty())),
            ("prompt tokens", prompt_tokens),
            ("response characters", row.response.as_ref().map(|text| text.chars().count())),
            ("response tokens", row.response_ids.as_ref().map(Vec::len)),
        ] {
            length.into_iter().for_each(|length| self.lengths.entry(what).or_default().push(length as u32));
        }
        if self.first.len() < SHOWN_ROWS {
            self.first.push((row.origin.to_string(), json));
        }
        Ok(())
    }

    fn add_transcripts(&mut self, row: &Row, tokenizer: &Tokenizer) -> Result<()> {
        let mut shown = format!("{}, as the model sees it, with what is trained on between ⟦ and ⟧:", row.origin);
        for (transcript, side) in row.transcripts.iter().zip(["chosen", "rejected"]) {
            let Encoded { ids, mask, .. } =
                tokenizer.encode_transcript(transcript, row.template_inputs(), EXACT_TOKENS)?;
            self.lengths.entry("tokens").or_default().push(ids.len() as u32);
            self.lengths.entry("trained tokens").or_default().push(mask.iter().filter(|&&it| it).count() as u32);
            if self.seen.is_none() {
                shown += &if row.transcripts.len() > 1 { format!("\n{side}:\n") } else { "\n".into() };
                shown += &marked(&ids, &mask, tokenizer)?;
            }
        }
        self.seen.get_or_insert(shown);
        Ok(())
    }

    fn print(self, unused: Vec<String>) {
        let rows: usize = self.files.iter().map(|(_, count)| count).sum();
        console::result(match self.groups.len() {
            0 if self.transcripts[2] > 0 => format!("{rows} rows of pairs, for `rlhf dpo` and `rlhf reward`"),
            0 if self.transcripts[1] > 0 => format!("{rows} rows of demonstrations, for `rlhf sft`"),
            0 => format!("{rows} rows of prompts"),
            groups => format!("{rows} rows of stored trajectories, in {groups} groups"),
        });
        for (label, counts) in [("file", self.files), ("data source", self.sources.into_iter().collect())] {
            counts
                .iter()
                .take(SHOWN_NAMES)
                .for_each(|(name, count)| console::result(format!("{label}: {}, {count} rows", one_line(name, WIDTH))));
            if counts.len() > SHOWN_NAMES {
                console::result(format!("and {} more", counts.len() - SHOWN_NAMES));
            }
        }
        let column =
            |(name, count): (String, usize)| if count == rows { name } else { format!("{name} (in {count} rows)") };
        console::result(format!("columns: {}", self.columns.into_iter().map(column).collect::<Vec<_>>().join(", ")));
        if !unused.is_empty() {
            console::result(format!("columns that nothing uses: {}", one_line(&unused.join(", "), 10 * WIDTH)));
        }
        if !self.rewards.is_empty() {
            let sum: f64 = self.rewards.iter().sum();
            console::result(format!("rewards: sum {sum:.4}, mean {:.4}", sum / self.rewards.len() as f64));
        }

        console::result(format!("\n{:<20}{:>8}{:>8}{:>8}{:>8}", "length", "min", "median", "99%", "max"));
        for (what, mut lengths) in self.lengths {
            lengths.sort_unstable();
            let cells = [0, 50, 99, 100]
                .map(|percent| format!("{:>8}", lengths[((lengths.len() - 1) * percent).div_ceil(100)]));
            console::result(format!("{what:<20}{}", cells.concat()));
        }
        for (origin, fields) in self.first {
            console::result(format!("\n{}", one_line(&origin, WIDTH)));
            fields.iter().for_each(|(name, value)| {
                console::result(format!("  {name}: {}", one_line(&value.to_string(), WIDTH)))
            });
        }
        self.seen.iter().for_each(|seen| console::result(format!("\n{seen}")));
    }
}

/// The text, with each run of trained tokens in brackets.
fn marked(ids: &[u32], mask: &[bool], tokenizer: &Tokenizer) -> Result<String> {
    let tokens: Vec<(u32, bool)> = ids.iter().copied().zip(mask.iter().copied()).take(EXACT_TOKENS).collect();
    let show = |run: &[(u32, bool)]| {
        let text = tokenizer.decode_all(&run.iter().map(|(id, _)| *id).collect::<Vec<_>>())?;
        Ok(if run[0].1 { format!("⟦{text}⟧") } else { text })
    };
    tokens.chunk_by(|a, b| a.1 == b.1).map(show).collect()
}
