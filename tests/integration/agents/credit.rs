//! Scores for turns and roles, the frozen opponent, and an agent's `context`.

use serde_json::{Value, json};

use super::training::write_agent;
use super::{JOB, rollout, token_spans, with_tool_calling_model};
use crate::common::{column, json_lines, number};

/// An estimator that writes each sequence's role and the reward of each of its turns to `seen.jsonl`.
const SPY: &str = r#"
import json

class Spy:
    kind = "advantage"
    needs = ["turns"]

    def estimate(self, batch):
        with open("seen.jsonl", "a") as file:
            for sequence, role, group in zip(batch.sequences(), batch.roles, batch.group_ids.tolist()):
                turns = [batch.rewards[turn][batch.mask[turn]].sum() for turn in batch.turns(sequence)]
                print(json.dumps({"role": role, "group": group, "turns": turns}), file=file)
        return batch.scores()
"#;

/// Trains for one step with an agent, and returns what the estimator saw of each sequence.
fn seen_by_estimator(agent: &str) -> Vec<Value> {
    let sandbox = with_tool_calling_model().with_numpy();
    write_agent(&sandbox, agent);
    sandbox.write("spy.py", SPY);
    let step = &sandbox.train("run", &format!("{JOB} agent.path=agent.py --plugin ./spy.py trainer.steps=1"))[0];
    assert_eq!(number(step, "reward/agent"), number(step, "critic/rewards/mean"));
    json_lines(&sandbox.read("seen.jsonl"))
}

#[test]
#[ignore = "needs Python"]
fn each_turns_score_reaches_the_estimator_on_that_turn() {
    // The third request starts a new sequence, and the reference model's reply takes no score.
    let seen = seen_by_estimator(
        "first = [user('A')]\n\
         first += [ask(*at, first, max_tokens=3)['message'], user('B')]\n\
         ask(*at, first, max_tokens=3)\n\
         ask(*at, [user('Opponent')], max_tokens=3, model='reference')\n\
         ask(*at, [user('C' * 400)], max_tokens=3)\n\
         return {'score': 8, 'turn_scores': [1, None, 4]}",
    );
    assert_eq!(seen.len(), 12);
    assert!(seen.iter().all(|sequence| sequence["turns"] == json!([1.0, 0.0, 12.0])), "{seen:?}");
}

#[test]
#[ignore = "needs Python"]
fn each_role_has_its_own_turns_score_and_groups() {
    let seen = seen_by_estimator(
        "messages = [user(data['prompt'])]\n\
         for role in 'aba': messages += [ask(*at, messages, max_tokens=3, user=role)['message'], user('Go')]\n\
         return {'score': {'a': 10, 'b': -10}, 'turn_scores': [1, 2, 4]}",
    );
    assert_eq!(seen.len(), 24);
    for (index, sequence) in seen.iter().enumerate() {
        let (role, turns) = if index / 3 % 2 == 0 { ("a", json!([1.0, 14.0])) } else { ("b", json!([-8.0])) };
        assert_eq!(*sequence, json!({"role": role, "group": index / 3, "turns": turns}));
    }
}

#[test]
#[ignore = "needs Python"]
fn in_a_zero_sum_game_both_sides_learn_to_win() {
    let sandbox = with_tool_calling_model();
    // Whoever names the higher digit wins. If the roles shared a score, their updates would cancel.
    write_agent(
        &sandbox,
        "digit = {'type': 'json_schema', 'json_schema': {'schema': {'enum': [1, 2, 3]}}}\n\
         a, b = (int(ask(*at, [user(role)], user=role, response_format=digit)['message']['content']) for role in 'ab')\n\
         return {'score': {'a': a - b, 'b': b - a}, 'digit_a': a, 'digit_b': b}",
    );
    let job = format!(
        "{JOB} agent.path=agent.py --plugin grpo rollout.n=8 rollout.temperature=3 actor.eps=1e-8 trainer.steps=12"
    );
    let steps = sandbox.train("run", &job);
    for role in ["a", "b"] {
        let digits = column(&steps, &format!("reward/agent/digit_{role}"));
        assert!(digits[0] < 2.4 && digits[11] > 2.7, "{role}: {digits:?}");
    }
}

#[test]
#[ignore = "needs Python"]
fn the_reference_model_stays_frozen_and_is_not_trained_on() {
    let sandbox = with_tool_calling_model();
    write_agent(
        &sandbox,
        "probe = lambda model: ask(*at, [user('Hi')], model=model, temperature=0, max_tokens=1, logprobs=True)\n\
         frozen = probe('reference')['logprobs']['content'][0]['logprob']\n\
         reply = ask(*at, [user(data['prompt'])], max_tokens=60)['message']['content'] or ''\n\
         return {'score': len(reply), 'frozen': frozen}",
    );
    let steps = sandbox.train("run", &format!("{JOB} agent.path=agent.py --plugin grpo rollout.temperature=2 data.val_files=rows.jsonl val.before_train=false"));
    assert!(!sandbox.has_same_weights("run/model", "caller"));
    let frozen = column(&steps, "reward/agent/frozen");
    assert_eq!(frozen[0], frozen[1]);
    assert_eq!(column(&steps, "episodes/turns"), [1.0; 2]);
    // Evaluating the run still plays against the model that it started from.
    let evaluation: Value = serde_json::from_str(&sandbox.run("eval run --json").stdout).unwrap();
    let evaluated = evaluation.to_string();
    assert!(evaluated.contains(&format!("{:.5}", frozen[0])[..6]), "{evaluated} lacks {}", frozen[0]);

    let (rows, _) = rollout(&sandbox, "agent.path=agent.py");
    assert!(rows.iter().all(|row| row.earlier.is_empty() && token_spans(row, true).len() == 1));
}

#[test]
#[ignore = "needs Python"]
fn an_agent_may_take_its_context_and_find_the_server_in_its_environment() {
    let sandbox = with_tool_calling_model();
    write_agent(&sandbox, "pass");
    sandbox.write(
        "agent.py",
        "import os\nfrom wire import *\n\ndef run(data, context):\n    \
         ask(os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], [user('Hi')], max_tokens=1)\n    \
         return {'score': context.sample, 'step': context['step'], 'is_own_row': context.group == data['number']}\n",
    );
    let steps = sandbox.train("run", &format!("{JOB} agent.path=agent.py --plugin grpo"));
    assert_eq!(column(&steps, "reward/agent/step"), [1.0, 2.0]);
    assert_eq!(column(&steps, "reward/agent/is_own_row"), [1.0; 2]);
    assert_eq!(number(&steps[0], "critic/score/max"), 2.0);
}

#[test]
#[ignore = "needs Python"]
fn scores_that_do_not_match_the_replies_fail_their_episode() {
    let sandbox = with_tool_calling_model();
    for (result, message) in [
        ("{'turn_scores': [1, 2]}", "2 entries for 1 replies"),
        ("{'turn_scores': [float('nan')]}", "not a finite number"),
        ("{'score': {'b': 1}}", "no entry for the role `a`"),
    ] {
        write_agent(&sandbox, &format!("ask(*at, [user('Hi')], max_tokens=1, user='a')\nreturn {result}"));
        sandbox.run_expecting_error(&format!("rollout {JOB} agent.path=agent.py --out out.parquet"), &[message]);
    }
}
