//! Training on episodes with tools, environments and agents.

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use super::{ADD_TOOL, JOB, rollout, token_spans, tokenizer, with_tool_calling_model};
use crate::common::{LAUNCHERS, Sandbox, column, json_lines, number, repository};
use crate::without_timing;

const TOOLS: &str = "tools.path=tools.py --plugin last_number";

/// Writes `agent.py`, whose `run` function has this body. The body can use the client in `tests/python/wire.py`, and
/// `at`, which holds the server's URL and API key.
pub fn write_agent(sandbox: &Sandbox, body: &str) {
    sandbox.write("wire.py", std::fs::read(repository("tests/python/wire.py")).unwrap());
    let body = body.replace('\n', "\n    ");
    sandbox.write(
        "agent.py",
        format!("from wire import *\n\ndef run(data, base_url, api_key):\n    at = base_url, api_key\n    {body}\n"),
    );
}

#[test]
#[ignore = "needs Python"]
fn only_sampled_tokens_are_trained_on_and_nothing_is_computed_twice() {
    let sandbox = with_tool_calling_model();
    let (rows, stderr) = rollout(&sandbox, TOOLS);
    let tokenizer = tokenizer(&sandbox, "caller");
    assert!(stderr.contains("the chat template suits tools"), "{stderr}");
    assert_eq!(rows.len(), 12, "{stderr}");
    let mut results = 0;
    for row in &rows {
        for (turn, between) in token_spans(row, true).iter().zip(token_spans(row, false)) {
            let [turn, between] = [turn, &between].map(|ids| tokenizer.decode_with_special_tokens(ids).unwrap());
            let called = turn.strip_prefix("<tool_call>{\"name\": \"add\", \"arguments\": {\"a\": ");
            if let Some(a) = called.and_then(|rest| rest.strip_suffix("}}</tool_call><|im_end|>")?.parse::<u32>().ok())
            {
                assert_eq!(between, format!("\n<|im_start|>tool\n{}<|im_end|>\n<|im_start|>assistant\n", a + 1));
                results += 1;
            }
        }
    }
    assert!(results >= 12, "{results}");

    for precision in ["float32", "bfloat16"] {
        let job = format!(
            "{JOB} {TOOLS} --plugin gae --plugin low_var_kl rollout.recompute_log_probs=true precision={precision}"
        );
        assert_eq!(column(&sandbox.train(precision, &job), "training/rollout_log_probs_diff_max"), [0.0; 2]);
    }
    // A single episode prefills only its prompt, the last token of each turn, and the tokens between its turns.
    let one = format!("{TOOLS} data.batch_size=1 data.train_max_samples=1 rollout.n=1 rollout.top_k=1");
    let row = &rollout(&sandbox, &one).0[0];
    let step = &sandbox.train("one", &format!("{JOB} {one}"))[0];
    let prompt_tokens = row.prompt_ids.as_ref().unwrap().len();
    let prefilled = prompt_tokens + token_spans(row, false).iter().map(|span| span.len() + 1).sum::<usize>();
    assert_eq!(number(step, "perf/sampling/prompt_tokens"), prefilled as f64);
    let turns = token_spans(row, true).len() as f64;
    assert!(turns > 1.0);
    assert_eq!(number(step, "episodes/turns"), turns);
    assert_eq!(number(step, "tools/call_frequency"), turns - 1.0);

    let spans = json_lines(&sandbox.read("one/samples.jsonl"))[0]["conversation"][0].as_array().unwrap().clone();
    let trained =
        spans.iter().filter(|span| span["trained"] == true).map(|span| span["text"].as_str().unwrap().to_owned());
    assert!(trained.eq(token_spans(row, true).iter().map(|run| tokenizer.decode_with_special_tokens(run).unwrap())));
    let report = sandbox.read("one/report.html");
    assert!(report.contains("<mark>&lt;tool_call&gt;"));
    assert!(report.contains("Turns and calls"));
}

#[test]
#[ignore = "needs Python"]
fn the_turn_and_token_limits_end_an_episode_after_an_assistant_turn() {
    let sandbox = with_tool_calling_model();
    let greedy = format!("{TOOLS} rollout.n=1 rollout.top_k=1");
    let whole = &rollout(&sandbox, &greedy).0[0];
    let first = token_spans(whole, true).remove(0);
    let between = token_spans(whole, false)[0].len();
    let length = |extra: usize| format!("data.max_response_length={}", first.len() + between + extra);
    for limit in ["rollout.max_turns=1".into(), length(0)] {
        assert_eq!(rollout(&sandbox, &format!("{greedy} {limit}")).0[0].response_ids.as_ref(), Some(&first));
    }
    let cut = rollout(&sandbox, &format!("{greedy} {}", length(2))).0.remove(0);
    assert_eq!(cut.response_ids.unwrap(), whole.response_ids.as_ref().unwrap()[..first.len() + between + 2]);
}

