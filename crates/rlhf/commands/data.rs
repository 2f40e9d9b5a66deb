//! `rlhf data`: shows how a dataset is parsed and tokenized, and prepares GSM8K.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use rlhf_data::{
    ChatOptions, ColumnOptions, EncodedPrompt, EncodedTranscript, Row, RowKind, Split, Tokenizer, estimate_token_count,
    for_each_row, gsm8k, scan_training_rows,
};
use rlhf_track::console::{self, one_line};
use serde_json::{Map, Value};

use rlhf_run::pretrained::locate_with_adapter;

const SHOWN_ROWS: usize = 3;
const SHOWN_NAMES: usize = 10;
const LINE_WIDTH: usize = 160;
/// Prompts up to this length are counted exactly and shown in full. The length of longer ones is estimated.
const MAX_EXACT_TOKENS: usize = 1 << 15;

#[derive(Subcommand)]
pub enum Command {
    /// Show how a file, folder, glob or hub dataset is parsed, with a summary of its lengths
    Show {
        path: String,
        /// Print every row as one line of JSON, in verl's schema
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
        /// Convert a local copy instead of the hub's: files with `train` or `test` in their names
        #[arg(long, value_name = "PATH")]
        from: Option<String>,
    },
}

#[derive(Args)]
pub struct Options {
    /// The column that holds the prompt, like data.prompt_key
    #[arg(long, value_name = "COLUMN", default_value = "prompt")]
    prompt_key: String,
    /// The column that holds the ground truth, like data.answer_key
    #[arg(long, value_name = "COLUMN")]
    answer_key: Option<String>,
    /// Read only the prompts, like data.ignore_responses
    #[arg(long)]
    ignore_responses: bool,
    /// A system message to put before each prompt, like data.system_prompt
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Print the first row as this model will see it, with the trained tokens marked, and count tokens
    #[arg(long, value_name = "MODEL", conflicts_with = "json")]
    model: Option<String>,
    /// A chat template to use instead of the model's, like data.chat_template
    #[arg(long, value_name = "FILE", requires = "model")]
    chat_template: Option<String>,
    /// Variables for the chat template, like data.template_args: '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", requires = "model", value_parser = parse_json_object)]
    template_args: Option<Map<String, Value>>,
}

fn parse_json_object(json: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(json)
}

impl Options {
    fn columns(&self) -> ColumnOptions {
        ColumnOptions {
            prompt: self.prompt_key.clone(),
            answer: self.answer_key.clone(),
            ignores_responses: self.ignore_responses,
            shape: self.ignore_responses.then_some(RowKind::Prompts),
            ..ColumnOptions::default()
        }
    }

    fn with_system_prompt(&self, mut row: Row) -> Row {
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
            for (path, count) in gsm8k::prepare(from.as_deref(), &out)? {
                console::result(format!("{count} problems are in {}", path.display()));
            }
            Ok(())
        }
    }
}

