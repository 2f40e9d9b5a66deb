//! A user's code that misbehaves costs its episode alone.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use super::doors::write_agent;
use super::{ADD, JOB, rollout, runs, tokenizer, with_caller};
use crate::common::{Sandbox, number};

/// Starts a process that would outlive the test, in a session of its own, and notes both ids.
const LINGER: &str = "import os, subprocess, time; child = subprocess.Popen(['sleep', '600'], start_new_session=True); \
    print(os.getpid(), child.pid, file=open('pids', 'a'), flush=True)";

#[track_caller]
fn assert_all_ended(sandbox: &Sandbox) {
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
fn an_agent_that_fails_is_reported_with_its_row_and_leaves_no_process() {
    let sandbox = with_caller();
    let job = "agent.path=agent.py rollout.n=1 rollout.timeout=3";
    for (fault, words) in [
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
            &format!("if data['number'] == 2:\n    {LINGER}; {fault}\nask(*at, [user('A')], max_tokens=2)\nreturn 1"),
        );
        let (rows, notes) = rollout(&sandbox, job);
        assert!(
            rows.len() == 3 && notes.lines().any(|line| line.contains("line 3") && line.contains(words)),
            "{fault}: {notes}"
        );
        assert_all_ended(&sandbox);
    }
    write_agent(&sandbox, "data['number'] < 1 or ask(*at, [user('A')], max_tokens=2)\nreturn 1 / (data['number'] - 1)");
    let steps = sandbox.train("run", &format!("{JOB} {job} reward.failure_score=-3 data.val_files=rows.jsonl"));
    assert_eq!(number(&steps[0], "val-core/unknown/acc/mean@1"), 1.5 / 4.0);
    assert_eq!(["episodes/failure_frequency", "critic/score/mean"].map(|name| number(&steps[1], name)), [0.5, -0.5]);
    write_agent(&sandbox, "raise KeyError('oops')");
    sandbox.refuse(&format!("train {JOB} {job} --out failed"), &["reward.max_failed", "line 1", "oops"]);
}

#[test]
#[ignore = "needs Python"]
fn a_command_that_fails_is_reported_and_one_that_runs_dies_with_rlhf() {
    let sandbox = with_caller();
    write_agent(&sandbox, "pass");
    let ask = "python3 -c \"import os, wire; \
        wire.ask(os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], [wire.user('A')], max_tokens=2)\"";
    let script = |fault: &str| {
        sandbox.write(
            "agent.sh",
            format!("if grep -q 'Row 2'; then sleep 600 & echo $$ $! >>pids; {fault}; exit; fi\n{ask}; echo 1"),
        )
    };
    sandbox.write("job.yaml", "agent: {command: sh agent.sh}\nrollout: {timeout: 5}");
    for (fault, words) in [
        ("echo bad >&2; exit 3", "status: 3; it last printed: bad"),
        ("wait", "timed out"),
        ("yes", "flooded"),
        ("echo done", "not a score"),
    ] {
        script(fault);
        let (rows, notes) = rollout(&sandbox, "job.yaml rollout.n=1");
        assert!(
            rows.len() == 3 && notes.lines().any(|line| line.contains("line 3") && line.contains(words)),
            "{fault}: {notes}"
        );
        assert_all_ended(&sandbox);
    }
    script("wait");
    write_agent(&sandbox, &format!("{}; time.sleep(600)", LINGER.replace("True", "False")));
    for agent in ["job.yaml", "agent.path=agent.py"] {
        let mut child =
            sandbox.command(&format!("train {JOB} {agent} rollout.timeout=600")).stderr(Stdio::null()).spawn().unwrap();
        while sandbox.read("pids").is_empty() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(50));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_all_ended(&sandbox);
    }
}

#[test]
#[ignore = "needs Python"]
fn the_model_reads_a_tools_error_and_a_tool_that_hangs_ends_its_episode() {
    let sandbox = with_caller();
    let job = "tools.path=tools.py --plugin last_number rollout.max_turns=2 rollout.timeout=3";
    let tokenizer = tokenizer(&sandbox, "caller");
    let told = |more: &str| {
        let (rows, notes) = rollout(&sandbox, &format!("{job} rollout.n=1 rollout.top_k=1 {more}"));
        (runs(&rows[0], false).first().map(|ids| tokenizer.decode(ids).unwrap()).unwrap_or_default(), notes)
    };
    sandbox.write("tools.py", ADD.replace("return a + 1", "raise KeyError('no')"));
    let (text, notes) = told("");
    assert!(
        text.contains("{'error': \"'no'\"}") && notes.contains("line 1: a call failed, as in 4 of 4 episodes"),
        "{text}{notes}"
    );
    sandbox.write("tools.py", ADD.replace("return a + 1", "return 'é' * 3_000_000"));
    assert_eq!(told("").0, "");
    assert!(told("tools.max_result_length=4").0.contains("\néé...(truncated)...éé\n"));

    // In this format, what the model writes is malformed.
    let (text, notes) = told("tools.format=qwen3_coder");
    assert!(
        text.contains("cannot be read, since it is not of the form") && notes.contains("writes them as hermes"),
        "{text}{notes}"
    );
    let steps = sandbox.train("run", &format!("{JOB} {job} tools.format=qwen3_coder"));
    assert_eq!(number(&steps[0], "tools/malformed_frequency"), 1.0);

    sandbox.write("tools.py", ADD.replace("return a + 1", &format!("{LINGER}; time.sleep(600 * (a == 2))")));
    let (rows, notes) = rollout(&sandbox, &format!("{job} reward.max_failed=1"));
    assert!((1..12).contains(&rows.len()) && notes.contains("in `add`: it timed out"), "{notes}");
    assert_all_ended(&sandbox);
}

#[test]
#[ignore = "needs Python"]
fn a_dry_run_says_what_does_not_suit() {
    let sandbox = with_caller();
    let job = format!("train {JOB} --plugin last_number --dry-run");
    let notes = sandbox.run(&format!("{job} tools.path=tools.py model.path=models/qwen2")).stderr;
    assert!(notes.contains("warning: the chat template does not suit tools"), "{notes}");
    sandbox.write(
        "deaf.jinja",
        "{{ tools }}{% for m in messages if m.role != 'tool' %}{{ m.content }}<|im_end|>{% endfor %}",
    );
    sandbox.write("bare.py", "def helper(a): pass");
    for (settings, words) in [
        ("tools.path=tools.py data.chat_template=deaf.jinja", "cannot hold a tool's result"),
        ("tools.path=tools.py tools.format=xml", "none of hermes"),
        ("tools.path=tools.py data.max_prompt_length=50", "line 1"),
        ("tools.path=tools.py agent.command=true", "leave the others out"),
        ("tools.path=missing.py", "check tools.path"),
        ("tools.path=bare.py", "`helper` has no docstring"),
        ("agent.path=bare.py", "needs a function `run"),
        ("environment.path=bare.py", "no class with a `reset`"),
        ("actor_rollout_ref.rollout.multi_turn.enable=true", "there are no tools"),
    ] {
        sandbox.refuse(&format!("{job} {settings}"), &[words]);
    }
}