#[test]
#[ignore = "needs Python"]
fn tools_agents_commands_and_environments_give_the_same_episodes() {
    let sandbox = with_tool_calling_model();
    let ids = |settings: &str| {
        let rows = rollout(&sandbox, &format!("{settings} rollout.temperature=0.5")).0;
        rows.into_iter()
            .map(|row| (row.prompt_ids, row.response_ids, row.response_mask, row.reward))
            .collect::<Vec<_>>()
    };
    // The rows list the tool, so the agent's first request equals the row's prompt, and gets the same random stream.
    let tools = [super::schema()];
    let row = |index| json!({"prompt": format!("Row {index}"), "number": index, "answer": "1", "tools": tools});
    sandbox.write_rows("rows.jsonl", (0..4).map(row));
    let want = ids(TOOLS);
    write_agent(&sandbox, "use_tools(data, *at)");
    assert!(ids("agent.path=agent.py --plugin last_number") == want);
    let program = "import os, sys\nfrom wire import *\n\
        keys = os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY']\n\
        print('thinking')\nprint(int(use_tools(json.load(sys.stdin), *keys).endswith('1')))";
    sandbox.write("program.py", program);
    sandbox.write("job.yaml", "agent: {command: python3 program.py}");
    assert!(ids("job.yaml") == want);
    let method = ADD_TOOL.replace("(a: int)", "(self, a: int)").replace('\n', "\n    ");
    sandbox.write("environment.py", format!("class Sums:\n    def reset(self, number, **_): pass\n{method}"));
    assert!(ids("environment.path=environment.py --plugin last_number") == want);
    sandbox.write(
        "verls.py",
        ADD_TOOL.replace("def add", "from verl.tools.function_tool import function_tool\n@function_tool\ndef add"),
    );
    assert!(ids("actor_rollout_ref.rollout.multi_turn.function_tool_path=verls.py --plugin last_number") == want);
}

#[test]
#[ignore = "needs Python"]
fn an_agent_with_one_request_trains_as_plain_sampling_does() {
    let sandbox = with_tool_calling_model();
    let job = format!("{JOB} model.path=models/llama data.max_response_length=9 --plugin regex:pattern=e");
    write_agent(&sandbox, "ask(*at, [user(data['prompt'])], seed=5, temperature=0)");
    sandbox.train("plain", &job);
    sandbox.train("agent", &format!("{job} agent.path=agent.py"));
    assert!(sandbox.has_same_weights("plain/model", "agent/model"));
    assert!(!sandbox.has_same_weights("plain/model", "models/llama"));
}

#[test]
#[ignore = "needs Python"]
fn a_rewritten_history_starts_a_new_sequence_and_a_retried_request_does_not() {
    let sandbox = with_tool_calling_model();
    let body = "first = [user(data['prompt'])]\nretried = ask(*at, first, max_tokens=6)\n\
        assert ask(*at, first, retries=1, max_tokens=6) == retried\n\
        seen = ask(*at, first, max_tokens=6)\nassert seen != retried\n\
        turns = [retried, seen] + [ask(*at, first + [seen['message'], user(more)], max_tokens=6) for more in 'ab']\n\
        turns += [ask(*at, [user('In short')], max_tokens=6) for _ in range(seen['token_ids'][0] % 2)]\n\
        return {'score': sum(sum(turn['token_ids']) for turn in turns), 'turns': len(turns)}";
    write_agent(&sandbox, body);
    let job = "model.path=models/llama agent.path=agent.py rollout.ignore_eos=true";
    let rows = rollout(&sandbox, job).0;
    let tokenizer = tokenizer(&sandbox, "models/llama");
    assert_eq!(rows.len(), 12);
    assert!([2, 3].iter().all(|&count| rows.iter().any(|row| row.earlier.len() == count)));
    for row in &rows {
        let trained: Vec<u32> =
            row.earlier.iter().chain([row]).flat_map(|item| token_spans(item, true)).flatten().collect();
        assert_eq!(row.reward, Some(trained.iter().sum::<u32>().into()));
        // A truncated turn is closed by an end token that is not trained on.
        assert!(
            tokenizer
                .decode_with_special_tokens(token_spans(row, false).last().unwrap())
                .unwrap()
                .ends_with("<|im_end|>\n<|im_start|>assistant\n")
        );
    }

    // Each episode counts once in its group's mean, and all of its tokens get its advantage.
    let offline =
        format!("{JOB} model.path=models/llama data.train_files=out.parquet data.batch_size=12 trainer.steps=1");
    let step = &sandbox
        .train("offline", &format!("{offline} --plugin grpo:norm_adv_by_std_in_grpo=false --plugin low_var_kl"))[0];
    let mut sum = 0.0;
    let mut tokens = 0.0;
    for group in rows.chunks(3) {
        let mean = group.iter().flat_map(|row| row.reward).sum::<f64>() / 3.0;
        for row in group {
            let count = 6.0 * (row.earlier.len() + 2) as f64;
            sum += count * (row.reward.unwrap() - mean);
            tokens += count;
        }
    }
    assert!((number(step, "critic/advantages/mean") - sum / tokens).abs() < 1e-3, "{step}");
    assert!((sum / tokens).abs() > 1.0, "{step}");
    assert!((number(step, "rollout_corr/rollout_is_mean") - 1.0).abs() < 1e-6);
    let online =
        sandbox.train("online", &format!("{JOB} {job} actor.mini_batch_size=2 --plugin gae --plugin low_var_kl"));
    assert_eq!(number(&online[0], "episodes/turns"), number(&online[0], "reward/agent/turns"));
}