fn print_rows(name: &str, options: &Options) -> Result<()> {
    let mut out = BufWriter::new(std::io::stdout());
    let printed = for_each_row(name, Split::Train, &options.columns(), &mut |row| {
        Ok(writeln!(out, "{}", Value::Object(options.with_system_prompt(row).to_json()))?)
    });
    match printed.and_then(|()| Ok(out.flush()?)) {
        // A closed pipe, as after `| head`, is not an error.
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
    let unused = scan_training_rows(name, &options.columns(), &mut |row| {
        let row = options.with_system_prompt(row);
        summary.add(&row, tokenizer.as_ref()).with_context(|| row.origin.to_string())
    })?;
    summary.print(unused);
    Ok(())
}

/// The statistics that `rlhf data show` collects over all rows.
#[derive(Default)]
struct Summary {
    /// Each file's name and format, with its number of rows.
    files: Vec<(String, usize)>,
    /// The number of rows that have each column.
    columns: BTreeMap<String, usize>,
    /// The number of rows of each data source.
    sources: BTreeMap<String, usize>,
    /// Every row's length, by what was measured.
    lengths: BTreeMap<&'static str, Vec<u32>>,
    /// A hash of each group of stored trajectories.
    groups: HashSet<u64>,
    hasher: RandomState,
    rewards: Vec<f64>,
    /// The origin and the fields of each of the first rows.
    first_rows: Vec<(String, Map<String, Value>)>,
    /// The first row as the model sees it.
    model_view: Option<String>,
    has_demonstrations: bool,
    has_pairs: bool,
}

impl Summary {
    fn add(&mut self, row: &Row, tokenizer: Option<&Tokenizer>) -> Result<()> {
        let file = format!("{} ({})", row.origin.source.name, row.origin.source.form);
        let json = row.to_json();
        match self.files.last_mut() {
            Some((last, count)) if *last == file => *count += 1,
            _ => self.files.push((file, 1)),
        }
        for column in json.keys() {
            *self.columns.entry(column.clone()).or_default() += 1;
        }
        if let Some(source) = &row.data_source {
            *self.sources.entry(source.clone()).or_default() += 1;
        }
        if row.has_response() {
            let prompt = || format!("{:?}", json.get("prompt_ids").or(json.get("prompt")));
            self.groups.insert(self.hasher.hash_one(row.uid.clone().unwrap_or_else(prompt)));
            self.rewards.extend(row.reward);
        }

        self.has_demonstrations |= row.transcripts.len() == 1;
        self.has_pairs |= row.transcripts.len() == 2;

        let mut prompt_tokens = row.prompt_ids.as_ref().map(Vec::len);
        if let Some(tokenizer) = tokenizer {
            if row.transcripts.is_empty() {
                prompt_tokens = Some(self.tokenize_prompt(row, tokenizer)?);
            } else {
                self.add_transcripts(row, tokenizer)?;
            }
        }
        if let Some(tokens) = prompt_tokens {
            self.add_length("prompt tokens", tokens);
        }
        if !row.prompt.is_empty() {
            self.add_length(
                "prompt characters",
                row.prompt.iter().map(|message| message.content.chars().count()).sum(),
            );
        }
        if let Some(text) = &row.response {
            self.add_length("response characters", text.chars().count());
        }
        if let Some(ids) = &row.response_ids {
            self.add_length("response tokens", ids.len());
        }
        if self.first_rows.len() < SHOWN_ROWS {
            self.first_rows.push((row.origin.to_string(), json));
        }
        Ok(())
    }

    fn add_length(&mut self, what: &'static str, length: usize) {
        self.lengths.entry(what).or_default().push(length as u32);
    }

    /// Checks a row's prompt against the chat template, and returns its number of tokens.
    fn tokenize_prompt(&mut self, row: &Row, tokenizer: &Tokenizer) -> Result<usize> {
        let EncodedPrompt { ids, is_shortened, .. } = tokenizer.encode_prompt(row, MAX_EXACT_TOKENS)?;
        let tokens =
            if is_shortened { estimate_token_count(tokenizer, &tokenizer.render_prompt(row)?)? } else { ids.len() };
        if row.needs_chat_template() {
            tokenizer.require_whole_prompt(row, row.template_inputs())?;
        }
        if self.model_view.is_none() {
            let text = tokenizer.decode_with_special_tokens(&ids[..ids.len().min(MAX_EXACT_TOKENS)])?;
            let about = if is_shortened { "about " } else { "" };
            let end = if tokens > MAX_EXACT_TOKENS { "(and so on)" } else { "(the response starts here)" };
            let response = stored_response_view(row, tokenizer)?;
            let view =
                format!("{}, as the model sees it, in {about}{tokens} tokens:\n{text}◀ {end}{response}", row.origin);
            self.model_view = Some(view);
        }
        Ok(tokens)
    }

    fn add_transcripts(&mut self, row: &Row, tokenizer: &Tokenizer) -> Result<()> {
        let mut view = format!("{}, as the model sees it, with what is trained on between ⟦ and ⟧:", row.origin);
        for (transcript, side) in row.transcripts.iter().zip(["chosen", "rejected"]) {
            let EncodedTranscript { ids, mask, .. } =
                tokenizer.encode_transcript(transcript, row.template_inputs(), MAX_EXACT_TOKENS)?;
            self.add_length("tokens", ids.len());
            self.add_length("trained tokens", mask.iter().filter(|&&is_trained| is_trained).count());
            if self.model_view.is_none() {
                view += &if row.transcripts.len() > 1 { format!("\n{side}:\n") } else { "\n".into() };
                view += &decode_with_mask(&ids, &mask, tokenizer)?;
            }
        }
        self.model_view.get_or_insert(view);
        Ok(())
    }

    fn print(self, unused: Vec<String>) {
        let rows: usize = self.files.iter().map(|(_, count)| count).sum();
        console::result(match self.groups.len() {
            0 if self.has_pairs => format!("{rows} rows of pairs, for `rlhf dpo` and `rlhf reward`"),
            0 if self.has_demonstrations => format!("{rows} rows of demonstrations, for `rlhf sft`"),
            0 => format!("{rows} rows of prompts"),
            groups => format!("{rows} rows of stored trajectories, in {groups} groups"),
        });
        for (label, counts) in [("file", self.files), ("data source", self.sources.into_iter().collect())] {
            for (name, count) in counts.iter().take(SHOWN_NAMES) {
                console::result(format!("{label}: {}, {count} rows", one_line(name, LINE_WIDTH)));
            }
            if counts.len() > SHOWN_NAMES {
                console::result(format!("and {} more", counts.len() - SHOWN_NAMES));
            }
        }
        let column =
            |(name, count): (String, usize)| if count == rows { name } else { format!("{name} (in {count} rows)") };
        console::result(format!("columns: {}", self.columns.into_iter().map(column).collect::<Vec<_>>().join(", ")));
        if !unused.is_empty() {
            console::result(format!("columns that nothing uses: {}", one_line(&unused.join(", "), 10 * LINE_WIDTH)));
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
        for (origin, fields) in self.first_rows {
            console::result(format!("\n{}", one_line(&origin, LINE_WIDTH)));
            for (name, value) in fields {
                console::result(format!("  {name}: {}", one_line(&value.to_string(), LINE_WIDTH)));
            }
        }
        if let Some(view) = self.model_view {
            console::result(format!("\n{view}"));
        }
    }
}

/// Returns a row's stored response on a new line with its trained tokens marked, or nothing if it has no response.
fn stored_response_view(row: &Row, tokenizer: &Tokenizer) -> Result<String> {
    if let Some(ids) = &row.response_ids {
        let mask = row.response_mask.clone().unwrap_or(vec![true; ids.len()]);
        return Ok(format!("\n{}", decode_with_mask(ids, &mask, tokenizer)?));
    }
    Ok(row.response.as_ref().map(|text| format!("\n⟦{text}⟧")).unwrap_or_default())
}

/// Decodes tokens, and puts each stretch of trained tokens between `⟦` and `⟧`.
fn decode_with_mask(ids: &[u32], mask: &[bool], tokenizer: &Tokenizer) -> Result<String> {
    let tokens: Vec<(u32, bool)> = ids.iter().copied().zip(mask.iter().copied()).take(MAX_EXACT_TOKENS).collect();
    let show = |run: &[(u32, bool)]| {
        let text = tokenizer.decode_with_special_tokens(&run.iter().map(|(id, _)| *id).collect::<Vec<_>>())?;
        Ok(if run[0].1 { format!("⟦{text}⟧") } else { text })
    };
    tokens.chunk_by(|a, b| a.1 == b.1).map(show).collect()
}
