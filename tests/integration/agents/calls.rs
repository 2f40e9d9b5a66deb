//! Tests of parsing tool calls, from complete responses and from streamed ones.

use proptest::prelude::*;
use rlhf_data::{CALL_FORMATS, ToolCall, ToolCallFormat};
use serde_json::{Value, json};

use crate::seeded_proptest_config;

fn tools() -> [Value; 1] {
    let properties = json!({"text": {"type": "string"}, "items": {"type": "array"}, "n": {"type": "integer"}});
    [json!({"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}})]
}

/// The same tool call in each format, in the order of `CALL_FORMATS`.
const SAMPLE_CALLS: [&str; 12] = [
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"7\", \"n\": 7}}\n</tool_call>",
    "<tool_call>\n<function=f>\n<parameter=text>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>7</arg_value><arg_key>n</arg_key><arg_value>7</arg_value></tool_call>",
    "[TOOL_CALLS]f[ARGS]{\"text\": \"7\", \"n\": 7}",
    "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"text\": \"7\", \"n\": 7}",
    "<|tool_call_start|>[f(text='7', n=7)]<|tool_call_end|>",
    "<function_calls>f(text=\"7\", n=7)</function_calls>",
    "{\"name\": \"f\", \"parameters\": {\"text\": \"7\", \"n\": 7}}",
    "<|tool_call>call:f{n:7,text:<|\"|>7<|\"|>}<tool_call|>",
    "<TOOLCALL>[{\"name\": \"f\", \"arguments\": {\"text\": \"7\", \"n\": 7}}]</TOOLCALL>",
    "<|tool_call|>[{\"name\": \"f\", \"arguments\": {\"text\": \"7\", \"n\": 7}}]",
    "f\n{\"text\": \"7\", \"n\": 7}",
];

#[test]
fn each_format_parses_a_call_and_reports_a_malformed_one() {
    let call = ToolCall::new("f", r#"{"text": "7", "n": 7}"#).unwrap();
    for (format, written) in CALL_FORMATS.iter().zip(SAMPLE_CALLS) {
        let parsed = format.parse(written, &tools(), false);
        assert_eq!(&*parsed.content, "", "{}", format.name);
        assert_eq!(parsed.calls, vec![Ok(call.clone())], "{}", format.name);
        let broken = &written[..written.len() - 2];
        assert!(matches!(format.parse(broken, &tools(), false).calls[..], [Err(_)]), "{}", format.name);
        assert_eq!(format.parse(broken, &tools(), true).calls, [], "{}", format.name);
        assert_eq!(format.parse("{\"name\": \"Ann\"}", &tools(), false).calls, [], "{}", format.name);
    }
    let hermes = ToolCallFormat::named("hermes").unwrap();
    let call = SAMPLE_CALLS[0];
    let reasoning = format!("<think>{call}</think>First.");
    let parsed = hermes.parse(&format!("{reasoning}\n{call}\n{call}"), &tools(), false);
    assert_eq!(parsed.content, reasoning);
    assert_eq!(parsed.calls.len(), 2);
    let turn = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.";
    let parsed = ToolCallFormat::named("gpt-oss").unwrap().parse(turn, &tools(), false);
    assert_eq!(parsed.reasoning.as_deref(), Some("Hm."));
    assert_eq!(&*parsed.content, "Yes.");
}

#[test]
fn glm4s_calls_are_told_from_text_by_their_first_line() {
    let parse = |text: &str| ToolCallFormat::named("glm4").unwrap().parse(text, &tools(), false);
    assert_eq!(parse("\njson\n{\"a\": 1}").calls, []);
    assert_eq!(parse("f\n{}<|assistant|>g\n{}").calls.len(), 2);
    let parsed = parse("\nWait.<|assistant|>f\n{}");
    assert_eq!(parsed.content, "\nWait.");
    assert_eq!(parsed.calls, [Ok(ToolCall::new("f", "{}").unwrap())]);
}

/// Writes a call of `f` as a format's chat template would. The arguments are a string, a list, and an integer that may
/// have any number of digits.
fn format_call(format: &str, text: &str, items: &Value, number: &str) -> String {
    let quoted = json!(text);
    let arguments = format!(r#"{{"text": {quoted}, "items": {items}, "n": {number}}}"#);
    let pairs = [("text", text.to_owned()), ("items", items.to_string()), ("n", number.to_owned())];
    match format {
        "hermes" => format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>"),
        "qwen3_coder" => {
            let tags = pairs.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
            format!("<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>")
        }
        "glm" => {
            let tags = pairs.map(|(key, value)| format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"));
            format!("<tool_call>f\n{}</tool_call>", tags.concat())
        }
        "mistral" => format!("[TOOL_CALLS]f[ARGS]{arguments}"),
        "gpt-oss" => format!("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{arguments}"),
        "lfm2" => {
            let escaped = text.replace('\\', "\\\\").replace('\'', "\\'").replace('\n', "\\n");
            format!("<|tool_call_start|>[f(text='{escaped}', items={items}, n={number})]<|tool_call_end|>")
        }
        "olmo3" => format!("<function_calls>f(text={quoted}, items={items}, n={number})</function_calls>"),
        "gemma4" => {
            let text = format!("<|\"|>{text}<|\"|>");
            format!("<|tool_call>call:f{{items:[{text},{{key:null}},1.5],n:{number},text:{text}}}<tool_call|>")
        }
        "nemotron_json" => format!(r#"<TOOLCALL>[{{"name": "f", "arguments": {arguments}}}]</TOOLCALL>"#),
        "granite" => format!(r#"<|tool_call|>[{{"name": "f", "arguments": {arguments}}}]"#),
        "glm4" => format!("f\n{arguments}"),
        _ => format!(r#"{{"name": "f", "parameters": {arguments}}}"#),
    }
}

#[test]
fn an_argument_between_tags_takes_the_type_that_its_schema_allows() {
    let optional_text = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, written, want) in [
        (optional_text.clone(), "10115", json!("10115")),
        (optional_text, "None", Value::Null),
        (json!({"type": ["string", "null"]}), "3.10", json!("3.10")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"type": ["string", "integer"]}), "4", json!(4)),
        (json!({"type": "string"}), "\"a\"", json!("\"a\"")),
        (json!({"type": "object"}), "{'a': (1, True)}", json!({"a": [1, true]})),
    ] {
        let tools = [json!({"name": "f", "parameters": {"properties": {"x": schema}}})];
        let text = format!("<tool_call><function=f><parameter=x>\n{written}\n</parameter></function></tool_call>");
        let parsed = ToolCallFormat::named("qwen3_coder").unwrap().parse(&text, &tools, false);
        assert_eq!(parsed.calls[0].as_ref().unwrap().arguments["x"], want, "{written}");
    }
}

/// These fragments look like the delimiters of one format or another.
const TRICKY_FRAGMENTS: [&str; 24] = [
    "a",
    " ",
    "\n",
    "\"",
    "'",
    "\\",
    "é😀",
    "7",
    "None",
    ")",
    "]",
    "}",
    "</think>",
    "</tool_call>",
    "<tool_call>",
    "</function>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|end|>",
    "</function_calls>",
    "<tool_call|>",
    "</TOOLCALL>",
    "<|tool_call|>",
    "<|assistant|>",
];

proptest! {
    #![proptest_config(seeded_proptest_config(400))]

    #[test]
    fn any_arguments_survive_each_format(
        format in 0..CALL_FORMATS.len(),
        pieces in prop::collection::vec(prop::sample::select(&TRICKY_FRAGMENTS[..]), 0..6),
        number in "-?[1-9][0-9]{0,30}",
        has_reasoning in any::<bool>(),
    ) {
        let format = &CALL_FORMATS[format];
        let text = pieces.concat();
        let items = json!([text, {"key": null}, 1.5]);
        let reasoning = if has_reasoning && !format.has_channels() { "<think>Hm.</think>" } else { "" };
        let written = format_call(format.name, &text, &items, &number);
        let parsed = format.parse(&format!("{reasoning}{written}"), &tools(), false);
        let [Ok(call)] = &parsed.calls[..] else { panic!("{}: {parsed:?}", format.name) };
        assert_eq!(call.arguments["text"], json!(text), "{}", format.name);
        assert_eq!(call.arguments["items"], items, "{}", format.name);
        assert!(call.arguments_json.contains(&number), "{}", format.name);
        assert_eq!(parsed.content, reasoning, "{}", format.name);
    }

    #[test]
    fn streamed_text_is_always_a_prefix_of_the_final_content(
        format in 0..SAMPLE_CALLS.len(),
        parts in prop::collection::vec((0..12usize, 0..100usize), 0..6),
        is_truncated in any::<bool>(),
    ) {
        let pieces = ["é ", "\n", "<", "{", "<think>", "</think>", "[TOOL", "a"];
        let piece = |&(which, length): &(usize, usize)| match which {
            0..8 => pieces[which],
            8 => &SAMPLE_CALLS[format][..length.min(SAMPLE_CALLS[format].len())],
            _ => SAMPLE_CALLS[format],
        };
        let text = parts.iter().map(piece).collect::<String>();
        let format = &CALL_FORMATS[format];
        let content = format.parse(&text, &tools(), is_truncated).content;
        for (end, _) in text.char_indices() {
            let start = &text[..end];
            assert!(content.starts_with(&*format.streamable_content(start)), "{}: {start:?} of {text:?}", format.name);
        }
    }
}
