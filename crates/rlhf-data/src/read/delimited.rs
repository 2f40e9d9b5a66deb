//! Reads CSV and TSV as spreadsheets save them.
//!
//! The `csv` crate is not used because it accepts stray and unclosed quotes. It would silently drop quotation marks
//! from a prompt, or read the rest of a file into one cell.

use std::io::{BufRead, Cursor};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::text::TextFile;
use super::{DataFile, OnRecord, Origin};
use crate::hub::names::extension;
use crate::record::same_name;
use crate::{ColumnOptions, limits};

#[derive(Clone, Copy)]
struct Delimiter {
    byte: u8,
    /// The plural name, for messages.
    name: &'static str,
}

const DELIMITERS: [Delimiter; 4] = [
    Delimiter { byte: b',', name: "commas" },
    Delimiter { byte: b';', name: "semicolons" },
    Delimiter { byte: b'\t', name: "tabs" },
    Delimiter { byte: b'|', name: "bars" },
];
/// The header must be within this many lines of the start.
const MAX_TITLE_LINES: usize = 50;

struct Header {
    line: usize,
    delimiter: Delimiter,
    /// Whether a space follows each delimiter, as it often does in a typed file.
    is_spaced: bool,
    names: Vec<String>,
    /// The number of names that rlhf has a use for.
    known_columns: usize,
}

pub(super) fn read(mut text: TextFile, source: DataFile, columns: &ColumnOptions, on_record: OnRecord) -> Result<()> {
    let header = find_header(&text.start, &source.name, columns)?;
    let form =
        text.form(&format!("text separated by {}, with its header on line {}", header.delimiter.name, header.line));
    let file = Origin::new(DataFile { form, counts_lines: true, ..source });
    for (at, name) in header.names.iter().enumerate().filter(|(_, name)| columns.is_read(name, &[])) {
        let is_repeated = header.names[..at].iter().any(|earlier| same_name(earlier, name));
        ensure!(!is_repeated, "{}: two columns are named `{name}`; rename one", file.at(header.line));
    }

    let mut lines = Lines { reader: &mut text.reader, number: 0, after_carriage_return: false };
    while lines.number < header.line && lines.next()?.is_some() {}
    loop {
        let origin = file.at(lines.number + 1);
        let cells = lines.cells(header.delimiter.byte, header.is_spaced).with_context(|| origin.to_string())?;
        let Some(cells) = cells else { return Ok(()) };
        // Concatenated files repeat their header.
        let is_header = cells.iter().map(|cell| cell.trim().trim_start_matches('\u{feff}')).eq(&header.names);
        if !is_header && cells.iter().any(|cell| !cell.trim().is_empty()) {
            on_record(origin.clone(), header.record(cells, columns).with_context(|| origin.to_string())?)?;
        }
    }
}

/// Finds the line and delimiter that give a prompt column and the most known columns. Any lines above it are a title.
fn find_header(start: &[u8], name: &str, columns: &ColumnOptions) -> Result<Header> {
    let mut delimiters = DELIMITERS;
    if extension(name) == "tsv" {
        // Ties go to the earlier delimiter.
        delimiters.sort_by_key(|delimiter| delimiter.byte != b'\t');
    }
    let mut lines = Lines { reader: &mut Cursor::new(start), number: 0, after_carriage_return: false };
    let mut best: Option<Header> = None;
    let mut first_line = None;
    while let Some(line) = lines.next()?
        && lines.number <= MAX_TITLE_LINES
    {
        let line = String::from_utf8_lossy(&line).into_owned();
        for delimiter in delimiters {
            let header = Header::parse(&line, lines.number, delimiter, columns);
            let has_prompt = header.names.iter().any(|name| columns.gives_prompt(name));
            if has_prompt && best.as_ref().is_none_or(|best| header.is_better_than(best)) {
                best = Some(header);
            }
        }
        if first_line.is_none() && !line.trim().is_empty() {
            first_line = Some(line);
        }
    }
    let first: String =
        first_line.with_context(|| format!("{name} is empty: it has no rows"))?.chars().take(200).collect();
    best.with_context(|| {
        format!(
            "{name} is neither Parquet nor JSON, and has no header with a `{}` or `question` column; it starts with \
             {first:?}. Add a header, or name the prompt's column with data.prompt_key",
            columns.prompt
        )
    })
}

impl Header {
    fn parse(text: &str, line: usize, delimiter: Delimiter, columns: &ColumnOptions) -> Self {
        let cells: Vec<&str> = text.split(char::from(delimiter.byte)).collect();
        let is_spaced = cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' '));
        let names: Vec<String> = cells.iter().map(|cell| cell.trim().trim_matches('"').trim().into()).collect();
        let known_columns = names.iter().filter(|name| columns.is_read(name, &[])).count();
        Self { line, delimiter, is_spaced, names, known_columns }
    }

    /// A later line wins only with more known columns. Otherwise a cell that says "question" could pass for the header.
    fn is_better_than(&self, other: &Self) -> bool {
        let is_wider = self.line == other.line && self.names.len() > other.names.len();
        self.known_columns > other.known_columns || (self.known_columns == other.known_columns && is_wider)
    }

    /// Pairs a line's cells with the columns' names.
    fn record(&self, mut cells: Vec<String>, columns: &ColumnOptions) -> Result<Map<String, Value>> {
        let count = cells.len();
        let width = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        ensure!(
            count >= width && cells.drain(width..).all(|extra| extra.trim().is_empty()),
            "it has {count} fields, and the header has {width} columns; put quotes around any cell that holds {}",
            self.delimiter.name
        );
        Ok(self.names.iter().zip(cells).map(|(name, cell)| (name.clone(), cell_value(name, cell, columns))).collect())
    }
}

