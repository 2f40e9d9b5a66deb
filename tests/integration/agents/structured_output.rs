//! Constrained decoding: the grammars, the server's answers, and training on the masked distribution.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rlhf_data::{CALL_FORMATS, ReasoningStart, ReplyConstraint, Tokenizer, ToolCallFormat};
use serde_json::{Value, json};

use super::serving::{RlhfServer, with_fields};
use super::training::write_agent;
use super::{JOB, rollout, schema, tokenizer, with_tool_calling_model};
use crate::common::{Sandbox, column, number, repository, succeed, torch_python};

const CHAT: &str = "/v1/chat/completions";

fn arguments_schema() -> Value {
    let properties = json!({
        "unit": {"enum": ["m", "7"]},
        "note": {"type": "string", "pattern": "^[a-c0-9]{1,4}$"},
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    });
    json!({"type": "object", "properties": properties, "required": ["unit", "n"]})
}

#[track_caller]
fn assert_satisfies_schema(arguments: &Value, text: &str) {
    assert!(arguments["unit"] == "m" || arguments["unit"] == "7", "{text}");
    assert!(arguments["n"].as_u64().is_some_and(|n| n < 100), "{text}");
    assert!(arguments.get("note").is_none_or(|note| (1..=4).contains(&note.as_str().unwrap().len())), "{text}");
    assert!(
        arguments.get("flags").is_none_or(|flags| flags.as_array().unwrap().iter().all(Value::is_boolean)),
        "{text}"
    );
}

/// Follows a grammar with random tokens. Returns `None` if it has not ended after some hundred.
fn random_text(tokenizer: &Tokenizer, grammar: &str, rng: &mut impl Rng) -> Option<String> {
    let mut matcher = tokenizer.grammar_matcher(grammar).unwrap();
    let mut tokens = Vec::new();
    while tokens.len() < 400 {
        let mask = matcher.mask().unwrap();
        let allowed =
            Vec::from_iter((0..32 * mask.len() as u32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1));
        let token = *allowed.choose(rng).unwrap();
        if tokenizer.end_tokens().contains(&token) {
            return Some(tokenizer.decode_with_special_tokens(&tokens).unwrap());
        }
        matcher.consume(token).unwrap();
        tokens.push(token);
    }
    None
}

#[test]
fn in_every_format_whatever_the_grammar_allows_parses_as_a_valid_call() {
    let tokenizer = tokenizer(&Sandbox::new(), "models/qwen2");
    let tool = json!({"type": "function", "function": {"name": "f", "strict": true, "parameters": arguments_schema()}});
    let mut rng = StdRng::seed_from_u64(0);
    for format in &CALL_FORMATS {
        let constraint = ReplyConstraint {
            content_schema: None,
            format: Some(format),
            tools: vec![&tool],
            requires_call: true,
            allows_parallel_calls: true,
            reasoning: ReasoningStart::Never,
        };
        let grammar = constraint.grammar(&tokenizer).unwrap();
        // A walk that enters Harmony's free analysis channel hardly ever leaves it.
        let texts = Vec::from_iter((0..40).filter_map(|_| random_text(&tokenizer, &grammar, &mut rng)));
        assert!(texts.len() > 10, "{}: {} texts", format.name, texts.len());
        for text in texts {
            let parsed = format.parse(&text, std::slice::from_ref(&tool), false);
            assert!(!parsed.calls.is_empty(), "{}: {text}", format.name);
            for call in parsed.calls {
                assert_satisfies_schema(&call.expect(&text).arguments.into(), &text);
            }
        }
    }
}

