//! Infers the type of an argument that is written between tags. Only the tool's schema distinguishes the number 1 from
//! the string `1`.

use serde_json::{Value, json};

use super::python::literal_to_json;

/// Converts an argument's text to JSON. It stays a string if the schema is unknown, or if the schema allows a string
/// and does not allow the type that the text would otherwise parse as.
pub fn typed_json(function: &str, key: &str, text: &str, tools: &[Value]) -> String {
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
    let schema = functions.find(|tool| tool["name"] == function).map(|tool| &tool["parameters"]["properties"][key]);
    let as_text = json!(text).to_string();
    let Some(schema) = schema.filter(|schema| !schema.is_null()) else { return as_text };
    let is_json = serde_json::from_str::<Value>(text).is_ok();
    let as_json = if is_json { Some(text.trim().to_owned()) } else { literal_to_json(text) };
    let Some((json, value)) = as_json.and_then(|json| serde_json::from_str(&json).ok().map(|value| (json, value)))
    else {
        return as_text;
    };
    let types = types(schema);
    let is_allowed = types.contains(&type_of(&value)) || (type_of(&value) == "integer" && types.contains(&"number"));
    if types.contains(&"string") && (value.is_string() || !is_allowed) { as_text } else { json }
}

/// Lists the types that a schema allows, including the unions that pydantic and OpenAI's strict mode generate.
fn types(schema: &Value) -> Vec<&str> {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let mut found = Vec::from_iter(schema["type"].as_str());
    found.extend(list("type").filter_map(Value::as_str));
    found.extend(list("enum").chain(schema.get("const")).map(|value| -> &str { type_of(value) }));
    found.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")).flat_map(types));
    if schema["nullable"] == true {
        found.push("null");
    }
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
