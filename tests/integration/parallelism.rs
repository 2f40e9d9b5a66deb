//! With tensor parallelism and expert parallelism, a run samples and learns what one rank does.

use serde_json::json;

use crate::common::{LAUNCHERS, Sandbox, column, distance, json_lines, norm, number};
use crate::distributed::{assert_close, with_mpich};
use crate::{OFFLINE, ONLINE, VAL};

const TENSOR: &str = "--plugin tensor_parallel";
const EXPERTS: &str = "--plugin expert_parallel";

/// Runs `job` on one rank and under each layout, and asserts that the responses, metrics and weights agree. A layout is
/// the text that follows `--ranks`.
#[track_caller]
fn assert_same_as_one_rank(sandbox: &Sandbox, model: &str, job: &str, layouts: &[String]) {
    let name = model.replace('/', "-");
    let run = |out: &str, extra: &str| {
        sandbox.train(out, &format!("{ONLINE} model.path={model} {job} rollout.dump_dir={out}/dump {extra}"));
        Vec::from_iter(
            json_lines(&sandbox.read(&format!("{out}/dump/2.jsonl"))).iter().map(|item| item["output"].clone()),
        )
    };
    let responses = run(&name, "");
    for (index, layout) in layouts.iter().enumerate() {
        assert_eq!(run(&format!("{name}-{index}"), &format!("--ranks {layout}")), responses, "{model} {layout}");
        assert_close(sandbox, &format!("{name}-{index}"), &name, model);
    }
}

#[test]
#[ignore = "needs MPI"]
fn every_kind_of_layer_samples_and_learns_alike_under_tensor_parallelism() {
    let sandbox = with_mpich();
    let job = format!(
        "{VAL} data.val_max_samples=3 val.every=2 --plugin low_var_kl actor.mini_batch_size=2 actor.max_tokens=40"
    );
    let layouts = [
        format!("2 {TENSOR}"),
        format!("4 {TENSOR} actor.recompute=true"),
        format!("4 {TENSOR} --plugin fsdp:gather_for_sampling=false,prefetch=true rollout.max_sequences=2"),
        format!("4 {TENSOR} --plugin fsdp:shard=optimizer guard.rollback=false"),
        format!("4 {TENSOR} --plugin fsdp actor.hold=gradients"),
    ];
    assert_same_as_one_rank(&sandbox, "models/llama", &job, &layouts);
    let mut models = vec!["models/gpt2".to_owned()];
    let families = ["phi3", "olmo3", "lfm2", "qwen3_5_moe", "deepseek_v3", "gemma4", "nemotron_h", "qwen4_moe"];
    models.extend(families.map(|family| sandbox.add_family(family)));
    for model in models {
        assert_same_as_one_rank(&sandbox, &model, "--plugin grpo", &[format!("4 {TENSOR}:size=4")]);
    }
}

#[test]
#[ignore = "needs MPI"]
fn adapters_and_a_reward_model_work_under_tensor_parallelism() {
    let sandbox = with_mpich();
    let job = "model.lora_rank=3 actor.lr=0.1 --plugin low_var_kl reward.model.path=models/llama_reward";
    for model in ["models/qwen2", "models/gpt2"] {
        assert_same_as_one_rank(
            &sandbox,
            model,
            job,
            &[format!("4 {TENSOR} --plugin fsdp"), format!("4 {TENSOR}:size=4")],
        );
    }
}

