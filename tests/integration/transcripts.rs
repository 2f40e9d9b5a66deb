//! Tests of SFT demonstrations and preference pairs: their columns, the tokens that are trained on, and unusable rows.

use serde_json::{Value, json};

use crate::common::{Sandbox, column};

const JOB: &str = "model.path=models/llama data.train_files=rows.jsonl data.batch_size=1 trainer.steps=1";
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";
const OPENING: &str = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

fn chat(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

/// Returns the spans of a row that `rlhf data show` marks as trained on.
fn trained_spans(sandbox: &Sandbox, row: Value, options: &str) -> Vec<String> {
    sandbox.write_rows("rows.jsonl", [row]);
    let shown = sandbox.run(&format!("data show rows.jsonl --model models/llama {options}")).stdout;
    let marked = shown.split_once("⟧:\n").unwrap().1.split('⟦').skip(1);
    marked.map(|run| run.split_once('⟧').unwrap().0.into()).collect()
}

#[test]
fn each_column_convention_gives_the_same_chat() {
    let sandbox = Sandbox::new();
    let turns = [("system", "Be brief."), ("user", "Add\n1 and 2"), ("assistant", "3")];
    let sharegpt = [("human", "Add\n1 and 2"), ("gpt", "3")].map(|(from, value)| json!({"from": from, "value": value}));
    let rows = [
        json!({"messages": chat(&turns), "prompt": "unused"}),
        json!({"messages": chat(&turns).to_string()}),
        json!({"prompt": chat(&turns[..2]), "completion": chat(&turns[2..])}),
        json!({"prompt": chat(&turns[..2]), "completion": 3}),
        json!({"system": "Be brief.", "instruction": "Add", "input": "1 and 2", "output": "3", "text": "unused"}),
        json!({"system": "Be brief.", "conversations": sharegpt}),
    ];
    for (index, row) in rows.into_iter().enumerate() {
        assert_eq!(trained_spans(&sandbox, row, ""), ["3<|im_end|>\n"]);
        sandbox.run(&format!("sft {JOB} --out {index}"));
        assert!(sandbox.has_same_weights("0/model", &format!("{index}/model")), "{index}");
    }
    sandbox.write("rows.csv", "\u{feff}System;Instruction;Input;Output\r\nBe brief.;Add;1 and 2;3\r\n");
    sandbox.run(&format!("sft {JOB} data.train_files=rows.csv --out csv"));
    assert!(sandbox.has_same_weights("0/model", "csv/model"));
}

#[test]
fn a_pair_is_trained_on_after_its_prompt_however_that_is_given() {
    let sandbox = Sandbox::new();
    let earlier = [("user", "Hi"), ("assistant", "Yes"), ("user", "Sum")];
    let [chosen, rejected] = ["3", "4"].map(|reply| chat(&[&earlier[..], &[("assistant", reply)]].concat()));
    for row in [
        json!({"chosen": chosen, "rejected": rejected}),
        json!({"prompt": "Sum", "chosen": chosen, "rejected": rejected}),
        json!({"prompt": chat(&earlier), "chosen": "3", "rejected": "4"}),
    ] {
        assert_eq!(trained_spans(&sandbox, row, ""), ["3<|im_end|>\n", "4<|im_end|>\n"]);
    }
    let text = |reply: &str| format!("\n\nHuman: é?\n\nAssistant: {reply}");
    assert_eq!(
        trained_spans(&sandbox, json!({"chosen": text("é"), "rejected": text("è")}), ""),
        [" é<|im_end|>", " è<|im_end|>"]
    );
    assert_eq!(trained_spans(&sandbox, json!({"prompt": "List:", "completion": "[1, 2]"}), ""), ["[1, 2]<|im_end|>"]);
}

#[test]
fn the_assistants_turns_are_found_under_any_template() {
    let sandbox = Sandbox::new();
    let turns = [("user", "A"), ("assistant", "<think>x</think>B"), ("user", "B"), ("assistant", "<think>y</think>C")];
    let row = json!({"messages": chat(&turns)});
    let drops_earlier_reasoning =
        CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]");
    let with_generation_markers = CHATML.replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}{%- generation -%}\n {{ m.content }}\n\
        {%- endgeneration %}{% else %}{{ m.content }}{% endif %}",
    );
    let whole = ["<think>x</think>B<|im_end|>\n", "<think>y</think>C<|im_end|>\n"];
    for (template, want) in [
        (format!("{CHATML}{OPENING}"), whole),
        (format!("{drops_earlier_reasoning}{OPENING}"), ["B<|im_end|>\n", whole[1]]),
        (format!("{CHATML}{}", OPENING.replace("assistant\n", "assistant\n<think>\n")), whole),
        (
            format!("{CHATML}{}", OPENING.replace("{% endif", "{% else %}END{% endif")),
            [whole[0], "<think>y</think>C<|im_end|>\nEND"],
        ),
        (format!("{with_generation_markers}{OPENING}"), ["<think>x</think>B", "<think>y</think>C"]),
    ] {
        sandbox.write("template.jinja", &template);
        assert_eq!(trained_spans(&sandbox, row.clone(), "--chat-template template.jinja"), want, "{template}");
    }
    let tool_result_inside_turn = "{% for m in messages %}{{ m.content }}{% if m.role == 'user' %}:\
        {% elif loop.last or loop.nextitem.role == 'user' %}<|im_end|>{% endif %}{% endfor %}";
    sandbox.write("template.jinja", tool_result_inside_turn);
    sandbox.write_rows(
        "rows.jsonl",
        [json!({"messages": chat(&[("user", "A"), ("assistant", "B"), ("tool", "C"), ("assistant", "D")])})],
    );
    sandbox.run_expecting_error(&format!("sft {JOB} data.chat_template=template.jinja"), &["message 3", "generation"]);
}

