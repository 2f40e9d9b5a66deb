//! CSV and TSV as spreadsheets save them.
//!
//! The parser is our own because the `csv` crate accepts stray and unclosed quotes, and so would drop quotation marks
//! from a prompt, or swallow the rest of a file into one cell, without a word.

use std::io::{BufRead, Cursor};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::text::Text;
use super::{DataFile, Origin, Take};
use crate::hub::names::extension;
use crate::record::same_name;
use crate::{Columns, limits};

const DELIMITERS: [(u8, &str); 4] = [(b',', "commas"), (b';', "semicolons"), (b'\t', "tabs"), (b'|', "bars")];
/// Lines in which a header is looked for.
const MOST_TITLE_LINES: usize = 50;

struct Header {
    line: usize,
    delimiter: (u8, &'static str),
    /// Whether a space follows each delimiter, as when a file is typed.
    is_spaced: bool,
    names: Vec<String>,
}

pub(super) fn read(mut text: Text, source: DataFile, columns: &Columns, take: Take) -> Result<()> {
    let header = find_header(&text.start, &source.name, columns)?;
    let form = text.form(&format!("text separated by {}, with its header on line {}", header.delimiter.1, header.line));
    let file = Origin::of(DataFile { form, counts_lines: true, ..source });
    for (at, name) in header.names.iter().enumerate().filter(|(_, name)| columns.is_read(name, &[])) {
        let is_repeated = header.names[..at].iter().any(|earlier| same_name(earlier, name));
        ensure!(!is_repeated, "{}: two columns are named `{name}`; rename one", file.at(header.line));
    }

    let mut lines = Lines { reader: &mut text.reader, number: 0, after_return: false };
    while lines.number < header.line && lines.next()?.is_some() {}
    loop {
        let origin = file.at(lines.number + 1);
        let cells = lines.cells(header.delimiter.0, header.is_spaced).with_context(|| origin.to_string())?;
        let Some(cells) = cells else { return Ok(()) };
        // Joined files repeat their header.
        let is_header = cells.iter().map(|cell| cell.trim().trim_start_matches('\u{feff}')).eq(&header.names);
        if !is_header && cells.iter().any(|cell| !cell.trim().is_empty()) {
            take(origin.clone(), header.record(cells, columns).with_context(|| origin.to_string())?)?;
        }
    }
}

/// The line and delimiter that give a prompt column and the most other known ones. Anything above is a title.
fn find_header(start: &[u8], name: &str, columns: &Columns) -> Result<Header> {
    let mut lines = Lines { reader: &mut Cursor::new(start), number: 0, after_return: false };
    let (mut best, mut first): (Option<((usize, usize), Header)>, _) = (None, None);
    let mut delimiters = DELIMITERS;
    delimiters.sort_by_key(|(delimiter, _)| !(*delimiter == b'\t' && extension(name) == "tsv"));
    while let Some(line) = lines.next()?.filter(|_| lines.number <= MOST_TITLE_LINES) {
        let line = String::from_utf8_lossy(&line).into_owned();
        for delimiter in delimiters {
            let cells: Vec<&str> = line.split(char::from(delimiter.0)).collect();
            let is_spaced = cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' '));
            let names: Vec<String> = cells.iter().map(|cell| cell.trim().trim_matches('"').trim().into()).collect();
            let known = names.iter().filter(|name| columns.is_read(name, &[])).count();
            // A later line must know more columns, or a cell that reads "question" could pass for the header.
            let wins = |((best_known, width), header): &((usize, usize), Header)| {
                known > *best_known || (known == *best_known && header.line == lines.number && names.len() > *width)
            };
            if names.iter().any(|name| columns.gives_prompt(name)) && best.as_ref().is_none_or(wins) {
                best = Some(((known, names.len()), Header { line: lines.number, delimiter, is_spaced, names }));
            }
        }
        first = first.or((!line.trim().is_empty()).then_some(line));
    }
    let first: String = first.with_context(|| format!("{name} is empty: it has no rows"))?.chars().take(200).collect();
    best.map(|(_, header)| header).with_context(|| {
        format!(
            "{name} is neither Parquet nor JSON, and has no header with a `{}` or `question` column; it starts with \
             {first:?}. Add a header, or name the prompt's column with data.prompt_key",
            columns.prompt
        )
    })
}

