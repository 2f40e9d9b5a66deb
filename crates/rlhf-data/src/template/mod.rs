//! Renders chat templates exactly as transformers does. It uses minijinja, extended with the parts of Jinja2 and Python
//! that minijinja lacks.

mod filters;
mod methods;
mod python;
mod rewrite;

use anyhow::{Result, bail};
use chrono::NaiveDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

pub use self::rewrite::{GENERATION_END, GENERATION_START};
use crate::limits;

const TEMPLATE_NAME: &str = "chat_template";

pub struct Template {
    environment: Environment<'static>,
    source: String,
}

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax.clone());
        environment.set_fuel(Some(limits::TEMPLATE_FUEL));
        minijinja_contrib::add_to_environment(&mut environment);
        filters::add_to(&mut environment);
        environment.set_unknown_method_callback(methods::call);
        environment.set_formatter(|output, state, value| Ok(output.write_str(&python::str(state, value)?)?));
        environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
        environment.add_template_owned(TEMPLATE_NAME, rewrite::for_minijinja(source, syntax)?)?;
        let mut template = Self { environment, source: source.into() };
        template.pin_time(chrono::Local::now().naive_local());
        Ok(template)
    }

    /// Fixes the time that `strftime_now` returns, so that a prompt renders the same way throughout a run.
    pub fn pin_time(&mut self, now: NaiveDateTime) {
        self.environment.add_function("strftime_now", move |format: &str| python::strftime(now, format));
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let mut output = BoundedOutput(Vec::new());
        match self.environment.get_template(TEMPLATE_NAME)?.render_captured_to(Serde(variables), &mut output) {
            Ok(_) => Ok(String::from_utf8(output.0)?),
            Err(error) if matches!(error.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure) => bail!(
                "the chat template exceeded the limit of {} instructions or {} MiB for one prompt; fix the template",
                limits::TEMPLATE_FUEL,
                (2 * limits::MAX_ROW_BYTES) >> 20
            ),
            Err(error) => bail!("the chat template failed: {error}; fix the row, or set data.chat_template"),
        }
    }
}

/// An output buffer that fails once the rendered text exceeds its size limit.
struct BoundedOutput(Vec<u8>);

impl std::io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > 2 * limits::MAX_ROW_BYTES {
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

/// Consumes the template's fuel for `bytes` of text before they are allocated, at the same rate as minijinja does.
fn charge(state: &minijinja::State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes as u64 / 64)
}
