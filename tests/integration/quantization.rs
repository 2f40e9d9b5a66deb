//! A frozen base model in int8 or int4, under LoRA.

use crate::common::{Sandbox, column, number};
use crate::{OFFLINE, ONLINE};

#[test]
fn an_int8_base_trains_almost_as_an_unquantized_one_and_exports_what_it_computed() {
    check_quantized_base("model.int8", 0.03);
}

#[test]
fn an_int4_base_trains_roughly_as_an_unquantized_one_and_exports_what_it_computed() {
    check_quantized_base("model.int4", 0.3);
    let both = format!("train {ONLINE} model.lora_rank=4 model.int4=true model.int8=true");
    Sandbox::new().run_expecting_error(&both, &["model.int4", "model.int8"]);
}

/// `tolerance` limits the relative change of the metrics by the quantization that `setting` turns on.
fn check_quantized_base(setting: &str, tolerance: f64) {
    let sandbox = Sandbox::new();
    for model in ["qwen2", "gpt2"] {
        let job = format!("{OFFLINE} model.path=models/{model} model.lora_rank=4 --plugin low_var_kl");
        let [whole, small] =
            [false, true].map(|is_on| sandbox.train(&format!("{model}-{is_on}"), &format!("{job} {setting}={is_on}")));
        for metric in ["actor/entropy", "critic/grad_norm", "actor/grad_norm"] {
            let ratio = number(&small[1], metric) / number(&whole[1], metric);
            assert!(ratio != 1.0, "{model}: {metric} {ratio}");
            assert!((ratio - 1.0).abs() < tolerance, "{model}: {metric} {ratio}");
        }
        assert_eq!(number(&small[0], "actor/kl_loss"), 0.0);
        let entropy = |out: &str, path: &str| {
            let steps = sandbox
                .train(&format!("{model}-{out}"), &format!("{job} model.path={model}-true/{path} trainer.steps=1"));
            number(&steps[0], "actor/entropy")
        };
        let exported = entropy("a", "model");
        let quantized = entropy("b", "adapter");
        let unquantized = entropy("c", &format!("adapter {setting}=false"));
        assert!(
            (exported - quantized).abs() < 0.1 * (unquantized - quantized).abs(),
            "{exported} {quantized} {unquantized}"
        );
    }
    for precision in ["float32", "bfloat16"] {
        let job =
            format!("{ONLINE} model.lora_rank=4 {setting}=true rollout.recompute_log_probs=true precision={precision}");
        assert_eq!(column(&sandbox.train(precision, &job), "training/rollout_log_probs_diff_max"), [0.0; 2]);
    }
    sandbox.run_expecting_error(&format!("train {ONLINE} {setting}=true"), &["model.lora_rank"]);
}

#[test]
fn a_teacher_is_not_quantized_even_if_it_has_the_actors_files() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "copy");
    let [same, copy] = [("same", "models/llama"), ("copied", "copy")].map(|(out, teacher)| {
        let steps = sandbox.train(out, &format!("{ONLINE} model.lora_rank=4 model.int4=true teacher.path={teacher}"));
        column(&steps, "actor/grad_norm")
    });
    assert_eq!(same, copy);
}

#[test]
fn a_quantized_run_is_sampled_in_the_format_that_is_asked_for_and_with_its_adapter_once() {
    let sandbox = Sandbox::new();
    sandbox.train("run", &format!("{ONLINE} --plugin grpo model.lora_rank=4 model.int4=true"));
    let chat = "--prompt hi rollout.temperature=0 data.max_response_length=24";
    sandbox.run(&format!("chat run model.int8=true {chat}"));

    let by_settings = sandbox.run(&format!("chat run/config.yaml model.lora_adapter=run/adapter {chat}"));
    assert!(!by_settings.stderr.contains("untrained"), "{}", by_settings.stderr);
    let by_adapter = sandbox.run(&format!("chat model.path=run/adapter {chat}"));
    assert!(by_adapter.stderr.contains("model.int4=true"), "{}", by_adapter.stderr);
    assert_eq!(by_adapter.stdout, by_settings.stdout);

    sandbox.run_expecting_error(&format!("chat run model.lora_adapter=run/adapter {chat}"), &["already", "merged"]);
}

#[test]
fn activations_are_checkpointed_by_default_over_an_int4_base() {
    let sandbox = Sandbox::new();
    for (setting, recomputes) in
        [("model.int4=true", true), ("model.int8=true", false), ("model.int4=true actor.recompute=false", false)]
    {
        let printed = sandbox.run(&format!("train {ONLINE} --plugin grpo model.lora_rank=4 {setting} trainer.steps=1"));
        assert!(printed.stderr.contains(&format!("actor.recompute={recomputes}")), "{}", printed.stderr);
    }
}
