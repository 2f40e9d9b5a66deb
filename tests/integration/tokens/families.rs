//! What is unusual in some families' chat templates, each in a short template that behaves like the published one.

use rlhf_data::{ColumnOptions, Message, ReasoningStart, ReplyConstraint, Tokenizer, read_rows};
use serde_json::{Value, json};

use super::tokenizer;
use crate::common::Sandbox;

/// A tool's result stays within the model's turn, and the text beside a call follows the result.
const GEMMA4: &str = r#"{% for m in messages if m.role != 'tool' %}
{%- set at = messages.index(m) %}
{%- if m.role == 'user' or loop.previtem.role == 'user' %}<|turn>{{ m.role + '\n' }}{% endif %}
{%- if m.reasoning and loop.last %}<|channel>thought{{ '\n' + m.reasoning + '\n' }}<channel|>{% endif %}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{
{%- for k, v in call.function.arguments | dictsort %}{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v }}
{{- '' if loop.last else ',' }}{% endfor %}}<tool_call|><|tool_response>
{%- if messages[at + 1] %}{{ messages[at + 1].content }}<tool_response|>{% endif %}{% endfor %}
{{- (m.content or '').split('<channel|>')[-1] }}{% if not m.tool_calls %}<turn|>{% endif %}{% endfor %}
{%- if add_generation_prompt and messages[-1].role == 'user' %}<|turn>assistant{{ '\n' }}{% endif %}"#;
/// No token ends a turn, and neither calls nor results are in OpenAI's form.
const GLM4: &str = r#"{% for m in messages %}
{%- if m.role == 'observation' %}<|observation|>{% elif m.role != 'tool' %}<|{{ m.role }}|>{{ m.metadata }}{% endif %}
{%- if m.role != 'tool' %}{{ '\n' + m.content }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"#;
const GRANITE3: &str = r#"{% if tools %}Call with <|tool_call|>.{% endif %}
{%- for m in messages %}<|start_of_role|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start_of_role|>assistant:{% endif %}"#;
/// The template opens the last turn's reasoning, and leaves it to the content to close it.
const NEMOTRON_NANO2: &str = r#"{% for m in messages %}{{ m.role }}:
{%- if m.role == 'assistant' and loop.last %}<think>{% endif %}{{ m.content }}<|end|>{% endfor %}
{%- if add_generation_prompt %}assistant:<think>{% endif %}"#;
const MINISTRAL3: &str = r#"{% for m in messages %}
{%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.content is string %}{{ m.content }}<|end|>
{%- else %}[THINK]{{ m.content[0].thinking }}[/THINK]{% endif %}{% endfor %}"#;

/// Loads a tiny tokenizer with this template, in which the families' markers are special tokens.
fn with_template(sandbox: &Sandbox, template: &str) -> Tokenizer {
    let ends = ["<turn|>", "<|tool_response>", "<|user|>", "<|observation|>", "<|end|>"];
    let others = ["<|channel>", "<channel|>", "[THINK]", "[/THINK]"];
    sandbox.copy_model("qwen2", "model");
    sandbox.edit_json("model/config.json", |config| config["vocab_size"] = json!(1000));
    sandbox.edit_json("model/tokenizer_config.json", |config| {
        config["additional_special_tokens"] = json!([&ends[..], &others[..]].concat());
    });
    let ids = ends.map(|end| tokenizer(sandbox, json!({})).encode(end).unwrap()[0]);
    sandbox.write("model/generation_config.json", json!({"eos_token_id": ids}).to_string());
    tokenizer(sandbox, json!({"chat_template": template}))
}

/// Returns the text of a demonstration that follows a question, with `⟦` and `⟧` around what is trained on.
fn trained_text(template: &str, replies: &[Value]) -> String {
    let sandbox = Sandbox::new();
    let tokenizer = with_template(&sandbox, template);
    let messages = [&[json!({"role": "user", "content": "Q"})], replies].concat();
    sandbox.write_rows("chat.jsonl", [json!({"messages": messages})]);
    let columns = ColumnOptions { shape: None, ..ColumnOptions::default() };
    let row = read_rows(sandbox.path("chat.jsonl").to_str().unwrap(), &columns).unwrap().remove(0);
    let encoded = tokenizer.encode_transcript(&row.transcripts[0], row.template_inputs(), 1000).unwrap();
    let tokens = Vec::from_iter(encoded.ids.into_iter().zip(encoded.mask));
    let mut text = String::new();
    for span in tokens.chunk_by(|a, b| a.1 == b.1) {
        let decoded = tokenizer.decode_with_special_tokens(&Vec::from_iter(span.iter().map(|(id, _)| *id))).unwrap();
        text += &if span[0].1 { format!("⟦{decoded}⟧") } else { decoded };
    }
    text.split_once('Q').unwrap().1.into()
}

fn call(content: &str, name: &str) -> Value {
    json!({"role": "assistant", "content": content, "tool_calls": [{"name": name, "arguments": {"n": 3}}]})
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn each_templates_call_format_is_detected() {
    let sandbox = Sandbox::new();
    for (template, name) in [(GEMMA4, "gemma4"), (GLM4, "glm4"), (GRANITE3, "granite")] {
        assert_eq!(with_template(&sandbox, template).call_format().unwrap().unwrap().name, name);
    }
}

#[test]
fn gemma_trains_on_calls_and_the_text_beside_them_but_not_on_results() {
    let chat = [call("A", "f"), say("tool", "1"), call("B", "g"), say("tool", "2"), say("assistant", "C")];
    assert_eq!(
        trained_text(GEMMA4, &chat),
        "<turn|><|turn>assistant\n⟦<|tool_call>call:f{n:3}<tool_call|><|tool_response>⟧1<tool_response|>\
         ⟦A<|tool_call>call:g{n:3}<tool_call|><|tool_response>⟧2<tool_response|>⟦BC<turn|>⟧"
    );
}

#[test]
fn glm_gets_its_calls_as_metadata_and_trains_on_the_token_that_ends_each_turn() {
    assert_eq!(
        trained_text(GLM4, &[call("A", "f"), say("tool", "1"), say("assistant", "B")]),
        "<|assistant|>⟦\nA<|assistant|>f\n{\"n\": 3}<|observation|>⟧\n1<|assistant|>⟦\nB<|user|>⟧"
    );
    assert_eq!(trained_text(GLM4, &[call("", "f")]), "<|assistant|>⟦f\n{\"n\": 3}<|observation|>⟧");
}

#[test]
fn granite_gets_its_calls_in_the_content() {
    assert_eq!(
        trained_text(GRANITE3, &[call("", "f")]),
        r#"<|end|><|start_of_role|>assistant:⟦<|tool_call|>[{"name": "f", "arguments": {"n": 3}}]<|end|>⟧"#
    );
}

#[test]
fn the_last_turns_reasoning_is_written_once_in_the_familys_own_tags() {
    let in_field = json!({"role": "assistant", "content": "A", "reasoning_content": "R"});
    let gemma = "<turn|><|turn>assistant\n⟦<|channel>thought\nR\n<channel|>A<turn|>⟧";
    for (template, reply, want) in [
        (GEMMA4, in_field.clone(), gemma),
        (GEMMA4, say("assistant", "<|channel>thought\nR\n<channel|>A"), gemma),
        (MINISTRAL3, in_field.clone(), "[/INST]⟦[THINK]R[/THINK]A<|end|>⟧"),
        (NEMOTRON_NANO2, in_field, "<|end|>assistant:<think>⟦R\n</think>\n\nA<|end|>⟧"),
        (NEMOTRON_NANO2, say("assistant", "<think>R</think>A"), "<|end|>assistant:<think>⟦R</think>A<|end|>⟧"),
    ] {
        assert_eq!(trained_text(template, &[reply]), want);
    }
}

#[test]
fn a_replys_reasoning_is_split_off_and_may_precede_structured_output() {
    let sandbox = Sandbox::new();
    for (template, reply) in [(GEMMA4, "<|channel>thought\nR\n<channel|>true"), (MINISTRAL3, "[THINK]R[/THINK]true")] {
        let tokenizer = with_template(&sandbox, template);
        let prompt = tokenizer.encode(&tokenizer.render(&[Message::user("Q")], true).unwrap()).unwrap();
        let reasoning = tokenizer.reasoning_start(&prompt).unwrap();
        assert!(matches!(reasoning, ReasoningStart::Optional(_)));
        assert!(!reasoning.can_stay_in_content());
        assert_eq!(reasoning.split(reply, false), (Some("R"), "true"));

        let constraint = ReplyConstraint {
            content_schema: Some(&json!({"type": "boolean"})),
            format: None,
            tools: Vec::new(),
            requires_call: false,
            allows_parallel_calls: false,
            reasoning,
        };
        let mut matcher = tokenizer.grammar_matcher(&constraint.grammar(&tokenizer).unwrap()).unwrap();
        for token in tokenizer.encode(reply).unwrap() {
            assert!(tokenizer.special_token(token).is_none_or(|text| reasoning.has_marker(&text)));
            matcher.consume(token).unwrap();
        }
    }
}

/// Nemotron-H's configs have `"time_step_limit": [0.0, Infinity]`.
#[test]
fn the_tokenizer_reads_a_model_config_that_has_an_infinity() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox.write("model/config.json", r#"{"time_step_limit": [0.0, Infinity], "eos_token_id": 7}"#);
    assert!(tokenizer(&sandbox, json!({})).end_tokens().contains(&7));
}
