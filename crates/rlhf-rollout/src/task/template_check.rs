//! Checks that the chat template supports a task's tools, and picks the format in which tool calls are parsed.

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{CALL_FORMATS, TemplateInputs, Tokenizer};
use rlhf_serve::ServiceConfig;
use serde_json::Value;

use super::tool_loop::ToolLoop;
use crate::tool_catalog::tool_name;

/// Fails if the template cannot show a tool's result. Otherwise sets the tool call format in `config`, and returns the
/// start-up lines that describe the tools.
pub fn check_template(tool_loop: &ToolLoop, config: &mut ServiceConfig) -> Result<Vec<String>> {
    let catalog = &tool_loop.catalog;
    let names = |schemas: &[Value]| schemas.iter().map(tool_name).collect::<Vec<_>>().join(", ");
    let mut notes = Vec::new();
    let mut all_tools = catalog.tools.clone();
    for (name, environment) in &catalog.environments {
        let tools = if environment.tools.is_empty() { "no tools".into() } else { names(&environment.tools) };
        notes.push(format!("environment {name}: {tools}"));
        all_tools.extend_from_slice(&environment.tools);
    }
    if all_tools.is_empty() {
        ensure!(
            !catalog.environments.is_empty(),
            "there are no tools in the files that are named; a tool is a public function"
        );
        return Ok(notes);
    }
    if !catalog.tools.is_empty() {
        notes.push(format!("tools: {}", names(&catalog.tools)));
    }

    let tokenizer = &config.tokenizer;
    check_shows_results(tool_loop, &all_tools, tokenizer).context(
        "the chat template does not suit tools, since it cannot hold a tool's result; \
         set data.chat_template to one that can",
    )?;
    let template_format = tokenizer.call_format();
    let format = match (&config.tool_call_format, &template_format) {
        (Ok(format), _) | (Err(_), Ok(Some(format))) => *format,
        (Err(_), Ok(None)) => &CALL_FORMATS[0],
        (Err(reason), Err(_)) => bail!("{reason}"),
    };
    let name = format.name;
    notes.push(match template_format {
        _ if !tokenizer.reads_tools() => format!(
            "warning: the chat template does not suit tools: it has no place for them, so the model sees no schemas. \
             Calls are read as {name}. Teach the model that, or set data.chat_template to one for tools"
        ),
        Ok(Some(written)) if written.name == name => {
            format!("the chat template suits tools: it shows their schemas, and writes calls as {name}")
        }
        Ok(Some(written)) => format!(
            "warning: calls are read as {name} (tools.format), but the chat template writes them as {}",
            written.name
        ),
        _ => format!(
            "warning: the chat template shows the tools, but no call that rlhf can read; calls are read as {name}"
        ),
    });
    config.tool_call_format = Ok(format);
    Ok(notes)
}

/// Renders a tool message, and checks that its content appears in the text.
fn check_shows_results(tool_loop: &ToolLoop, tools: &[Value], tokenizer: &Tokenizer) -> Result<()> {
    let content = "the result";
    let message = tool_loop.tool_message(tool_name(&tools[0]), content.into());
    let ids = tokenizer.tokens_between_turns(
        &Value::Null,
        true,
        &[message],
        TemplateInputs::with_tools(tools),
        usize::MAX,
    )?;
    ensure!(tokenizer.decode_with_special_tokens(&ids)?.contains(content), "it leaves the result out");
    Ok(())
}
