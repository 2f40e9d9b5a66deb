//! When a user's tool or agent fails, only its own episode is lost.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use super::training::write_agent;
use super::{ADD_TOOL, JOB, rollout, token_spans, tokenizer, with_tool_calling_model};
use crate::common::{Sandbox, number};

/// Python code that starts a long-lived process in a new session, and appends both process ids to the file `pids`.
const START_DAEMON: &str = "import os, subprocess, time; child = subprocess.Popen(['sleep', '600'], start_new_session=True); \
    print(os.getpid(), child.pid, file=open('pids', 'a'), flush=True)";

/// Waits up to ten seconds for the processes that are listed in `pids` to end, and then empties that file.
#[track_caller]
fn assert_no_process_is_left(sandbox: &Sandbox) {
    let is_alive = |id: &&str| {
        std::fs::read_to_string(Path::new("/proc").join(id).join("stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    let ids = sandbox.read("pids");
    for _ in 0..100 {
        if !ids.split_whitespace().any(|id| is_alive(&id)) {
            return sandbox.write("pids", "");
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    panic!("{:?} are left", ids.split_whitespace().filter(is_alive).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs Python"]
fn serial_an_agent_that_fails_is_reported_with_its_row_and_leaves_no_process() {
    let sandbox = with_tool_calling_model();
    let job = "agent.path=agent.py rollout.n=1 rollout.timeout=3";
    for (fault, fragment) in [
        ("raise KeyError('oops')", "KeyError: 'oops' (at "),
        ("time.sleep(600)", "timed out after 3 s (rollout.timeout)"),
        ("[print('x' * 9999) for _ in iter(int, 1)]", "flooded its output"),
        ("child.kill(); print('farewell'); os._exit(3)", "died; it last printed: farewell"),
        ("return 1", "never called the model"),
        ("ask(*at, [user('A')], max_tokens=2); return float('nan')", "not a finite number"),
        ("ask(*at, [user('A')], max_tokens=2); return [0.25, 0.75]", "not one score"),
    ] {
        write_agent(
            &sandbox,
            &format!(
                "if data['number'] == 2:\n    {START_DAEMON}; {fault}\nask(*at, [user('A')], max_tokens=2)\nreturn 1"
            ),
        );
        let (rows, stderr) = rollout(&sandbox, job);
        assert_eq!(rows.len(), 3, "{fault}: {stderr}");
        assert!(stderr.lines().any(|line| line.contains("line 3") && line.contains(fragment)), "{fault}: {stderr}");
        assert_no_process_is_left(&sandbox);
    }
    write_agent(&sandbox, "data['number'] < 1 or ask(*at, [user('A')], max_tokens=2)\nreturn 1 / (data['number'] - 1)");
    let steps = sandbox.train("run", &format!("{JOB} {job} reward.failure_score=-3 data.val_files=rows.jsonl"));
    assert_eq!(number(&steps[0], "val-core/rows/acc/mean@1"), 1.5 / 4.0);
    assert_eq!(number(&steps[1], "episodes/failure_frequency"), 0.5);
    assert_eq!(number(&steps[1], "critic/score/mean"), -0.5);
    write_agent(&sandbox, "raise KeyError('oops')");
    sandbox.run_expecting_error(&format!("train {JOB} {job} --out failed"), &["reward.max_failed", "line 1", "oops"]);
}

#[test]
#[ignore = "needs Python"]
fn serial_an_agent_command_that_fails_is_reported_and_a_running_one_dies_with_rlhf() {
    let sandbox = with_tool_calling_model();
    write_agent(&sandbox, "pass");
    let ask = "python3 -c \"import os, wire; \
        wire.ask(os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], [wire.user('A')], max_tokens=2)\"";
    let write_script = |fault: &str| {
        sandbox.write(
            "agent.sh",
            format!("if grep -q 'Row 2'; then sleep 600 & echo $$ $! >>pids; {fault}; exit; fi\n{ask}; echo 1"),
        )
    };
    sandbox.write("job.yaml", "agent: {command: sh agent.sh}\nrollout: {timeout: 5}");
    for (fault, fragment) in [
        ("echo bad >&2; exit 3", "status: 3; it last printed: bad"),
        ("wait", "timed out"),
        ("yes", "flooded"),
        ("echo done", "not a score"),
    ] {
        write_script(fault);
        let (rows, stderr) = rollout(&sandbox, "job.yaml rollout.n=1");
        assert_eq!(rows.len(), 3, "{fault}: {stderr}");
        assert!(stderr.lines().any(|line| line.contains("line 3") && line.contains(fragment)), "{fault}: {stderr}");
        assert_no_process_is_left(&sandbox);
    }
    write_script("wait");
    write_agent(&sandbox, &format!("{}; time.sleep(600)", START_DAEMON.replace("True", "False")));
    for agent in ["job.yaml", "agent.path=agent.py"] {
        let mut child =
            sandbox.command(&format!("train {JOB} {agent} rollout.timeout=600")).stderr(Stdio::null()).spawn().unwrap();
        while sandbox.read("pids").is_empty() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(50));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_no_process_is_left(&sandbox);
    }
}

#[test]
#[ignore = "needs Python"]
fn serial_the_model_sees_a_tools_error_and_a_tool_that_hangs_ends_its_episode() {
    let sandbox = with_tool_calling_model();
    let job = "tools.path=tools.py --plugin last_number rollout.max_turns=2 rollout.timeout=3";
    let tokenizer = tokenizer(&sandbox, "caller");
    let tool_result = |extra: &str| {
        let (rows, stderr) = rollout(&sandbox, &format!("{job} rollout.n=1 rollout.top_k=1 {extra}"));
        (token_spans(&rows[0], false).first().map(|ids| tokenizer.decode(ids).unwrap()).unwrap_or_default(), stderr)
    };
    sandbox.write("tools.py", ADD_TOOL.replace("return a + 1", "raise KeyError('no')"));
    let (text, stderr) = tool_result("");
    assert!(text.contains("{'error': \"'no'\"}"), "{text}{stderr}");
    assert!(stderr.contains("line 1: a call failed, as in 4 of 4 episodes"), "{text}{stderr}");
    sandbox.write("tools.py", ADD_TOOL.replace("return a + 1", "return 'é' * 3_000_000"));
    assert_eq!(tool_result("").0, "");
    assert!(tool_result("tools.max_result_length=4").0.contains("\néé...(truncated)...éé\n"));

    // The model writes Hermes calls, which are malformed in this format.
    let (text, stderr) = tool_result("tools.format=qwen3_coder");
    assert!(text.contains("cannot be read, since it is not of the form"), "{text}{stderr}");
    assert!(stderr.contains("writes them as hermes"), "{text}{stderr}");
    let steps = sandbox.train("run", &format!("{JOB} {job} tools.format=qwen3_coder"));
    assert_eq!(number(&steps[0], "tools/malformed_frequency"), 1.0);

    sandbox.write("tools.py", ADD_TOOL.replace("return a + 1", &format!("{START_DAEMON}; time.sleep(600 * (a == 2))")));
    let (rows, stderr) = rollout(&sandbox, &format!("{job} reward.max_failed=1"));
    assert!((1..12).contains(&rows.len()), "{stderr}");
    assert!(stderr.contains("in `add`: it timed out"), "{stderr}");
    assert_no_process_is_left(&sandbox);
}

#[test]
#[ignore = "needs Python"]
fn a_dry_run_reports_unsuitable_templates_tools_and_agents() {
    let sandbox = with_tool_calling_model();
    let job = format!("train {JOB} --plugin last_number --dry-run");
    let stderr = sandbox.run(&format!("{job} tools.path=tools.py model.path=models/qwen2")).stderr;
    assert!(stderr.contains("warning: the chat template does not suit tools"), "{stderr}");
    sandbox.write(
        "deaf.jinja",
        "{{ tools }}{% for m in messages if m.role != 'tool' %}{{ m.content }}<|im_end|>{% endfor %}",
    );
    sandbox.write("bare.py", "def helper(a): pass");
    for (settings, fragment) in [
        ("tools.path=tools.py data.chat_template=deaf.jinja", "cannot hold a tool's result"),
        ("tools.path=tools.py tools.format=xml", "not one of hermes"),
        ("tools.path=tools.py data.max_prompt_length=50", "line 1"),
        ("tools.path=tools.py agent.command=true", "leave the others out"),
        ("tools.path=missing.py", "check tools.path"),
        ("tools.path=bare.py", "`helper` has no docstring"),
        ("agent.path=bare.py", "needs a function `run"),
        ("environment.path=bare.py", "no class with a `reset`"),
        ("actor_rollout_ref.rollout.multi_turn.enable=true", "there are no tools"),
    ] {
        sandbox.run_expecting_error(&format!("{job} {settings}"), &[fragment]);
    }
}