impl Header {
    fn record(&self, mut cells: Vec<String>, columns: &Columns) -> Result<Map<String, Value>> {
        let count = cells.len();
        let width = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        ensure!(
            count >= width && cells.drain(width..).all(|extra| extra.trim().is_empty()),
            "it has {count} fields, and the header has {width} columns; put quotes round any cell that holds {}",
            self.delimiter.1
        );
        Ok(self.names.iter().zip(cells).map(|(name, cell)| (name.clone(), value(name, cell, columns))).collect())
    }
}

fn value(column: &str, cell: String, columns: &Columns) -> Value {
    // An empty response is one at which the model stopped at once.
    if cell.is_empty() && !same_name(column, "response") && !same_name(column, "output") {
        return Value::Null;
    }
    // pandas and spreadsheets write whole numbers so. `12.000` may be twelve thousand, and is left as it is.
    let whole =
        [".0", ".00"].iter().find_map(|zeros| cell.strip_suffix(zeros)).filter(|whole| whole.parse::<i64>().is_ok());
    whole.filter(|_| columns.is_answer(column)).unwrap_or(&cell).into()
}

/// Physical lines, which end in LF, CRLF or CR.
struct Lines<'a, R> {
    reader: &'a mut R,
    /// Of the last one given.
    number: usize,
    after_return: bool,
}

impl<R: BufRead> Lines<'_, R> {
    fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if std::mem::take(&mut self.after_return) && self.reader.fill_buf()?.starts_with(b"\n") {
            self.reader.consume(1);
        }
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let end = buffer.iter().position(|byte| b"\r\n".contains(byte));
            let taken = end.unwrap_or(buffer.len());
            let is_over = buffer.is_empty();
            line.extend(&buffer[..taken]);
            self.after_return = buffer.get(taken) == Some(&b'\r');
            self.reader.consume(taken + usize::from(end.is_some()));
            ensure!(line.len() <= limits::ROW_BYTES, limits::row_too_large());
            if end.is_some() || is_over {
                self.number += 1;
                return Ok((!is_over || !line.is_empty()).then_some(line));
            }
        }
    }

    /// The next record. A line break within a cell is always read as LF.
    fn cells(&mut self, delimiter: u8, is_spaced: bool) -> Result<Option<Vec<String>>> {
        let Some(mut line) = self.next()? else { return Ok(None) };
        let mut cells = Vec::new();
        let mut at = 0;
        let mut size = 0;
        loop {
            let mut cell = Vec::new();
            at += usize::from(is_spaced && !cells.is_empty() && line.get(at) == Some(&b' '));
            if line.get(at) == Some(&b'"') {
                at += 1;
                loop {
                    match &line[at..] {
                        [b'"', after @ ..] if !after.starts_with(b"\"") => break,
                        [byte, ..] => {
                            cell.push(*byte);
                            at += if *byte == b'"' { 2 } else { 1 };
                        }
                        [] => {
                            cell.push(b'\n');
                            size += line.len() + 1;
                            ensure!(size <= limits::ROW_BYTES, "{}, or a quote is not closed", limits::row_too_large());
                            (line, at) = (self.next()?.context("a quote is not closed; close it, or remove it")?, 0);
                        }
                    }
                }
                at += 1 + line[at + 1..].iter().take_while(|&&byte| byte == b' ').count();
                if line.get(at).is_some_and(|&byte| byte != delimiter) {
                    bail!(
                        "text follows the quote that closes field {}; quote the whole cell, and double the quotes in \
                         it",
                        cells.len() + 1
                    );
                }
            } else {
                cell.extend(line[at..].iter().take_while(|&&byte| byte != delimiter));
                at += cell.len();
            }
            cells.push(String::from_utf8(cell).map_err(|_| anyhow!("it is not UTF-8; save the file as CSV UTF-8"))?);
            if at == line.len() {
                return Ok(Some(cells));
            }
            at += 1;
        }
    }
}