#[test]
fn where_text_is_allowed_a_call_after_it_is_still_constrained() {
    let tokenizer = tokenizer(&Sandbox::new(), "models/qwen2");
    let parameters = json!({"properties": {"n": {"type": "integer"}}});
    let tool = json!({"type": "function", "function": {"name": "f", "strict": true, "parameters": parameters}});
    for (name, text) in [
        ("granite", r#"Wait.<|tool_call|>[{"name": "f", "arguments": {"n": N}}]"#),
        ("granite", r#"<tool_call>[{"name": "f", "arguments": {"n": N}}]"#),
        ("nemotron_json", r#"Wait.<TOOLCALL>[{"name": "f", "arguments": {"n": N}}]</TOOLCALL>"#),
        ("gemma4", "Wait.<|tool_call>call:f{n:N}<tool_call|>"),
        ("glm4", "f\n{\"n\": N}"),
        ("glm4", "\nWait.<|assistant|>f\n{\"n\": N}"),
    ] {
        let format = ToolCallFormat::named(name);
        let constraint = ReplyConstraint {
            content_schema: None,
            format,
            tools: vec![&tool],
            requires_call: false,
            allows_parallel_calls: true,
            reasoning: ReasoningStart::Never,
        };
        let grammar = constraint.grammar(&tokenizer).unwrap();
        let valid = text.replace('N', "3");
        assert!(allows(&tokenizer, &grammar, &valid), "{valid}");
        assert!(matches!(format.unwrap().parse(&valid, &[], false).calls[..], [Ok(_)]), "{valid}");
        assert!(!allows(&tokenizer, &grammar, &text.replace('N', "true")), "{text}");
    }
}

fn allows(tokenizer: &Tokenizer, grammar: &str, text: &str) -> bool {
    let mut matcher = tokenizer.grammar_matcher(grammar).unwrap();
    tokenizer.encode(text).unwrap().into_iter().all(|token| matcher.consume(token).is_ok())
}

/// Gemma 4's arguments are not JSON, so rlhf writes the grammar of each nested value itself.
#[test]
fn gemmas_grammar_follows_nested_schemas() {
    let tokenizer = tokenizer(&Sandbox::new(), "models/qwen2");
    let format = ToolCallFormat::named("gemma4");
    let properties = json!({
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
        "extra": {},
        "Mode": {"anyOf": [{"const": {"a": ["b"]}}, {"type": "null"}]},
    });
    let point = json!({"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]});
    let parameters = json!({"properties": properties, "required": ["points"], "$defs": {"point": point}});
    let grammar = |parameters: Value| {
        let tool = json!({"type": "function", "function": {"name": "f", "strict": true, "parameters": parameters}});
        let constraint = ReplyConstraint {
            content_schema: None,
            format,
            tools: vec![&tool],
            requires_call: true,
            allows_parallel_calls: false,
            reasoning: ReasoningStart::Never,
        };
        constraint.grammar(&tokenizer)
    };
    let error = grammar(json!({"properties": {"a": {"type": "array", "uniqueItems": true}}})).unwrap_err();
    assert!(format!("{error:#}").contains("uniqueItems"));

    let grammar = grammar(parameters).unwrap();
    for (arguments, is_allowed) in [
        ("{points:[{x:1},{x:-2}]}", true),
        ("{extra:{k:[1.5,<|\"|>a,}<|\"|>,{}]},Mode:{a:[<|\"|>b<|\"|>]},points:[{x:1}]}", true),
        ("{Mode:null,points:[{x:1}]}", true),
        ("{points:[]}", false),
        ("{points:[{x:1},{x:1},{x:1}]}", false),
        ("{points:[{x:1.5}]}", false),
        ("{points:[{}]}", false),
        ("{Mode:3,points:[{x:1}]}", false),
    ] {
        let text = format!("<|tool_call>call:f{arguments}<tool_call|>");
        assert_eq!(allows(&tokenizer, &grammar, &text), is_allowed, "{text}");
        assert!(format.unwrap().parse(&text, &[], false).calls[0].is_ok(), "{text}");
    }
}

fn typed_request(schema: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    json!({"messages": [{"role": "user", "content": "Row 1"}], "response_format": format, "seed": 3, "max_tokens": 200})
}

#[test]
fn a_random_model_obeys_a_schema_in_any_batch() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/qwen2");
    let request = typed_request(arguments_schema());
    let many = server.post_json(CHAT, &with_fields(&request, json!({"n": 16})));
    for choice in many["choices"].as_array().unwrap() {
        let text = choice["message"]["content"].as_str().unwrap();
        assert_satisfies_schema(&serde_json::from_str(text).expect(text), text);
    }
    assert_eq!(server.post_json(CHAT, &request)["choices"][0], many["choices"][0]);
}

#[test]
fn a_forced_tool_is_called_even_where_the_model_would_answer() {
    let sandbox = with_tool_calling_model();
    let server = RlhfServer::start(&sandbox, "model.path=caller");
    let other = json!({"type": "function", "function": {"name": "other", "parameters": arguments_schema()}});
    let request = json!({
        "messages": [{"role": "user", "content": "Row 1"}],
        "tools": [schema(), other],
        "tool_choice": {"type": "function", "function": {"name": "other"}},
        "n": 8,
    });
    for choice in server.post_json(CHAT, &request)["choices"].as_array().unwrap() {
        let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else { panic!("{choice}") };
        assert_eq!(call["function"]["name"], "other");
        let text = call["function"]["arguments"].as_str().unwrap();
        assert_satisfies_schema(&serde_json::from_str(text).unwrap(), text);
    }
}

#[test]
fn an_unsupported_or_oversized_schema_is_rejected_and_the_server_goes_on() {
    let sandbox = Sandbox::new();
    let server = RlhfServer::start(&sandbox, "model.path=models/qwen2");
    for (schema, cause) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "not supported"),
        (json!({"enum": Vec::from_iter((0..40_000).map(|value| format!("value {value}")))}), "too large"),
    ] {
        let response = server.post(CHAT, &typed_request(schema));
        assert_eq!(response.status(), 400, "{cause}");
        let text = response.text().unwrap();
        assert!(text.contains(cause), "{text}");
    }
    server.post_json(CHAT, &typed_request(json!({"type": "boolean"})));
}

#[test]
fn stored_turns_of_format_version_3_are_trained_on_under_their_grammars() {
    let sandbox = Sandbox::new();
    let file = repository("tests/data/v3/trajectories.parquet");
    let job = format!("model.path=models/qwen2 data.train_files={} data.batch_size=8 trainer.steps=1", file.display());
    let step = &sandbox.train("run", &format!("{job} --plugin grpo"))[0];
    assert!((number(step, "rollout_corr/rollout_is_mean") - 1.0).abs() < 1e-4);
    // The game is zero-sum, but for a score of 0.5 on the first player's turn.
    assert_eq!(number(step, "roles/a/score") + number(step, "roles/b/score"), 0.5);
}

/// Writes an agent that asks twice for JSON with this schema, and is rewarded for the digits in it.
fn write_typed_agent(sandbox: &Sandbox, schema: &Value) {
    write_agent(
        sandbox,
        &format!(
            "typed = {{'type': 'json_schema', 'json_schema': {{'schema': json.loads('{schema}')}}}}\n\
             messages = [user(data['prompt'])]\n\
             for _ in range(2): messages += [ask(*at, messages, response_format=typed)['message'], user('Again')]\n\
             return sum(map(int, filter(str.isdigit, messages[1]['content'] + messages[3]['content'])))"
        ),
    );
}

#[test]
#[ignore = "needs Python"]
fn the_sampler_the_trainer_and_the_reference_use_the_same_masks() {
    let sandbox = with_tool_calling_model();
    write_typed_agent(&sandbox, &arguments_schema());
    let job = format!("{JOB} --plugin grpo --plugin low_var_kl");
    for precision in ["float32", "bfloat16"] {
        let settings = format!("agent.path=agent.py rollout.recompute_log_probs=true precision={precision}");
        let steps = sandbox.train(precision, &format!("{job} {settings}"));
        assert_eq!(column(&steps, "training/rollout_log_probs_diff_max"), [0.0; 2]);
        assert_eq!(number(&steps[0], "actor/kl_loss"), 0.0);
        assert!(number(&steps[0], "actor/grad_norm") > 0.0);
    }

    // Stored episodes keep their grammars, so the offline trainer finds the sampler's probabilities too.
    rollout(&sandbox, "agent.path=agent.py");
    let offline = sandbox.train("offline", &format!("{job} data.train_files=out.parquet data.batch_size=12"));
    assert_eq!(number(&offline[0], "rollout_corr/k3_kl"), 0.0);
}

#[test]
#[ignore = "needs Python with PyTorch and transformers"]
fn slow_the_gradient_is_that_of_torchs_masked_softmax() {
    let sandbox = with_tool_calling_model();
    write_typed_agent(&sandbox, &arguments_schema());
    let tokenizer = tokenizer(&sandbox, "caller");
    let mut episodes = Vec::new();
    for row in rollout(&sandbox, "agent.path=agent.py").0 {
        let response = row.response_ids.unwrap();
        let mut masks = vec![None; response.len()];
        for turn in &row.turns {
            let of_turn = tokenizer.grammar_masks(turn.grammar.as_ref().unwrap(), &response[turn.tokens()]).unwrap();
            masks.splice(turn.tokens(), of_turn.into_iter().map(Some));
        }
        episodes.push(json!({"prompt": row.prompt_ids, "response": response, "masks": masks, "reward": row.reward, "uid": row.uid}));
    }
    sandbox.write_rows("episodes.jsonl", episodes);
    let job = "--plugin grpo data.train_files=out.parquet data.batch_size=12 trainer.steps=1 actor.weight_decay=0";
    sandbox.train("run", &format!("{JOB} {job} actor.clip_grad=1e9"));
    succeed(torch_python().current_dir(sandbox.path("")).arg(repository("tests/python/masked_step.py")));
    sandbox.assert_same_update("run/model", &sandbox.weights("torch"), "caller");
}
