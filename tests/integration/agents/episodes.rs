//! Which tokens of an episode are trained on, how the episode is scored, and which secrets it can see.

use serde_json::json;

use super::training::write_agent;
use super::{JOB, rollout, token_spans, with_tool_calling_model};
use crate::common::{column, number, succeed};

const AGENT: &str = "agent.path=agent.py rollout.n=1";

#[test]
#[ignore = "needs Python"]
fn every_reply_that_an_agent_received_is_trained_on() {
    let sandbox = with_tool_calling_model();
    write_agent(&sandbox, "[ask(*at, [user('A')], max_tokens=3) for _ in range(3)]\nreturn 1");
    let (rows, _) = rollout(&sandbox, AGENT);
    assert!(rows.iter().all(|row| row.earlier.len() == 2));
}

#[test]
#[ignore = "needs Python"]
fn concurrent_requests_are_all_answered_however_late_some_arrive() {
    let sandbox = with_tool_calling_model();
    write_agent(
        &sandbox,
        "import concurrent.futures, time\n\
         def one(number):\n    time.sleep(0.02 * number)\n    return ask(*at, [user(str(number))], max_tokens=8, ignore_eos=True)\n\
         return len(list(concurrent.futures.ThreadPoolExecutor(5).map(one, range(5))))",
    );
    let (rows, _) = rollout(&sandbox, &format!("{AGENT} data.max_response_length=10"));
    assert!(rows.iter().all(|row| row.reward == Some(5.0)));
}

#[test]
#[ignore = "needs Python"]
fn running_out_of_turns_gets_the_lowest_score_and_a_bug_after_that_is_reported() {
    let sandbox = with_tool_calling_model();
    let turns = "[ask(*at, [user(str(turn))], max_tokens=2) for turn in range(data['number'] + 1)]";
    let job = format!("{AGENT} rollout.max_turns=2");
    write_agent(&sandbox, &format!("{turns}\nreturn data['number'] - 0.5"));
    let (rows, _) = rollout(&sandbox, &job);
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.reward.unwrap())), [-0.5, 0.5, -0.5, -0.5]);

    write_agent(&sandbox, &format!("try:\n    {turns}\nexcept Exception:\n    pass\nprint('grading')\nreturn grade()"));
    let fragments = ["NameError", "Traceback", "it last printed: grading", "It ran in /"];
    sandbox.run_expecting_error(&format!("train {JOB} {job} rollout.max_turns=1 data.train_max_samples=4"), &fragments);
}

#[test]
#[ignore = "needs Python"]
fn a_built_in_reward_ignores_tool_results() {
    let sandbox = with_tool_calling_model();
    sandbox.write("tools.py", super::ADD_TOOL.replace("a + 1", "777"));
    let (rows, _) = rollout(&sandbox, "tools.path=tools.py rollout.max_turns=2 plugins.reward=regex:pattern=777");
    assert!(rows.iter().any(|row| !token_spans(row, false).is_empty()));
    assert!(rows.iter().all(|row| row.reward == Some(0.0)));
}

#[test]
fn a_built_in_reward_neither_joins_digits_across_a_special_token_nor_trusts_a_truncated_number() {
    let sandbox = crate::common::Sandbox::new();
    let ids = |text: &str| super::tokenizer(&sandbox, "models/llama").encode(text).unwrap();
    for (response, is_truncated, score) in
        [("1<|im_start|>7<|im_end|>", false, 1.0), ("so 7", true, 0.0), ("7 and", true, 1.0)]
    {
        sandbox.write_rows("rows.jsonl", [json!({"prompt": "?", "answer": 7, "response_ids": ids(response)})]);
        let limit = ids(response).len() + usize::from(!is_truncated);
        let job = format!(
            "model.path=models/llama data.train_files=rows.jsonl data.batch_size=1 trainer.steps=1 \
             data.max_response_length={limit} --plugin last_number"
        );
        let steps = sandbox.train(&response.len().to_string(), &job);
        assert_eq!(number(&steps[0], "critic/score/mean"), score, "{response}");
    }
}

