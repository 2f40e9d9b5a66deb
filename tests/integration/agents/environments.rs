//! Named environments, MCP servers and agent frameworks, with the real libraries. `.ci/full` installs them.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::json;

use super::{JOB, rollout, schema, token_spans, tokenizer, with_tool_calling_model};
use crate::common::{Sandbox, column, json_lines, number, python_tool, repository, succeed};

/// Returns the interpreter of one of the Python environments that `.ci/full` makes.
fn interpreter(name: &str) -> PathBuf {
    python_tool(&format!("../frameworks/{name}/bin/python"))
}

fn python(name: &str) -> String {
    format!("rollout.python={}", interpreter(name).display())
}

/// Returns a job whose rows come from an environment.
fn environment_job(python_name: &str, id: &str) -> String {
    format!(
        "{JOB} data.train_files=[] {} environment.id={id} --plugin grpo rollout.max_episodes=4",
        python(python_name)
    )
}

fn with_environments() -> Sandbox {
    let mut sandbox = with_tool_calling_model();
    // The tiny model calls its tool only under the schema that it was trained on, so the template always shows that
    // one.
    let trained_schema = schema()["function"].to_string().replace(r#""add""#, "tool.function.name");
    let template = sandbox.read("caller/chat_template.jinja").replace("tool.function", &trained_schema);
    sandbox.write("caller/chat_template.jinja", template);
    sandbox.edit_json("caller/config.json", |config| config["max_position_embeddings"] = 8192.into());
    sandbox.env.push(("PYTHONPATH", repository("tests/python/environments").display().to_string()));
    sandbox.env.push(("PYTHONDONTWRITEBYTECODE", "1".into()));
    sandbox
}

#[test]
#[ignore = "needs Python with reasoning-gym"]
fn slow_reasoning_gym_never_trains_on_a_held_out_question() {
    let sandbox = with_environments();
    let small = "environment.args.min_terms=2 environment.args.max_terms=2 environment.args.max_digits=1";
    let dumps = "rollout.dump_dir=train val.dump_dir=val data.batch_size=64 rollout.n=2 data.max_response_length=4";
    let steps =
        sandbox.train("run", &format!("{} {small} {dumps}", environment_job("agents", "reasoning-gym:chain_sum")));
    assert!(steps[0]["val-core/chain_sum/acc/mean@1"].is_number());
    let inputs = |file| Vec::from_iter(json_lines(&sandbox.read(file)).into_iter().map(|line| line["input"].clone()));
    let held_out = inputs("val/0.jsonl");
    assert_eq!(held_out.len(), 256);
    assert!(inputs("train/1.jsonl").iter().all(|input| !held_out.contains(input)));

    // The first task prepares something for each index, and the second one's scorer raises an error for any junk.
    for task in ["gsm_symbolic", "prime_factorization"] {
        let job = environment_job("agents", &format!("reasoning-gym:{task}"));
        let small = "data.max_response_length=4 data.max_prompt_length=4000 data.val_max_samples=2";
        assert_eq!(number(&sandbox.train(task, &format!("{job} {small}"))[1], "reward/failures"), 0.0);
    }
    sandbox.run_expecting_error(
        &format!("train {}", environment_job("agents", "reasoning-gym:nope")),
        &["'nope' not registered"],
    );
}

#[test]
#[ignore = "needs Python with verifiers"]
fn slow_both_apis_of_verifiers_supply_rows_rewards_and_details() {
    let sandbox = with_environments();
    let steps = sandbox.train(
        "old",
        &format!("{} environment.args.answer=2", environment_job("verifiers-0.1", "verifiers:old-digits")),
    );
    assert!(number(&steps[1], "tools/call_frequency") > 1.0);
    assert_eq!(number(&steps[1], "reward/environment/ends_with_answer"), number(&steps[1], "critic/score/mean"));

    let steps =
        sandbox.train("new", &format!("{} trainer.steps=1", environment_job("verifiers-0.4", "verifiers:new-digits")));
    assert!(steps[0]["val-core/new-digits/reward/mean@1"].is_number());
    assert!(number(&steps[1], "reward/environment/length") > 0.0);
}

#[test]
#[ignore = "needs Python with verifiers"]
fn slow_a_rubric_that_compares_a_groups_episodes_is_rejected() {
    let job = environment_job("verifiers-0.1", "verifiers:old-digits");
    with_environments()
        .run_expecting_error(&format!("train {job} environment.args.compares_group=true"), &["group reward function"]);
}

#[test]
#[ignore = "needs Python with verifiers and reasoning-gym"]
fn slow_an_environment_scores_the_rows_of_the_users_files() {
    let sandbox = with_environments();
    // Every reply ends with the empty answer, and none with the other.
    sandbox.write_rows("val.jsonl", ["", "never"].map(|answer| json!({"question": "Row 1", "answer": answer})));
    let validate = "data.val_files=val.jsonl val.only=true";
    let scores = |out: &str, job: &str| {
        sandbox.run(&format!("train {job} {validate} val.dump_dir={out}-dump --out {out}"));
        column(&json_lines(&sandbox.read(&format!("{out}-dump/0.jsonl"))), "score")
    };
    assert_eq!(scores("old", &environment_job("verifiers-0.1", "verifiers:old-digits")), [1.0, 0.0]);

    // The greedy reply is made the answer of one row.
    let gym = |task: &str| environment_job("agents", &format!("reasoning-gym:{task} data.max_response_length=4"));
    scores("first", &gym("family_relationships"));
    let reply = json_lines(&sandbox.read("first-dump/0.jsonl"))[0]["output"].as_str().unwrap().trim().to_owned();
    sandbox.write_rows("val.jsonl", ["never", &reply].map(|answer| json!({"question": "Row 1", "answer": answer})));
    assert_eq!(scores("gym", &gym("family_relationships")), [0.0, 1.0]);

    sandbox.run_expecting_error(&format!("train {} {validate}", gym("n_queens")), &["`metadata`"]);
    let taskset = environment_job("verifiers-0.4", "verifiers:new-digits");
    sandbox.run_expecting_error(&format!("train {taskset} {validate}"), &["column `task`"]);
}

#[test]
#[ignore = "needs Python with verifiers"]
fn slow_a_run_on_stored_trajectories_validates_in_their_environment() {
    let sandbox = with_environments();
    let job = environment_job("verifiers-0.1", "verifiers:old-digits");
    sandbox.run(&format!("rollout {job} data.train_max_samples=4 --out stored.parquet"));
    let steps = sandbox.train("run", &format!("{job} data.train_files=stored.parquet trainer.steps=1"));
    assert!(steps[0]["val-core/old-digits/reward/mean@1"].is_number());
    let stored = Vec::from_iter(crate::rows(&sandbox, "stored.parquet").iter().map(|row| row.reward.unwrap()));
    let mean = stored.iter().sum::<f64>() / stored.len() as f64;
    assert!((number(&steps[1], "critic/score/mean") - mean).abs() < 1e-6);
}

#[test]
#[ignore = "needs Python with openenv"]
fn slow_an_openenv_server_with_one_session_scores_each_turn() {
    let sandbox = with_environments();
    let mut command = Command::new(interpreter("openenv"));
    command.arg(repository("tests/python/environments/guess_server.py"));
    let mut server = command.stdout(Stdio::piped()).spawn().unwrap();
    let port = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let job = environment_job("openenv", &format!("openenv:http://127.0.0.1:{port}"));
    let command = format!("rollout {job} environment.args.prize=2 data.train_max_samples=4 --out out.parquet");
    let output = sandbox.command(&command).output().unwrap();
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let rows = crate::rows(&sandbox, "out.parquet");
    assert_eq!(rows.len(), 12);
    for row in rows {
        let scores = Vec::from_iter(row.turns.iter().map(|turn| turn.score.unwrap()));
        assert!(matches!(scores[..], [2.0] | [-0.25, 2.0] | [-0.25, -0.25, 2.0 | -0.25]), "{scores:?}");
        assert_eq!(row.reward, Some(scores.iter().sum::<f32>().into()));
    }
    sandbox.run_expecting_error(&format!("train {job}"), &[&port, "refused"]);
}

fn write_mcp_config(sandbox: &Sandbox, fault: &str) {
    let server = json!({
        "command": interpreter("agents"),
        "args": [repository("tests/python/environments/add_server.py"), fault],
    });
    sandbox.write("mcp.json", json!({"mcpServers": {"adder": server}}).to_string());
}

#[test]
#[ignore = "needs Python with mcp"]
fn slow_an_mcp_server_gives_its_tools_to_training_and_to_chat() {
    let sandbox = with_environments();
    write_mcp_config(&sandbox, "none");
    let entry = "class_name: verl.tools.mcp_base_tool.MCPBaseTool, config: {type: mcp}, mcp: {mcp_servers_config_path: mcp.json}";
    sandbox.write("verl.yaml", format!("tools: [{{{entry}}}]"));
    let job = format!("{} --plugin last_number rollout.max_episodes=2 rollout.top_k=1", python("agents"));
    for tools in ["tools.mcp=mcp.json", "tools.verl_config=verl.yaml"] {
        let row = &rollout(&sandbox, &format!("{job} {tools}")).0[0];
        let [call, result] =
            [true, false].map(|trained| tokenizer(&sandbox, "caller").decode(&token_spans(row, trained)[0]).unwrap());
        let digit = |text: &str| text.chars().find_map(|c| c.to_digit(10)).unwrap();
        assert_eq!(digit(&result), digit(&call) + 1, "{tools}");
    }

    sandbox.train("run", &format!("{JOB} {job} tools.mcp=mcp.json --plugin grpo trainer.steps=1"));
    let chat = succeed(sandbox.command("chat run --prompt").arg("Row 1"));
    assert!(chat.stderr.contains("add({"), "{}", chat.stderr);

    for (fault, message) in [("crash", "the MCP server `adder` failed"), ("hang", "in `add`")] {
        write_mcp_config(&sandbox, fault);
        let command =
            format!("rollout {JOB} {job} tools.mcp=mcp.json rollout.timeout=10 rollout.n=1 --out fault.parquet");
        sandbox.run_expecting_error(&command, &[message]);
    }
}

#[test]
#[ignore = "needs Python with the agent frameworks"]
fn slow_each_frameworks_example_trains_on_the_frameworks_defaults() {
    let sandbox = with_environments();
    for example in
        ["openai_agents_sdk", "langchain_agent", "pydantic_ai_agent", "anthropic_client", "dspy_program", "self_play"]
    {
        let agent = repository(&format!("examples/agents/{example}.py"));
        let job = format!(
            "{JOB} {} agent.path={} data.train_files=builtin:arithmetic/train data.max_prompt_length=6000 --plugin grpo \
             rollout.max_episodes=2 rollout.max_turns=8 rollout.recompute_log_probs=true trainer.steps=1",
            python("agents"),
            agent.display()
        );
        let steps = sandbox.train(example, &job);
        assert_eq!(column(&steps, "reward/failures"), [0.0], "{example}");
        assert_eq!(column(&steps, "training/rollout_log_probs_diff_max"), [0.0], "{example}");
    }
}
