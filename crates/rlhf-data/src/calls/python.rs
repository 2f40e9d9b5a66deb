//! Parses tool calls in Python syntax, such as `f(a='x', n=3)`, and Python literals. JSON's `true`, `false` and `null`
//! are accepted too.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::ToolCall;

pub const MAX_DEPTH: usize = 64;

/// Parses one or more calls, which may be in a list or on separate lines.
pub fn from_python(text: &str) -> Result<Vec<ToolCall>> {
    let inside = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let mut parser = Parser(inside.unwrap_or(text));
    let mut calls = Vec::new();
    while calls.is_empty() || !parser.0.trim().is_empty() {
        calls.push(parser.call()?);
        parser.consume(",");
    }
    Ok(calls)
}

/// Converts a Python literal to JSON text. Returns `None` if `text` is not exactly one literal.
pub fn literal_to_json(text: &str) -> Option<String> {
    let mut parser = Parser(text);
    parser.literal(0).ok().filter(|_| parser.0.trim().is_empty())
}

/// A recursive descent parser that holds the unparsed rest of the text.
pub struct Parser<'a>(pub &'a str);

impl<'a> Parser<'a> {
    /// Consumes `token` if it comes next after any white space, and returns whether it did.
    pub fn consume(&mut self, token: &str) -> bool {
        let Some(rest) = self.0.trim_start().strip_prefix(token) else { return false };
        self.0 = rest;
        true
    }

    /// Consumes the text up to the next `end`, and that too. Returns the text before it.
    pub fn until(&mut self, end: &str) -> Option<&'a str> {
        let (text, rest) = self.0.split_once(end)?;
        self.0 = rest;
        Some(text)
    }

    /// Consumes a name or a number.
    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !c.is_alphanumeric() && !"_.+-".contains(c)).unwrap_or(text.len());
        self.0 = &text[end..];
        &text[..end]
    }

    /// Consumes comma-separated items and the `close` that ends them. A trailing comma is allowed.
    pub fn items<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.consume(close) {
            items.push(item(self)?);
            ensure!(self.consume(",") || self.0.trim_start().starts_with(close), "a `,` or a `{close}` is missing");
        }
        Ok(items)
    }

    fn call(&mut self) -> Result<ToolCall> {
        let name = self.word();
        ensure!(self.consume("("), "it is not of the form NAME(KEY=VALUE, …)");
        let pairs = self.items(")", |parser| {
            let key = parser.word();
            ensure!(!key.is_empty() && parser.consume("="), "an argument is not of the form KEY=VALUE");
            Ok((key, parser.literal(0)?))
        })?;
        ToolCall::from_pairs(name, &pairs)
    }

    /// Consumes a literal, and returns it as JSON text.
    fn literal(&mut self, depth: usize) -> Result<String> {
        ensure!(depth < MAX_DEPTH, "a value is nested more than {MAX_DEPTH} deep");
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.consume(open) {
                return Ok(format!("[{}]", self.items(close, |parser| parser.literal(depth + 1))?.join(", ")));
            }
        }
        if self.consume("{") {
            let fields = self.items("}", |parser| {
                let key = parser.literal(depth + 1)?;
                ensure!(parser.consume(":"), "a `:` is missing");
                let key = if key.starts_with('"') { key } else { json!(key).to_string() };
                Ok(format!("{key}: {}", parser.literal(depth + 1)?))
            })?;
            return Ok(format!("{{{}}}", fields.join(", ")));
        }
        if let Some(quote) = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| self.consume(quote)) {
            return Ok(json!(self.string(quote)?).to_string());
        }
        self.scalar()
    }

    /// Consumes a number, a boolean or `None`, and returns it as JSON text.
    pub fn scalar(&mut self) -> Result<String> {
        Ok(match self.word() {
            "True" | "true" => "true".into(),
            "False" | "false" => "false".into(),
            "None" | "null" => "null".into(),
            number if number.parse::<serde_json::Number>().is_ok() => number.into(),
            // Python allows numbers such as `.5` and `1.`, which JSON does not.
            word => match word.parse::<f64>() {
                Ok(number) if number.is_finite() => json!(number).to_string(),
                _ => bail!("a value is not a literal"),
            },
        })
    }

    /// Consumes a string whose opening quote has been consumed.
    fn string(&mut self, quote: &str) -> Result<String> {
        // The string is built as UTF-16, because JSON-style escapes write some characters as surrogate pairs.
        let mut units: Vec<u16> = Vec::new();
        loop {
            if let Some(rest) = self.0.strip_prefix(quote) {
                self.0 = rest;
                return Ok(String::from_utf16_lossy(&units));
            }
            let c = self.next_char()?;
            let code = if c == '\\' { self.escape()? } else { Some(c.into()) };
            match code.map(|code| (code, char::from_u32(code))) {
                Some((_, Some(c))) => units.extend(&*c.encode_utf16(&mut [0; 2])),
                Some((surrogate, None)) => {
                    units.push(surrogate.try_into().ok().context("a string has an invalid escape")?)
                }
                None => {}
            }
        }
    }

    fn next_char(&mut self) -> Result<char> {
        let c = self.0.chars().next().context("a string does not end")?;
        self.0 = &self.0[c.len_utf8()..];
        Ok(c)
    }

    /// Consumes an escape after its backslash. As in Python, an unknown escape keeps its backslash, and an escaped line
    /// break yields nothing.
    fn escape(&mut self) -> Result<Option<u32>> {
        let before = self.0;
        let c = match self.next_char()? {
            '\n' => return Ok(None),
            'x' => return self.hexadecimal(2),
            'u' => return self.hexadecimal(4),
            'U' => return self.hexadecimal(8),
            'n' => '\n',
            't' => '\t',
            'r' => '\r',
            'b' => '\x08',
            'f' => '\x0c',
            c @ ('\\' | '\'' | '"') => c,
            _ => {
                self.0 = before;
                '\\'
            }
        };
        Ok(Some(c.into()))
    }

    fn hexadecimal(&mut self, digits: usize) -> Result<Option<u32>> {
        let code = self.0.get(..digits).and_then(|code| u32::from_str_radix(code, 16).ok());
        let code = code.context("a string has an invalid escape")?;
        self.0 = &self.0[digits..];
        Ok(Some(code))
    }
}
