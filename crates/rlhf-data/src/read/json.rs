//! Reads JSON Lines, a JSON array of objects, or concatenated objects.
//!
//! A scanner splits the text into objects and serde parses each one, so a large array is never in memory all at once.

use std::io::{BufRead, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::text::TextFile;
use super::{DataFile, OnRecord, Origin};
use crate::limits;
use crate::record::NOT_FINITE;

/// The scanner's state: what may come next between objects.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Objects,
    Array,
    FirstElement,
    Element,
    Comma,
}

pub(super) fn read(mut text: TextFile, source: DataFile, on_record: OnRecord) -> Result<()> {
    let is_array = text.start.trim_ascii_start().starts_with(b"[");
    let form = text.form(if is_array { "JSON array" } else { "JSON Lines" });
    let file = Origin::new(DataFile { form, counts_lines: !is_array, ..source });
    let name = &file.source.name;
    let mut scanner = Scanner { reader: &mut text.reader, line: 1 };
    let mut expect = if is_array { Expect::Array } else { Expect::Objects };
    let mut rows = 0;
    let mut object = Vec::new();

    while let Some(byte) = scanner.peek_past_space().with_context(|| format!("cannot read {name}"))? {
        let line = scanner.line;
        expect = match (expect, byte) {
            (Expect::Objects | Expect::FirstElement | Expect::Element, b'{') => {
                rows += 1;
                let origin = file.at(if is_array { rows } else { line });
                let record = scanner.copy_object(&mut object).and_then(|()| parse(&object, line));
                on_record(origin.clone(), record.with_context(|| origin.to_string())?)?;
                expect = if is_array { Expect::Comma } else { Expect::Objects };
                continue;
            }
            (Expect::Array, b'[') => Expect::FirstElement,
            (Expect::Comma, b',') => Expect::Element,
            (Expect::Comma | Expect::FirstElement, b']') => Expect::Array,
            _ => bail!("{name}, line {line} is not valid JSON, or not an object; each row must be one JSON object"),
        };
        scanner.reader.consume(1);
    }
    ensure!(matches!(expect, Expect::Objects | Expect::Array), "{name} is truncated: its JSON array does not close");
    Ok(())
}

fn parse(object: &[u8], first_line: usize) -> Result<serde_json::Map<String, serde_json::Value>> {
    let text = str::from_utf8(object).map_err(|_| anyhow!("it is not UTF-8; save the file as UTF-8"))?;
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let line = first_line + error.line().saturating_sub(1);
        let cause = message.split(" at line ").next().unwrap_or_default();
        anyhow!("it is not valid JSON ({cause}, seen on line {line}); fix or remove it")
    })
}

struct Scanner<'a, R> {
    reader: &'a mut R,
    line: usize,
}

impl<R: BufRead> Scanner<'_, R> {
    fn peek_past_space(&mut self) -> Result<Option<u8>> {
        loop {
            let buffer = self.reader.fill_buf()?;
            // A byte order mark counts as white space, because concatenated files have one at each join.
            let space = buffer.iter().take_while(|byte| b" \t\r\n\xef\xbb\xbf".contains(byte)).count();
            self.line += buffer[..space].iter().filter(|&&byte| byte == b'\n').count();
            let next = buffer.get(space).copied();
            self.reader.consume(space);
            if space == 0 || next.is_some() {
                return Ok(next);
            }
        }
    }

    /// Copies the next object's bytes into `object`. A truncated object is copied too, and the parser reports the
    /// error.
    fn copy_object(&mut self, object: &mut Vec<u8>) -> Result<()> {
        object.clear();
        let mut depth = 0;
        let mut in_string = false;
        let mut is_escaped = false;
        // The length of the unquoted number or word that is being read.
        let mut word = 0;
        loop {
            let buffer = self.reader.fill_buf()?;
            let mut used = 0;
            let mut is_done = buffer.is_empty();
            for &byte in buffer {
                if in_string {
                    in_string = is_escaped || byte != b'"';
                    is_escaped = !is_escaped && byte == b'\\';
                    is_done = byte == b'\n';
                } else if byte.is_ascii_alphanumeric() || b"+-.".contains(&byte) {
                    word += 1;
                } else {
                    quote_if_beyond_json(object, std::mem::take(&mut word))?;
                    in_string = byte == b'"';
                    depth = depth + usize::from(b"{[".contains(&byte)) - usize::from(b"}]".contains(&byte));
                    ensure!(
                        depth <= limits::MAX_DEPTH,
                        "its JSON is nested deeper than the limit of {}",
                        limits::MAX_DEPTH
                    );
                    // In valid JSON an object never directly follows a value, so the previous line must have been
                    // truncated.
                    let follows_value =
                        byte == b'{' && !matches!(object.trim_ascii_end().last(), None | Some(b':' | b',' | b'['));
                    is_done = depth == 0 || follows_value;
                }
                object.push(byte);
                used += 1;
                self.line += usize::from(byte == b'\n');
                if is_done {
                    break;
                }
            }
            self.reader.consume(used);
            ensure!(object.len() <= limits::MAX_ROW_BYTES, "{}, or its JSON does not close", limits::row_too_large());
            if is_done {
                return Ok(());
            }
        }
    }
}

/// Turns the last `length` bytes of `object` into a string if serde could not represent them. Python writes `NaN` and
/// `Infinity`, which JSON lacks, and integers that a float would round.
fn quote_if_beyond_json(object: &mut Vec<u8>, length: usize) -> Result<()> {
    let word = &object[object.len() - length..];
    let prefix = match word.strip_prefix(b"-").unwrap_or(word) {
        b"NaN" | b"Infinity" => NOT_FINITE,
        digits if digits.len() > 18 && digits.iter().all(u8::is_ascii_digit) => "",
        _ => return Ok(()),
    };
    let word = object.split_off(object.len() - length);
    Ok(write!(object, "\"{prefix}{}\"", word.escape_ascii())?)
}
