//! What `rlhf plan` predicts of traffic and time.

use serde_json::{Value, json};

use crate::common::{LAUNCHERS, Sandbox, number, repository, succeed};
use crate::cuda::resize;
use crate::{OFFLINE, ONLINE};

fn with_examples() -> Sandbox {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(repository("examples"), sandbox.path("examples")).unwrap();
    sandbox
}

fn plan(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run(&format!("plan --json {arguments}")).stdout).unwrap()
}

#[test]
fn the_recipes_for_clusters_fit_and_mostly_compute() {
    let sandbox = with_examples();
    for (name, ranks) in [("70b-grpo", 256), ("70b-ppo", 256), ("30b-moe-grpo", 16)] {
        let plan = plan(&sandbox, &format!("examples/{name}.yaml"));
        let [talking, step] = ["communication", "step"].map(|key| number(&plan["seconds"], key));
        assert!(plan["ranks"] == ranks, "{plan}");
        assert!(plan["fits"] == true, "{plan}");
        assert!(number(&plan, "between_nodes_gb") < 2000.0, "{plan}");
        assert!(talking < step / 3.0, "{plan}");
        assert!(number(&plan["recommended"], "seconds") < 1.05 * step, "{plan}");
    }
}

#[test]
fn gradients_cross_nodes_once_for_each_update_where_memory_allows() {
    let sandbox = with_examples();
    let job = "model.path=examples/shapes/7b --plugin grpo --plugin fsdp device=cuda data.batch_size=1024 \
        actor.mini_batch_size=512 actor.max_tokens=4096 --ranks 16 --ranks-per-node 8";
    let sent = |more: &str| number(&plan(&sandbox, &format!("{job} {more}"))["traffic_gb"], "gradients");
    // Two updates of Qwen2.5-7B's 7,615,616,512 parameters, each of 8 passes.
    let once = 2.0 * 4.0 * 7.615_616_512 * 15.0 / 16.0;
    assert!((sent("trainer.memory_gb=80") - once).abs() < 1e-6);
    assert!((sent("trainer.memory_gb=80 --plugin ddp:reduce_dtype=bfloat16") - once / 2.0).abs() < 1e-6);
    assert!(sent("trainer.memory_gb=40") > 6.0 * once);
    assert!(sent("trainer.memory_gb=80 actor.hold=nothing") > 6.0 * once);
}

#[test]
fn the_time_follows_the_stated_rates_and_the_recommendation_beats_a_poor_layout() {
    let sandbox = with_examples();
    let job = "model.path=examples/shapes/70b --plugin grpo rollout.n=1 device=cuda trainer.memory_gb=80 --ranks 64 \
         --ranks-per-node 8";
    let poor = plan(&sandbox, &format!("{job} --plugin fsdp"));
    let halved = "--tflops 250 --memory-rate 1250 --link-rate 150 --network-rate 20 --latency 10";
    let slow = plan(&sandbox, &format!("{job} --plugin fsdp {halved}"));
    for (phase, seconds) in poor["seconds"].as_object().unwrap() {
        assert!((number(&slow["seconds"], phase) / seconds.as_f64().unwrap() - 2.0).abs() < 1e-9, "{phase}");
    }
    let plugins = poor["recommended"]["plugins"].as_array().unwrap().iter();
    let better =
        plan(&sandbox, &plugins.fold(job.into(), |job: String, it| format!("{job} --plugin {}", it.as_str().unwrap())));
    assert!(better["fits"] == true, "{better}");
    assert!(better["seconds"]["step"] == poor["recommended"]["seconds"], "{better}");
    assert!(number(&better["seconds"], "step") < number(&poor["seconds"], "step") / 5.0);
}

