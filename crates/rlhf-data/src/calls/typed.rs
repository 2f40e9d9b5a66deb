//! Gives an argument between tags its type. Only the tool's schema tells the number 1 from the text `1`.

use serde_json::{Value, json};

use super::python::literal_to_json;

/// The value that `text` stands for, as JSON. It is text unless the schema allows what else it spells.
pub fn typed_json(function: &str, key: &str, text: &str, tools: &[Value]) -> String {
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
    let schema = functions.find(|it| it["name"] == function).map(|it| &it["parameters"]["properties"][key]);
    let as_text = json!(text).to_string();
    let Some(schema) = schema.filter(|schema| !schema.is_null()) else { return as_text };
    let is_json = serde_json::from_str::<Value>(text).is_ok();
    let spelt = if is_json { Some(text.trim().to_owned()) } else { literal_to_json(text) };
    let Some((json, value)) = spelt.and_then(|json| serde_json::from_str(&json).ok().map(|value| (json, value))) else {
        return as_text;
    };
    let types = types(schema);
    let is_allowed = types.contains(&type_of(&value)) || (type_of(&value) == "integer" && types.contains(&"number"));
    if types.contains(&"string") && (value.is_string() || !is_allowed) { as_text } else { json }
}

/// Those that a schema allows, in any of the ways that pydantic and OpenAI's strict mode spell a choice.
fn types(schema: &Value) -> Vec<&str> {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let mut found = Vec::from_iter(schema["type"].as_str());
    found.extend(list("type").filter_map(Value::as_str));
    found.extend(list("enum").chain(schema.get("const")).map(|value| -> &str { type_of(value) }));
    found.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")).flat_map(types));
    found.extend((schema["nullable"] == true).then_some("null"));
    found
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
