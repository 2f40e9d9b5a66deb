//! Calls as Python writes them, `f(a='x', n=3)`, and Python's literals. JSON's `true`, `false` and `null` count too.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::Call;

const MAX_DEPTH: usize = 64;

/// One call or several, which may be in a list or each on a line.
pub fn from_python(text: &str, _: &[Value]) -> Result<Vec<Call>> {
    let inside = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let mut parser = Parser(inside.unwrap_or(text));
    let mut calls = Vec::new();
    while calls.is_empty() || !parser.0.trim().is_empty() {
        calls.push(parser.call()?);
        parser.take(",");
    }
    Ok(calls)
}

pub fn literal_to_json(text: &str) -> Option<String> {
    let mut parser = Parser(text);
    parser.literal(0).ok().filter(|_| parser.0.trim().is_empty())
}

/// Holds the text that is left.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    /// Says whether the text went on with `token`.
    fn take(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).inspect(|rest| self.0 = rest).is_some()
    }

    /// A name or a number.
    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let word;
        (word, self.0) =
            text.split_at(text.find(|c: char| !c.is_alphanumeric() && !"_.+-".contains(c)).unwrap_or(text.len()));
        word
    }

    /// Up to and with `close`. They have commas between them, and may have one after the last.
    fn items<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(close) {
            items.push(item(self)?);
            ensure!(self.take(",") || self.0.trim_start().starts_with(close), "a `,` or a `{close}` is missing");
        }
        Ok(items)
    }

    fn call(&mut self) -> Result<Call> {
        let name = self.word();
        ensure!(self.take("("), "it is not of the form NAME(KEY=VALUE, …)");
        let pairs = self.items(")", |parser| {
            let key = parser.word();
            ensure!(!key.is_empty() && parser.take("="), "an argument is not of the form KEY=VALUE");
            Ok((key, parser.literal(0)?))
        })?;
        Call::of_pairs(name, &pairs)
    }

    /// As JSON.
    fn literal(&mut self, depth: usize) -> Result<String> {
        ensure!(depth < MAX_DEPTH, "a value is nested more than {MAX_DEPTH} deep");
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.take(open) {
                return Ok(format!("[{}]", self.items(close, |parser| parser.literal(depth + 1))?.join(", ")));
            }
        }
        if self.take("{") {
            let fields = self.items("}", |parser| {
                let key = parser.literal(depth + 1)?;
                ensure!(parser.take(":"), "a `:` is missing");
                let key = if key.starts_with('"') { key } else { json!(key).to_string() };
                Ok(format!("{key}: {}", parser.literal(depth + 1)?))
            })?;
            return Ok(format!("{{{}}}", fields.join(", ")));
        }
        if let Some(quote) = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| self.take(quote)) {
            return Ok(json!(self.string(quote)?).to_string());
        }
        Ok(match self.word() {
            "True" | "true" => "true".into(),
            "False" | "false" => "false".into(),
            "None" | "null" => "null".into(),
            number if number.parse::<serde_json::Number>().is_ok() => number.into(),
            // As `.5` and `1.`, which JSON lacks.
            word => match word.parse::<f64>() {
                Ok(number) if number.is_finite() => json!(number).to_string(),
                _ => bail!("a value is no literal"),
            },
        })
    }

    /// After its opening quote.
    fn string(&mut self, quote: &str) -> Result<String> {
        // In UTF-16, since JSON's escapes spell some characters in two halves.
        let mut units: Vec<u16> = Vec::new();
        loop {
            if let Some(rest) = self.0.strip_prefix(quote) {
                self.0 = rest;
                return Ok(String::from_utf16_lossy(&units));
            }
            let letter = self.letter()?;
            let code = if letter == '\\' { self.escape()? } else { Some(letter.into()) };
            match code.map(|code| (code, char::from_u32(code))) {
                Some((_, Some(letter))) => units.extend(&*letter.encode_utf16(&mut [0; 2])),
                Some((half, None)) => units.push(half.try_into().ok().context("a string has an invalid escape")?),
                None => {}
            }
        }
    }

    fn letter(&mut self) -> Result<char> {
        let letter = self.0.chars().next().context("a string does not end")?;
        self.0 = &self.0[letter.len_utf8()..];
        Ok(letter)
    }

    /// After a backslash. One that begins no escape stays, as in Python, and one before a line's end gives nothing.
    fn escape(&mut self) -> Result<Option<u32>> {
        let before = self.0;
        let letter = match self.letter()? {
            '\n' => return Ok(None),
            'x' => return self.hexadecimal(2),
            'u' => return self.hexadecimal(4),
            'U' => return self.hexadecimal(8),
            'n' => '\n',
            't' => '\t',
            'r' => '\r',
            'b' => '\x08',
            'f' => '\x0c',
            letter @ ('\\' | '\'' | '"') => letter,
            _ => {
                self.0 = before;
                '\\'
            }
        };
        Ok(Some(letter.into()))
    }

    fn hexadecimal(&mut self, digits: usize) -> Result<Option<u32>> {
        let code = self.0.get(..digits).and_then(|code| u32::from_str_radix(code, 16).ok());
        let code = code.context("a string has an invalid escape")?;
        self.0 = &self.0[digits..];
        Ok(Some(code))
    }
}