/// The ranks talk over TCP in a network namespace of their own, whose loopback device counts the bytes.
#[test]
#[ignore = "needs Open MPI, iproute2 and user namespaces"]
fn the_traffic_is_what_ranks_really_send() {
    let sandbox = Sandbox::new();
    // The models are wide enough that the packets' headers are a small part of the bytes.
    for (family, width) in [("mixtral", 256), ("nemotron_h", 512)] {
        let sizes = json!({"hidden_size": width, "head_dim": 64, "intermediate_size": 128});
        resize(&sandbox, &sandbox.add_family(family), &sizes);
    }
    let online = format!("{ONLINE} rollout.ignore_eos=true --plugin grpo");
    for (family, job, ranks, layout) in [
        ("mixtral", &*online, 4, "--plugin tensor_parallel:size=4"),
        ("mixtral", &online, 4, "--plugin tensor_parallel --plugin fsdp actor.recompute=true actor.mini_batch_size=2"),
        ("mixtral", &online, 2, "--plugin expert_parallel rollout.lag=1"),
        (
            "mixtral",
            OFFLINE,
            4,
            "--plugin expert_parallel --plugin fsdp:reduce_dtype=bfloat16 actor.micro_batch_size=2",
        ),
        ("nemotron_h", &online, 4, "--plugin tensor_parallel --plugin expert_parallel"),
    ] {
        let job = format!(
            "{job} model.path=families/{family} --plugin low_var_kl checkpoint.at_end=false actor.max_tokens=1024 \
             {layout}"
        );
        let script = format!(
            "ip link set lo up && {} --bind-to none --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo \
             --mca oob_tcp_if_include lo -n {ranks} {} train {job} >&2 && grep lo: /proc/net/dev",
            LAUNCHERS[1],
            env!("CARGO_BIN_EXE_rlhf")
        );
        let counters =
            succeed(sandbox.mpirun("unshare").args(["--map-root-user", "--net", "sh", "-c", &script])).stdout;
        let sent = counters.split([' ', ':']).find_map(|word| word.parse::<f64>().ok()).unwrap() / f64::from(2 * ranks);
        let traffic = plan(&sandbox, &format!("{job} --ranks {ranks}"))["traffic_gb"].clone();
        let planned: f64 = traffic.as_object().unwrap().values().map(|gb| 1e9 * gb.as_f64().unwrap()).sum();
        assert!(
            (planned / sent - 1.0).abs() < 0.05,
            "{family} {layout}: {sent} bytes were sent, and {traffic} planned"
        );
    }
}

/// Under a lag, the sizes that train fastest would leave the KV cache almost no room.
#[test]
fn no_other_sizes_are_predicted_to_be_faster_than_those_that_are_chosen() {
    let sandbox = with_examples();
    for more in ["rollout.lag=1 --ranks 8", "--ranks 8", "rollout.lag=1 --ranks 16 --ranks-per-node 8"] {
        let job = format!(
            "model.path=examples/shapes/7b --plugin grpo --plugin fsdp device=cuda trainer.memory_gb=80 rollout.n=8 \
             data.batch_size=64 data.max_response_length=2048 {more}"
        );
        let chosen = number(&plan(&sandbox, &job)["seconds"], "step");
        for (tokens, recompute) in [(16384, true), (8192, false), (8192, true), (4096, false), (4096, true)] {
            let other = plan(&sandbox, &format!("{job} actor.max_tokens={tokens} actor.recompute={recompute}"));
            let seconds = number(&other["seconds"], "step");
            assert!(
                other["fits"] == false || chosen < 1.011 * seconds,
                "{more}: {chosen} s, and {tokens} take {seconds}"
            );
        }
    }
}

#[test]
fn a_lag_is_planned_only_with_layouts_whose_sampler_needs_no_nccl() {
    let sandbox = with_examples();
    sandbox.run_expecting_error(
        "plan examples/30b-moe-grpo.yaml rollout.lag=1",
        &["rollout.lag=1", "expert_parallel", "deadlock"],
    );
    let job = "model.path=examples/shapes/7b --plugin grpo --plugin fsdp device=cuda trainer.memory_gb=80 --ranks 8";
    let recommended = plan(&sandbox, &format!("{job} rollout.lag=1"))["recommended"]["plugins"].to_string();
    assert!(recommended.contains("fsdp"), "{recommended}");
    assert!(!recommended.contains("parallel"), "{recommended}");
}

/// With one mini-batch, GRPO takes its old log-probabilities from the update's own forward pass. This estimator needs
/// them before the update.
#[test]
fn an_estimator_that_needs_the_old_policy_early_is_charged_a_forward_pass() {
    let sandbox = with_examples();
    let job = "model.path=examples/shapes/7b device=cuda trainer.memory_gb=200 data.batch_size=8 rollout.n=4";
    let seconds = |estimator: &str| plan(&sandbox, &format!("{job} --plugin {estimator}"))["seconds"].clone();
    assert_eq!(number(&seconds("grpo"), "scoring"), 0.0);
    let charged = seconds("optimal_token_baseline");
    let fraction_of_training = number(&charged, "scoring") / number(&charged, "training");
    assert!((0.2..0.5).contains(&fraction_of_training), "{charged}");
}
