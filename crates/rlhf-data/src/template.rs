//! Chat templates, rendered as transformers renders them.

use anyhow::{Result, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use crate::limits;

const NAME: &str = "chat_template";

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
        environment.add_function("strftime_now", strftime_now);
        environment.set_fuel(Some(limits::TEMPLATE_FUEL));
        environment.add_filter("tojson", to_json);
        environment.add_template_owned(NAME, without_generation_tags(source))?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let mut output = Bounded(Vec::new());
        match self.0.get_template(NAME)?.render_captured_to(Serde(variables), &mut output) {
            Ok(_) => Ok(String::from_utf8(output.0)?),
            Err(error) if matches!(error.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure) => bail!(
                "the model's chat template passed the limit of {} instructions or {} MiB for one prompt; mend the \
                 template",
                limits::TEMPLATE_FUEL,
                (2 * limits::ROW_BYTES) >> 20
            ),
            Err(error) => bail!("the model's chat template failed: {error}"),
        }
    }
}

struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > 2 * limits::ROW_BYTES {
            return Err(std::io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    chrono::Local::now()
        .format(format)
        .write_to(&mut text)
        .map_err(|_| failure("strftime_now's format is not valid"))?;
    Ok(text)
}

/// transformers' own `{% generation %}` block only marks the assistant's text, and renders as its content.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| match piece.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches([' ', '-', '+']) {
            "generation" => format!("{}%}}{rest}", tag.replace("generation", "if true")),
            "endgeneration" => format!("{}%}}{rest}", tag.replace("endgeneration", "endif")),
            _ => piece.to_owned(),
        },
        None => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// Python's `json.dumps`: a space after each separator, and no escaping of HTML.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("tojson's ensure_ascii is not supported"));
    }
    options.assert_all_used()?;
    // Line breaks within strings are escaped, so those in the output are all layout.
    let pretty = serde_json::to_string_pretty(&value).map_err(failure)?;
    let lay_out = |line: &str| {
        let text = line.trim_start_matches(' ');
        match indent {
            Some(indent) => format!("{}{text}\n", " ".repeat((line.len() - text.len()) / 2 * indent)),
            None if text.ends_with(',') => format!("{text} "),
            None => text.to_owned(),
        }
    };
    Ok(pretty.lines().map(lay_out).collect::<String>().trim_end().to_owned())
}
