//! Tests of agents and tools against third-party libraries: OpenAI's clients, TRL and verl.

use std::path::{Path, PathBuf};
use std::process::Command;

use rlhf_data::{ChatOptions, Tokenizer};
use serde_json::{Map, json};

use super::serving::RlhfServer;
use super::{ADD_TOOL, JOB, rollout, token_spans, train_tool_calling_model, with_tool_calling_model};
use crate::common::{Sandbox, column, number, path_with_rlhf, python_tool, repository, succeed, torch_python};

fn run_torch_python(sandbox: &Sandbox, arguments: &[&str]) -> String {
    succeed(torch_python().current_dir(sandbox.path("")).args(arguments)).stdout
}

/// Returns the folder of the chat templates that ship with TRL.
fn trls_templates(sandbox: &Sandbox) -> PathBuf {
    let code = "import importlib.util as u; print(u.find_spec('trl').submodule_search_locations[0])";
    Path::new(run_torch_python(sandbox, &["-c", code]).trim()).join("chat_templates")
}

#[test]
#[ignore = "needs Python with openai and openai-agents"]
fn slow_the_openai_client_and_the_agents_sdk_work_with_the_server_and_in_training() {
    let sandbox = with_tool_calling_model();
    let python = python_tool("python");
    let server = RlhfServer::start(&sandbox, "model.path=caller rollout.temperature=0");
    let agent = repository("tests/python/openai_agent.py");
    succeed(Command::new(&python).arg("-B").arg(&agent).arg(format!("{}/v1", server.url)).env("no_proxy", "127.0.0.1"));

    let job = format!(
        "{JOB} rollout.python={} rollout.max_episodes=4 rollout.temperature=0.5 --plugin grpo",
        python.display()
    );
    let steps = sandbox.train("sdk", &format!("{job} agent.path={} rollout.recompute_log_probs=true", agent.display()));
    assert_eq!(column(&steps, "episodes/turns"), column(&steps, "reward/agent/turns"));
    for step in &steps {
        assert_eq!(number(step, "training/rollout_log_probs_diff_max"), 0.0);
        assert_eq!(number(step, "reward/failures"), 0.0);
    }
    assert!(number(&steps[0], "episodes/turns") > 2.0);
    assert!(!sandbox.has_same_weights("sdk/model", "caller"));
    // Streamed or not, each request extended the previous one, so an episode is a single sequence.
    let rows = rollout(&sandbox, &format!("{job} agent.path={}", agent.display())).0;
    assert!(rows.iter().all(|row| row.earlier.is_empty()));

    let example = format!(
        "{job} agent.path={} data.train_files=builtin:arithmetic/train",
        repository("examples/agent.py").display()
    );
    assert_eq!(column(&sandbox.train("example", &example), "episodes/turns"), [2.0; 2]);
}

const VERLS_TOOL: &str = r#"
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Add(BaseTool):
    async def create(self, instance_id=None, create_kwargs=None, **kwargs):
        self.how = create_kwargs["how"]
        return await super().create(instance_id)

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        assert self.how != "fail", "it broke"
        return ToolResponse(text=str(parameters["a"] + self.config["step"]) * (300 if self.how == "long" else 1)), 0.25, {}
"#;

const VERLS_CONFIG: &str = "tools:
  - class_name: adding.Add
    config: {type: native, step: 1}
    tool_schema:
      function: {description: Adds., name: add, parameters: {required: [a], type: object, properties: {a: {description: It., type: integer, minimum: 0}}}}
      type: function
";

#[test]
#[ignore = "needs Python with TRL and verl"]
fn slow_tokens_and_masks_equal_those_that_trl_and_verl_build() {
    let sandbox = Sandbox::new();
    let script = repository("tests/python/peer_episodes.py");
    train_tool_calling_model(&sandbox, &trls_templates(&sandbox).join("qwen2_5.jinja"));
    let job = "model.path=sft/model rollout.n=1 rollout.top_k=1 data.max_response_length=600";
    let compare = |peer: &str, tools: &str| {
        let stdout = run_torch_python(
            &sandbox,
            &[script.to_str().unwrap(), peer, "sft/model", "rows.jsonl", "out.parquet", tools],
        );
        assert_eq!(stdout.matches("agrees").count(), 3, "{stdout}");
        assert!(stdout.contains("agrees 3"), "{stdout}");
        assert!(!stdout.contains("agrees 1"), "{stdout}");
    };
    let row = |how: &str, prompt: &str| {
        let extra_info = json!({"tools_kwargs": {"add": {"create_kwargs": {"how": how}}}});
        json!({
            "prompt": [{"role": "user", "content": prompt}],
            "how": how,
            "agent_name": "tool_agent",
            "extra_info": extra_info,
        })
    };
    sandbox.write_rows("rows.jsonl", ["plain", "fail", "long"].map(|how| row(how, "Row")));

    let method = ADD_TOOL
        .replace("(a: int)", "(self, a: int)")
        .replace("return", "self.sum += a; assert self.how != 'fail', 'it broke'; return");
    let start = "class Sums:\n    def reset(self, how, **_):\n        self.how, self.sum = how, 5\n        \
        return ' 1'\n    def get_reward(self): return self.sum";
    sandbox.write("environment.py", format!("{start}\n{}", method.replace('\n', "\n    ")));
    rollout(&sandbox, &format!("{job} environment.path=environment.py rollout.max_turns=3"));
    compare("trl", "environment.py");

    sandbox.write_rows("rows.jsonl", ["plain", "fail", "long"].map(|how| row(how, "Row 1")));
    sandbox.write("adding.py", VERLS_TOOL);
    sandbox.write(
        "reward.py",
        "def compute_score(extra_info, **_): return sum(extra_info['tool_rewards']) + extra_info['num_turns']",
    );
    sandbox.write("tools.yaml", VERLS_CONFIG);
    let keys = ["enable=true", "tool_config_path=tools.yaml", "max_assistant_turns=3", "format=hermes"];
    let keys = keys.map(|key| format!("actor_rollout_ref.rollout.multi_turn.{key}")).join(" ");
    let python = python_tool("python");
    let rows = rollout(
        &sandbox,
        &format!("{job} {keys} custom_reward_function.path=reward.py rollout.python={}", python.display()),
    )
    .0;
    assert!(token_spans(&rows[2], false)[0].len() > 256);
    compare("verl", "tools.yaml");
}