/// With six query heads and three KV heads, two ranks share a KV head. Neither tensor-parallel size divides the
/// vocabulary or the MLP's width.
#[test]
#[ignore = "needs MPI"]
fn sizes_that_do_not_divide_evenly_change_nothing() {
    let sandbox = with_mpich();
    sandbox.copy_model("qwen3", "odd");
    let sizes = json!({"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 389, "intermediate_size": 37});
    crate::cuda::resize(&sandbox, "odd", &sizes);
    assert_same_as_one_rank(
        &sandbox,
        "odd",
        "--plugin grpo",
        &[format!("4 {TENSOR} --plugin fsdp"), format!("3 {TENSOR}:size=3")],
    );
}

/// With one prompt, all ranks but one have nothing to sample, and some ranks get no micro-batch of a mini-batch.
#[test]
#[ignore = "needs MPI"]
fn expert_parallel_ranks_with_no_work_still_serve_the_others() {
    let mut sandbox = Sandbox::new().with_launcher(LAUNCHERS[1]);
    sandbox.env.push(("RLHF_MPI_MAX_BYTES", "4000".into()));
    let job = "--plugin gae --plugin low_var_kl data.batch_size=1 actor.micro_batch_size=1 actor.router_loss_coef=0.1";
    let layouts = [
        format!("4 {EXPERTS}:size=4"),
        format!("4 {EXPERTS} --plugin fsdp:gather_for_sampling=false actor.recompute=true"),
        format!("4 {EXPERTS} {TENSOR}"),
    ];
    assert_same_as_one_rank(&sandbox, &sandbox.add_family("gpt_oss"), job, &layouts);

    // These biases route no token to the experts of the last two ranks.
    let folder = sandbox.add_family("deepseek_v3");
    sandbox.edit_weights(&folder, |weights| {
        for (_, bias) in weights.iter_mut().filter(|(name, _)| name.ends_with("correction_bias")) {
            *bias = bias.narrow(0, 0, 6).unwrap().affine(1.0, 9.0).unwrap().pad_with_zeros(0, 0, 6).unwrap();
        }
    });
    let layouts =
        [format!("4 {EXPERTS}:size=4 --plugin fsdp:size=2,shard=optimizer"), format!("2 {EXPERTS} --plugin fsdp")];
    assert_same_as_one_rank(&sandbox, &folder, "--plugin grpo", &layouts);
    assert!(number(&sandbox.metrics("families-deepseek_v3-0")[0], "actor/unused_experts") >= 0.5);
}

#[test]
#[ignore = "needs MPI"]
fn a_checkpoint_resumes_under_any_other_layout() {
    let sandbox = with_mpich();
    let folder = sandbox.add_family("qwen3_5_moe");
    let job = format!("{ONLINE} model.path={folder} --plugin gae --plugin low_var_kl");
    let layouts = [
        format!("4 {TENSOR}:size=4"),
        format!("4 {EXPERTS} --plugin fsdp"),
        "1".into(),
        format!("4 {EXPERTS} {TENSOR}"),
        format!("4 {TENSOR} --plugin fsdp:shard=optimizer"),
        "3 --plugin fsdp".into(),
    ];
    sandbox.train("whole", &format!("{job} trainer.steps={}", layouts.len()));
    for (steps, layout) in (1..).zip(&layouts) {
        sandbox.train("moved", &format!("{job} trainer.steps={steps} --ranks {layout}"));
    }
    assert_close(&sandbox, "moved", "whole", &folder);
    let [whole, moved] = ["whole", "moved"].map(|run| column(&sandbox.metrics(run), "perf/actor_state_gb"));
    assert!(moved[0] < 0.5 * whole[0], "{moved:?} {whole:?}");
    assert!(moved[1] < 0.26 * whole[1], "{moved:?} {whole:?}");
    assert!(moved[3] < 0.6 * whole[3], "{moved:?} {whole:?}");
}

#[test]
#[ignore = "needs MPI"]
fn gradients_reduced_in_bfloat16_are_off_only_by_its_rounding() {
    let sandbox = with_mpich();
    let job = format!("{OFFLINE} --plugin grpo trainer.steps=1");
    sandbox.train("one", &job);
    let [start, want] = ["models/llama", "one/model"].map(|item| sandbox.weights(item));
    for (out, layout) in [("ddp", "3 --plugin ddp:"), ("fsdp", "4 --plugin fsdp:size=2,")] {
        sandbox.train(out, &format!("{job} --ranks {layout}reduce_dtype=bfloat16"));
        for (name, got) in sandbox.weights(&format!("{out}/model")).iter().filter(|(_, item)| item.rank() == 2) {
            let error = distance(got, &want[name]) / norm(&(&want[name] - &start[name]).unwrap());
            assert!((1e-4..1e-2).contains(&error), "{out}: {name} is off by {error}");
        }
    }
}

#[test]
fn an_impossible_layout_is_rejected_with_the_sizes_that_conflict() {
    let sandbox = Sandbox::new();
    let plan = format!("plan {ONLINE} model.path={}", sandbox.add_family("qwen3_moe"));
    for (layout, fragments) in [
        (format!("3 {TENSOR}"), ["size of 2", "3 ranks"]),
        (format!("6 {TENSOR}:size=3"), ["size of 3", "4 attention heads"]),
        (format!("4 {EXPERTS}:size=4"), ["size of 4", "6 experts"]),
        (format!("2 {EXPERTS} {TENSOR}"), ["size of 2 times expert_parallel's of 2", "2 ranks"]),
        (format!("8 {TENSOR}:size=4 --plugin fsdp:size=2"), ["size of 2 ranks", "tensor_parallel's of 4"]),
        (format!("6 {EXPERTS}:size=3 --plugin fsdp:size=2"), ["size of 2 ranks", "the 3 that hold"]),
        (format!("8 {TENSOR} --plugin ulysses:size=4"), ["size of 4", "2 heads"]),
        (format!("2 {TENSOR} model.int8=true model.lora_rank=2"), ["model.int8", "split"]),
    ] {
        sandbox.run_expecting_error(&format!("{plan} --ranks {layout}"), &fragments);
    }
}

#[test]
#[ignore = "needs MPI"]
fn verls_rollout_tensor_parallel_size_takes_effect_where_the_ranks_allow_it() {
    let sandbox = with_mpich();
    let key = "actor_rollout_ref.rollout.tensor_model_parallel_size";
    for (ranks, size, reason) in
        [(2, 2, None), (1, 2, Some("one process")), (3, 2, Some("3 ranks")), (3, 3, Some("4 attention heads"))]
    {
        let stderr = sandbox.run(&format!("train --dry-run {ONLINE} --ranks {ranks} {key}={size}")).stderr;
        let listed = stderr.lines().find(|line| line.starts_with("not applying") && line.contains(key));
        assert_eq!(stderr.contains("tensor parallel size 2"), reason.is_none(), "{stderr}");
        match reason {
            Some(reason) => assert!(listed.unwrap().contains(reason), "{stderr}"),
            None => assert!(listed.is_none(), "{stderr}"),
        }
    }
}