#[test]
#[ignore = "needs Python"]
fn an_agent_inherits_no_api_key_of_rlhfs_and_the_model_sees_no_secret() {
    let mut sandbox = with_tool_calling_model();
    sandbox.env.extend([("HF_TOKEN", "hf_0123456789abcdef".into()), ("SEARCH_API_KEY", "s3arch-0123456789".into())]);
    write_agent(
        &sandbox,
        "import os\nkey = os.environ['SEARCH_API_KEY']\nask(*at, [user(key)], max_tokens=2)\n\
         return {'score': 'HF_TOKEN' in os.environ, 'said': key}",
    );
    let steps = sandbox.train("run", &format!("{JOB} {AGENT} trainer.steps=1 rollout.dump_dir=run/dump"));
    assert_eq!(column(&steps, "critic/score/max"), [0.0]);
    assert!(sandbox.read("run/dump/1.jsonl").contains("[secret]"));
    assert!(!sandbox.read_all_files("run").contains("s3arch"));
}

#[test]
#[ignore = "needs Python"]
fn a_forked_process_that_returns_from_the_agent_is_ignored() {
    let sandbox = with_tool_calling_model();
    write_agent(&sandbox, "import os\nask(*at, [user('A')], max_tokens=2)\nreturn 1 if os.fork() else 2");
    let (rows, _) = rollout(&sandbox, &format!("{AGENT} rollout.max_episodes=1"));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.reward)), [Some(1.0); 4]);
}

#[test]
#[ignore = "needs Python"]
fn a_key_in_an_agents_command_is_neither_saved_nor_printed() {
    let sandbox = with_tool_calling_model();
    let mut command = sandbox.command(&format!("train --dry-run {JOB}"));
    let output = succeed(command.arg("agent.command=python3 agent.py --search-key w0rd-0123456789"));
    assert!(output.stdout.contains("--search-key ${oc.env:RLHF_SECRET_AGENT_SEARCH_KEY}"), "{}", output.stdout);
    assert!(!output.stderr.contains("w0rd"), "{}", output.stderr);
}

#[test]
#[ignore = "needs Python"]
fn an_asynchronous_run_that_an_outage_stopped_resumes_afterwards() {
    let sandbox = with_tool_calling_model();
    let body = "import os\nask(*at, [user('A')], max_tokens=2)\nassert data['number'] < 2 or not os.path.exists('outage')\nreturn 1";
    write_agent(&sandbox, body);
    let job = format!("{JOB} {AGENT} data.batch_size=1 rollout.lag=1 trainer.steps=4");
    sandbox.write("outage", "");
    sandbox.run_expecting_error(&format!("train --out run {job}"), &["AssertionError"]);
    std::fs::remove_file(sandbox.path("outage")).unwrap();
    assert_eq!(sandbox.train("run", &job).len(), 4);
}

#[test]
#[ignore = "needs Python"]
fn a_reward_model_reads_the_question_that_an_agent_asked() {
    let sandbox = with_tool_calling_model();
    let job = "model.path=models/llama rollout.n=1 reward.model.path=models/llama_reward data.max_response_length=4";
    let rewards =
        |extra: &str| Vec::from_iter(rollout(&sandbox, &format!("{job} {extra}")).0.iter().map(|row| row.reward));
    let plain = rewards("");
    write_agent(&sandbox, "ask(*at, [user(f\"Row {data['number']}\")])");
    assert_eq!(rewards("agent.path=agent.py"), plain);
}

/// The first sequence is on-policy. The last one holds the score, and is so far off-policy that rejection sampling
/// drops all of it.
#[test]
fn an_episodes_reward_survives_the_rejection_of_its_last_sequence() {
    let sandbox = crate::common::Sandbox::new();
    let row = |reward: usize| {
        let earlier = json!([{"prompt_ids": [5, 6], "response_ids": [7 + reward, 2]}]);
        json!({
            "uid": "one", "reward": reward, "earlier_sequences": earlier,
            "prompt_ids": [9], "response_ids": [10, 2], "rollout_log_probs": [-60, -60],
        })
    };
    sandbox.write_rows("rows.jsonl", [0, 1].map(row));
    let job = "model.path=models/llama data.train_files=rows.jsonl data.batch_size=2 trainer.steps=1 --plugin grpo \
               algorithm.rejection=seq_mean_k1 algorithm.rejection_threshold=0.5_2";
    assert!(number(&sandbox.train("run", job)[0], "actor/grad_norm") > 0.0);
}