#[test]
fn an_unusable_row_is_rejected_dropped_or_truncated_as_configured() {
    let sandbox = Sandbox::new();
    let long = "the sum of 1 and 2 ".repeat(20);
    let unusable = "data.filter_unusable_rows=true";
    let good = json!({"prompt": "Sum", "completion": " 3", "chosen": null});
    let pair = json!({"prompt": "Sum", "chosen": " 3", "rejected": " 4"});
    for (command, bad, cause, remedy) in [
        ("sft", json!({"messages": chat(&[("user", "Sum")])}), "no assistant's turn", unusable),
        ("sft", json!({"prompt": "Sum", "completion": ""}), "to train on", unusable),
        ("dpo", json!({"prompt": "Sum", "chosen": " 3", "rejected": " 3"}), "are the same", unusable),
        ("reward", json!({"chosen": "Sum", "rejected": "Sum"}), "are the same", unusable),
        ("sft", json!({"text": long}), "too long", "data.filter_overlong_prompts=true"),
        ("sft", json!({"prompt": long, "completion": "3"}), "too long", "data.truncation=left"),
        ("dpo", json!({"prompt": "Sum", "chosen": long, "rejected": "4"}), "too long", "data.truncation=right"),
    ] {
        sandbox.write_rows("rows.jsonl", [if command == "sft" { good.clone() } else { pair.clone() }, bad]);
        let job = format!("{command} {JOB} model.max_length=20 --dry-run");
        sandbox.run_expecting_error(&job, &["rows.jsonl", "line 2", cause, remedy.split('=').next().unwrap()]);
        assert!(sandbox.run(&format!("{job} {remedy}")).stderr.contains("1 of 2 rows"), "{job} {remedy}");
    }
    sandbox.write_rows(
        "rows.jsonl",
        [json!({"prompt": "Sum", "chosen": format!("{long}3"), "rejected": format!("{long}4")})],
    );
    sandbox
        .run_expecting_error(&format!("dpo {JOB} model.max_length=20 data.truncation=right"), &["once they are cut"]);

    sandbox.write_rows("rows.jsonl", [pair, json!({"prompt": null, "chosen": "It is 3", "rejected": "It is 4"})]);
    sandbox.run_expecting_error(&format!("dpo {JOB}"), &["line 2", "the prompt is missing"]);

    // A huge prompt is truncated from the left, and its completion is kept.
    sandbox.write_rows("rows.jsonl", [json!({"prompt": long.repeat(5000), "completion": "3"})]);
    sandbox.run(&format!("sft {JOB} model.max_length=20 data.truncation=left --out run"));
    assert_eq!(
        ["prompt_length/mean", "response_length/mean"].map(|name| column(&sandbox.metrics("run"), name)[0]),
        [18.0, 2.0]
    );
}