#[test]
#[ignore = "needs Python with transformers"]
fn slow_tool_schemas_equal_those_of_transformers() {
    assert_eq!(
        run_torch_python(&Sandbox::new(), &[repository("tests/python/check_schemas.py").to_str().unwrap()]),
        "agrees\n"
    );
}

#[test]
#[ignore = "needs Python with TRL"]
fn slow_each_familys_template_gives_its_call_format_and_the_tokens_between_turns() {
    let sandbox = Sandbox::new();
    let folder = trls_templates(&sandbox);
    let result = json!({"role": "tool", "name": "f", "content": "R"});
    let chatml = "\n<|im_start|>user\n<tool_response>\nR\n</tool_response><|im_end|>\n<|im_start|>assistant\n";
    let gemma = "response:f{value:<|\"|>R<|\"|>}<tool_response|>";
    let header = |role: &str| format!("<|start_header_id|>{role}<|end_header_id|>\n\n");
    for (name, end, format, seam) in [
        ("qwen2_5", "<|im_end|>", Some("hermes"), chatml.into()),
        ("qwen3", "<|im_end|>", Some("hermes"), chatml.into()),
        ("qwen3_5_think", "<|im_end|>", Some("qwen3_coder"), format!("{chatml}<think>\n")),
        (
            "llama3_1",
            "<|eot_id|>",
            Some("llama3_json"),
            format!("{}\"R\"<|eot_id|>{}", header("ipython"), header("assistant")),
        ),
        ("mistral_medium_3_5", "</s>", Some("mistral"), "[TOOL_RESULTS]R[/TOOL_RESULTS]".into()),
        ("glm4moe", "<|observation|>", Some("glm"), "\n<tool_response>\nR\n</tool_response><|assistant|>".into()),
        ("glm4_7", "<|observation|>", Some("glm"), "<tool_response>R</tool_response><|assistant|><think>".into()),
        ("gemma4_v5", "<|tool_response>", Some("gemma4"), gemma.into()),
        ("gemma4_v10", "<|tool_response>", Some("gemma4"), gemma.into()),
        ("qwen3_8", "<|im_end|>", Some("qwen3_coder"), format!("{chatml}<think>\n")),
        (
            "nemotron_3_nano",
            "<|im_end|>",
            Some("qwen3_coder"),
            chatml.replace("</tool_response>", "</tool_response>\n") + "<think>\n",
        ),
        (
            "gptoss",
            "<|call|>",
            Some("gpt-oss"),
            "<|start|>functions.f to=assistant<|channel|>commentary<|message|>\"R\"<|end|><|start|>assistant".into(),
        ),
        ("smollm2", "<|im_end|>", None, "\n<|im_start|>tool\nR<|im_end|>\n<|im_start|>assistant\n".into()),
    ] {
        sandbox.copy_model("qwen2", name);
        sandbox.edit_json(&format!("{name}/tokenizer_config.json"), |config| {
            config["eos_token"] = end.into();
            config["bos_token"] = "<|im_start|>".into();
        });
        let template = folder.join(format!("{name}.jinja"));
        let tokenizer =
            Tokenizer::load_with(&sandbox.path(name), ChatOptions { template: template.to_str(), args: &Map::new() })
                .unwrap();
        assert_eq!(tokenizer.call_format().unwrap().map(|format| format.name), format, "{name}");
        for (has_ended, closer) in [(true, ""), (false, end)] {
            let ids = tokenizer
                .tokens_between_turns(
                    &json!({}),
                    has_ended,
                    std::slice::from_ref(&result),
                    rlhf_data::TemplateInputs::with_tools(&[super::schema()]),
                    999,
                )
                .unwrap();
            assert_eq!(tokenizer.decode_with_special_tokens(&ids).unwrap(), format!("{closer}{seam}"), "{name}");
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn the_examples_run_at_a_tiny_size() {
    let sandbox = Sandbox::new();
    let mut script = Command::new(repository("examples/calculator/run"));
    script.env("PATH", path_with_rlhf());
    succeed(
        script
            .env("BASE_MODEL", sandbox.path("models/llama"))
            .arg(sandbox.path("out"))
            .args(["trainer.steps=2", "data.val_max_samples=4"]),
    );
    // The demonstrations must list the same schema that is derived from the tool, so the prompts are about as long.
    let start = |run: &str| column(&sandbox.metrics(run)[1..], "prompt_length/min")[0];
    assert!((start("out/sft") - start("out/rl")).abs() < 5.0);

    let responses = ["```python\ndef add(a, b): return a + b\n```", "def add(a, b): return a - b", "exit(0)"];
    sandbox.write_rows(
        "code.jsonl",
        responses.map(|item| json!({"prompt": "Add", "response": item, "answer": "assert add(1, 2) == 3"})),
    );
    let job =
        "model.path=models/llama data.train_files=code.jsonl data.batch_size=1 data.shuffle=false trainer.steps=3";
    let steps =
        sandbox.train("code", &format!("{job} reward.function.path={}", repository("examples/run_code.py").display()));
    assert_eq!(column(&steps, "critic/score/mean"), [1.0, 0.0, 0.0]);
}