#[test]
#[ignore = "needs Python"]
fn an_environment_starts_its_episode_and_scores_it() {
    let sandbox = with_tool_calling_model();
    let method = ADD_TOOL
        .replace("(a: int)", "(self, a: int)")
        .replace("return", "self.calls += 1; return")
        .replace('\n', "\n    ");
    let file = format!(
        "class Sums:\n    def reset(self, number, prompt):\n        self.calls = 0\n        return f' {{number}}'\n    \
         async def get_reward(self): return self.calls\n{method}\n\
         class Quiet:\n    calls = 0\n    def reset(self, **_): pass\n\
         def compute_score(environments, number, **_): return [10 * each for each in number]\n"
    );
    sandbox.write("environment.py", file);
    let row = |(number, name)| json!({"prompt": "Row", "number": number, "environment": name});
    sandbox.write_rows("rows.jsonl", [(1, "Sums"), (2, "Quiet")].map(row));
    let job = "environment.path=environment.py reward.function.path=environment.py rollout.n=1 rollout.top_k=1";
    let rows = rollout(&sandbox, job).0;
    let tokenizer = tokenizer(&sandbox, "caller");
    let [sums, quiet] = [0, 1].map(|index| tokenizer.decode(rows[index].prompt_ids.as_ref().unwrap()).unwrap());
    assert!(sums.contains("\"add\""), "{sums}{quiet}");
    assert!(sums.contains("Row 1\n"), "{sums}{quiet}");
    assert!(!quiet.contains("add"), "{sums}{quiet}");
    assert_eq!(rows[0].reward, Some(10.0 + token_spans(&rows[0], false).len() as f64));
    assert_eq!(rows[1].reward, Some(20.0));
    sandbox.write_rows("rows.jsonl", [(1, "Sums"), (2, "Other")].map(row));
    sandbox.run_expecting_error(&format!("train {JOB} {job} --dry-run"), &["line 2", "Quiet, Sums"]);
}

fn assert_same_run(sandbox: &Sandbox, a: &str, b: &str) {
    assert_eq!(without_timing(&sandbox.metrics(a)), without_timing(&sandbox.metrics(b)));
    assert!(sandbox.has_same_weights(&format!("{a}/model"), &format!("{b}/model")));
    assert_eq!(sandbox.read(&format!("{a}/samples.jsonl")), sandbox.read(&format!("{b}/samples.jsonl")));
}

#[test]
#[ignore = "needs Python"]
fn asynchronous_episodes_are_deterministic_and_survive_a_checkpoint() {
    let sandbox = with_tool_calling_model();
    let slow = ADD_TOOL.replace("return a + 1", "time.sleep(os.urandom(1)[0] / 2000); return random.randint(1, 3)");
    sandbox.write("tools.py", format!("import os, random, time\n{slow}"));
    let job = format!("{JOB} {TOOLS} rollout.lag=1 --plugin grpo");
    sandbox.train("whole", &format!("{job} trainer.steps=3"));
    for steps in [1, 3] {
        sandbox.train("parts", &format!("{job} trainer.steps={steps}"));
    }
    assert_same_run(&sandbox, "whole", "parts");
}

#[test]
#[ignore = "needs Python and MPI"]
fn a_seed_gives_the_same_result_in_any_order_after_a_kill_and_on_two_ranks() {
    let sandbox = with_tool_calling_model().with_launcher(LAUNCHERS[0]);
    let slow = ADD_TOOL.replace("return a + 1", "time.sleep(os.urandom(1)[0] / 2000); return random.randint(1, 3)");
    sandbox.write("tools.py", format!("import os, random, time\n{slow}"));
    let job =
        format!("{JOB} {TOOLS} trainer.steps=4 checkpoint.every=1 data.val_files=rows.jsonl val.every=2 --plugin grpo");
    let steps = sandbox.train("first", &job);
    assert!(steps[1..].iter().any(|step| number(step, "actor/grad_norm") > 0.0));
    sandbox.train("second", &format!("{job} rollout.max_episodes=2 rollout.cache_gb=0.0008"));
    assert_same_run(&sandbox, "first", "second");

    let mut child = sandbox
        .command(&format!("train --out killed {job}"))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while std::fs::read_to_string(sandbox.path("killed/metrics.jsonl")).unwrap_or_default().lines().count() < 2 {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(100));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    sandbox.train("killed", &job);
    assert_same_run(&sandbox, "first", "killed");

    for layout in ["fsdp:gather_for_sampling=false", "tensor_parallel"] {
        let ranks: Vec<Value> = sandbox.train(&layout[..4], &format!("{job} --ranks 2 --plugin {layout}"));
        assert_eq!(column(&ranks[1..], "response_length/mean"), column(&steps[1..], "response_length/mean"));
        sandbox.assert_same_update(&format!("{}/model", &layout[..4]), &sandbox.weights("first/model"), "caller");
    }
}