fn cell_value(column: &str, cell: String, columns: &ColumnOptions) -> Value {
    // An empty cell is null, except that an empty response is valid: the model stopped immediately.
    if cell.is_empty() && !same_name(column, "response") && !same_name(column, "output") {
        return Value::Null;
    }
    // pandas and spreadsheets write whole numbers as `12.0` or `12.00`. `12.000` may mean twelve thousand, so it is
    // kept.
    let whole =
        [".0", ".00"].iter().find_map(|zeros| cell.strip_suffix(zeros)).filter(|whole| whole.parse::<i64>().is_ok());
    whole.filter(|_| columns.is_answer(column)).unwrap_or(&cell).into()
}

/// Reads physical lines, which may end in LF, CRLF or CR.
struct Lines<'a, R> {
    reader: &'a mut R,
    /// The number of the last line that was returned.
    number: usize,
    after_carriage_return: bool,
}

/// A position within the record that is being split into cells.
struct RecordPosition {
    line: Vec<u8>,
    /// The offset of the next byte in `line`.
    at: usize,
    /// The size of the record's earlier lines.
    earlier_bytes: usize,
}

impl RecordPosition {
    fn peek(&self) -> Option<u8> {
        self.line.get(self.at).copied()
    }
}

impl<R: BufRead> Lines<'_, R> {
    fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if std::mem::take(&mut self.after_carriage_return) && self.reader.fill_buf()?.starts_with(b"\n") {
            self.reader.consume(1);
        }
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let end = buffer.iter().position(|byte| b"\r\n".contains(byte));
            let taken = end.unwrap_or(buffer.len());
            let is_eof = buffer.is_empty();
            line.extend(&buffer[..taken]);
            self.after_carriage_return = buffer.get(taken) == Some(&b'\r');
            self.reader.consume(taken + usize::from(end.is_some()));
            ensure!(line.len() <= limits::MAX_ROW_BYTES, limits::row_too_large());
            if end.is_some() || is_eof {
                self.number += 1;
                return Ok((!is_eof || !line.is_empty()).then_some(line));
            }
        }
    }

    /// Reads the next record's cells, which may span several lines. A line break within a cell becomes LF.
    fn cells(&mut self, delimiter: u8, is_spaced: bool) -> Result<Option<Vec<String>>> {
        let Some(line) = self.next()? else { return Ok(None) };
        let mut position = RecordPosition { line, at: 0, earlier_bytes: 0 };
        let mut cells = Vec::new();
        loop {
            if is_spaced && !cells.is_empty() && position.peek() == Some(b' ') {
                position.at += 1;
            }
            let cell;
            if position.peek() == Some(b'"') {
                cell = self.quoted_cell(&mut position)?;
                if position.peek().is_some_and(|byte| byte != delimiter) {
                    bail!(
                        "text follows the quote that closes field {}; quote the whole cell, and double the quotes in \
                         it",
                        cells.len() + 1
                    );
                }
            } else {
                cell = position.line[position.at..].iter().copied().take_while(|&byte| byte != delimiter).collect();
                position.at += cell.len();
            }
            cells.push(String::from_utf8(cell).map_err(|_| anyhow!("it is not UTF-8; save the file as CSV UTF-8"))?);
            if position.peek().is_none() {
                return Ok(Some(cells));
            }
            position.at += 1;
        }
    }

    /// Reads a cell from its opening quote through its closing quote and any spaces after that.
    fn quoted_cell(&mut self, position: &mut RecordPosition) -> Result<Vec<u8>> {
        let mut cell = Vec::new();
        position.at += 1;
        loop {
            match &position.line[position.at..] {
                [b'"', b'"', ..] => {
                    cell.push(b'"');
                    position.at += 2;
                }
                [b'"', after @ ..] => {
                    position.at += 1 + after.iter().take_while(|&&byte| byte == b' ').count();
                    return Ok(cell);
                }
                [byte, ..] => {
                    cell.push(*byte);
                    position.at += 1;
                }
                [] => {
                    cell.push(b'\n');
                    position.earlier_bytes += position.line.len() + 1;
                    ensure!(
                        position.earlier_bytes <= limits::MAX_ROW_BYTES,
                        "{}, or a quote is not closed",
                        limits::row_too_large()
                    );
                    position.line = self.next()?.context("a quote is not closed; close it, or remove it")?;
                    position.at = 0;
                }
            }
        }
    }
}
