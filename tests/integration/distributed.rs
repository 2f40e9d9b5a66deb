//! Any number of ranks, under any parallel strategy, learns what one rank does. When one rank fails, all of them exit.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use rlhf_core::Work;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::common::{LAUNCHERS, Sandbox, column, json_lines, number, plugin, repository, succeed};
use crate::{OFFLINE, ONLINE, VAL, seeded_proptest_config, without_timing};

pub fn with_mpich() -> Sandbox {
    Sandbox::new().with_launcher(LAUNCHERS[0])
}

/// Asserts that the runs `got` and `want` agree in every metric and weight, within the reference data's tolerances.
/// `start` is the folder of their initial model.
#[track_caller]
pub fn assert_close(sandbox: &Sandbox, got: &str, want: &str, start: &str) {
    let [got_steps, want_steps] = [got, want].map(|run| without_timing(&sandbox.metrics(run)));
    assert_eq!(got_steps.len(), want_steps.len(), "{got}");
    for (got_step, want_step) in got_steps.iter().zip(&want_steps) {
        assert_eq!(got_step.len(), want_step.len(), "{got}");
        for ((name, a), (_, b)) in got_step.iter().zip(want_step) {
            let a = a.as_f64().unwrap();
            let b = b.as_f64().unwrap();
            assert!((a - b).abs() <= 1e-4 + 1e-3 * b.abs(), "{got}: {name} is {a}, not {b}");
        }
    }
    sandbox.assert_same_update(&format!("{got}/model"), &sandbox.weights(&format!("{want}/model")), start);
}

#[test]
#[ignore = "needs MPI"]
fn an_online_run_samples_the_same_responses_and_learns_the_same_under_every_strategy() {
    let sandbox = with_mpich();
    let settings = format!(
        "{ONLINE} {VAL} data.val_max_samples=5 val.every=1 val.temperature=1 --plugin low_var_kl \
         actor.mini_batch_size=2 actor.epochs=2 actor.max_tokens=40 rollout.max_sequences=2 guard.rollback=true \
         guard.max_kl=9 rollout.dump_dir=dump"
    );
    sandbox.train("one", &settings);
    let responses = sandbox.read("dump/2.jsonl");
    for (index, strategy) in [
        "3",
        "3 --plugin fsdp",
        "3 --plugin fsdp:gather_for_sampling=false,prefetch=true actor.recompute=true",
        "3 --plugin fsdp:shard=optimizer",
        "3 --plugin fsdp:shard=gradients",
        "3 --plugin ulysses:size=3",
        "4 --plugin ulysses:size=4",
        "4 --plugin fsdp:size=2,gather_for_sampling=false --plugin ulysses",
        "4 actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.actor.fsdp_config.fsdp_size=2",
    ]
    .into_iter()
    .enumerate()
    {
        std::fs::remove_dir_all(sandbox.path("dump")).unwrap();
        sandbox.train(&index.to_string(), &format!("{settings} --ranks {strategy}"));
        assert_eq!(sandbox.read("dump/2.jsonl"), responses, "{strategy}");
        assert_close(&sandbox, &index.to_string(), "one", "models/llama");
    }
}

#[test]
#[ignore = "needs MPI"]
fn other_models_adapters_and_losses_are_sharded_alike() {
    let mut sandbox = with_mpich();
    // This limit is so small that most collectives take several rounds.
    sandbox.env.push(("RLHF_MPI_MAX_BYTES", "20000".into()));
    sandbox.copy_model("qwen2", "half");
    sandbox.edit_weights("half", |weights| {
        for w in weights.values_mut() {
            *w = w.to_dtype(candle_core::DType::BF16).unwrap();
        }
    });
    for (index, (model, extra)) in [
        ("models/gpt2", "actor.max_tokens=100"),
        ("models/qwen3", "--plugin kl_cov --plugin grpo"),
        ("half", "model.lora_rank=3 actor.lr=0.1"),
        ("models/llama3", "data.train_files=inputs/offline/small_ids.jsonl --plugin clip_cov actor.epochs=2"),
    ]
    .into_iter()
    .enumerate()
    {
        let settings = format!("{OFFLINE} model.path={model} --plugin low_var_kl actor.mini_batch_size=8 {extra}");
        sandbox.train(&format!("one{index}"), &settings);
        sandbox.train(&format!("four{index}"), &format!("{settings} --ranks 4 --plugin fsdp --plugin ulysses"));
        assert_close(&sandbox, &format!("four{index}"), &format!("one{index}"), model);
    }
}

#[test]
#[ignore = "needs MPI"]
fn one_long_row_or_fewer_rows_than_ranks_changes_nothing() {
    let sandbox = with_mpich();
    let row = |length: usize| {
        json!({
            "prompt_ids": [5],
            "response_ids": (10..).take(length).collect::<Vec<_>>(),
            "reward": length % 3,
        })
    };
    sandbox.write_rows("rows.jsonl", [300, 1, 2, 1, 1, 4].map(row));
    let settings = format!(
        "{OFFLINE} data.train_files=rows.jsonl data.batch_size=3 actor.mini_batch_size=2 actor.max_tokens=2 \
         data.shuffle=false"
    );
    sandbox.train("one", &settings);
    for (index, strategy) in
        ["ddp", "fsdp", "fsdp:shard=optimizer", "fsdp:shard=gradients,size=2", "ulysses:size=4"].into_iter().enumerate()
    {
        sandbox.train(&index.to_string(), &format!("{settings} --ranks 4 --plugin {strategy}"));
        assert_close(&sandbox, &index.to_string(), "one", "models/llama");
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_run_saved_on_4_ranks_resumes_on_any_other_number() {
    let sandbox = with_mpich();
    let settings = format!("{ONLINE} --plugin low_var_kl --plugin adaptive_kl:horizon=20");
    sandbox.train("whole", &format!("{settings} trainer.steps=4"));
    for (out, ranks) in [("one", "1"), ("three", "3 --plugin fsdp:shard=optimizer")] {
        sandbox.train(out, &format!("{settings} --ranks 4 --plugin fsdp"));
        let stderr = sandbox.run(&format!("train --out {out} {settings} trainer.steps=4 --ranks {ranks}")).stderr;
        assert_eq!(stderr.matches("Resuming after step 2").count(), 1);
        assert_close(&sandbox, out, "whole", "models/llama");
    }
}

#[test]
#[ignore = "needs MPI"]
fn rollout_eval_and_a_third_party_balancer_work_on_several_ranks() {
    let sandbox = with_mpich();
    let settings = format!("{ONLINE} {VAL} data.train_max_samples=7 val.n=2 val.temperature=1");
    let [one, three] = ["1", "3 --plugin fsdp"].map(|ranks| {
        let file = format!("{}.parquet", &ranks[..1]);
        sandbox.run(&format!("rollout {settings} --out {file} --ranks {ranks}"));
        (
            sandbox.data_show_json(&file),
            json_lines(&sandbox.run(&format!("eval {settings} --json --ranks {ranks}")).stdout),
        )
    });
    assert_eq!(one, three);

    let mut cc = Command::new("cc");
    cc.current_dir(sandbox.path("")).args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", "mine.so", "-I"]);
    succeed(cc.arg(repository("crates/rlhf-core/include")).arg(repository("examples/c-plugin/attention_balance.c")));
    sandbox.run("plugin check mine.so");
    sandbox.train("one", OFFLINE);
    sandbox.train("mine", &format!("{OFFLINE} --ranks 2 --plugin fsdp --plugin mine.so"));
    assert_close(&sandbox, "mine", "one", "models/llama");
}

/// Finds the launching `rlhf` process and the ranks that write to this sandbox, by their command lines.
fn processes_of(sandbox: &Sandbox) -> Vec<Pid> {
    let pid = |entry: std::fs::DirEntry| {
        let arguments = std::fs::read_to_string(entry.path().join("cmdline")).ok()?;
        let is_ours =
            arguments.starts_with(env!("CARGO_BIN_EXE_rlhf")) && arguments.contains(sandbox.path("run").to_str()?);
        Pid::from_raw(entry.file_name().to_str().filter(|_| is_ours)?.parse().ok()?)
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(pid).collect()
}

fn any_rank(sandbox: &Sandbox, job: &Child) -> Pid {
    processes_of(sandbox).into_iter().rfind(|&pid| pid != Pid::from_child(job)).unwrap()
}

/// Starts a long run on three ranks, and returns once it has logged a step. Its standard error goes to the file
/// `notes`.
fn start_long_run(sandbox: &Sandbox, extra: &str) -> Child {
    let train = format!(
        "train {ONLINE} --ranks 3 --plugin fsdp actor.lr=1e-6 trainer.steps=2000 {extra} --out {}",
        sandbox.path("run").display()
    );
    let stderr = std::fs::File::create(sandbox.path("notes")).unwrap();
    let mut child = sandbox.command(&train).stdout(Stdio::null()).stderr(stderr).spawn().unwrap();
    while std::fs::read(sandbox.path("run/metrics.jsonl")).unwrap_or_default().is_empty() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(processes_of(sandbox).len(), 1 + 3);
    child
}

/// Asserts that the launcher and all ranks exit with a failure. The time limit only detects a hang, and does not
/// measure speed.
#[track_caller]
fn assert_all_exit(sandbox: &Sandbox, launcher: &mut Child) {
    let started = Instant::now();
    while launcher.try_wait().unwrap().is_none() || !processes_of(sandbox).is_empty() {
        assert!(started.elapsed() < Duration::from_secs(10), "the job is still running");
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(!launcher.wait().unwrap().success());
}

#[test]
#[ignore = "needs MPI"]
fn when_a_rank_or_the_launcher_is_killed_all_exit() {
    for launcher in LAUNCHERS {
        for kills_launcher in [false, true] {
            let sandbox = Sandbox::new().with_launcher(launcher);
            let mut child = start_long_run(&sandbox, "");
            let victim = if kills_launcher { Pid::from_child(&child) } else { any_rank(&sandbox, &child) };
            kill_process(victim, Signal::KILL).unwrap();
            assert_all_exit(&sandbox, &mut child);
            let stderr = sandbox.read("notes");
            let named = format!("of 3 (process {}) was killed", victim.as_raw_nonzero());
            assert!(kills_launcher || stderr.contains(&named), "{launcher}: {stderr}");
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn serial_a_frozen_rank_is_named_and_all_exit() {
    for launcher in LAUNCHERS {
        let sandbox = Sandbox::new().with_launcher(launcher);
        let mut child = start_long_run(&sandbox, "trainer.hang_timeout=3");
        let victim = any_rank(&sandbox, &child);
        let environment = std::fs::read_to_string(format!("/proc/{}/environ", victim.as_raw_nonzero())).unwrap();
        let rank_in = |entry: &'_ str| {
            entry.strip_prefix("PMI_RANK=").or(entry.strip_prefix("OMPI_COMM_WORLD_RANK=")).map(String::from)
        };
        let rank = environment.split('\0').find_map(rank_in).unwrap();
        kill_process(victim, Signal::STOP).unwrap();
        assert_all_exit(&sandbox, &mut child);
        let stderr = sandbox.read("notes");
        let named = format!("rank {rank} has not answered for 3 s, and this rank waits in MPI's all_");
        assert!(stderr.contains(&named), "{launcher}: {stderr}");
    }
}

#[test]
#[ignore = "needs MPI and Python"]
fn serial_a_rank_that_is_slow_but_alive_is_waited_for() {
    let sandbox = with_mpich();
    // A reward function with TRL's signature runs only on rank 0.
    sandbox.write("slow.py", "import time\ndef reward(completions, **kwargs):\n    time.sleep(5)\n    return [len(str(it)) for it in completions]\n");
    let job =
        ONLINE.replace("plugins.reward=regex:pattern=e", "reward.function.path=slow.py reward.function.name=reward");
    let steps = sandbox.train("run", &format!("{job} --plugin grpo trainer.steps=1 trainer.hang_timeout=3 --ranks 2"));
    assert!(number(&steps[0], "timing_s/reward") > 5.0);
}

#[test]
#[ignore = "needs MPI"]
fn a_reward_plugin_that_hangs_on_one_rank_leaves_a_checkpoint() {
    let sandbox = with_mpich();
    crate::plugins::build_misbehaving(&sandbox);
    // Rank 0 scores two of the three responses, so only it reaches its third call in step 2.
    let settings = format!("{ONLINE} --ranks 2 data.batch_size=1 reward.timeout=1 --plugin misbehaving.so#judge:at=3");
    let stderr = sandbox.run_expecting_error(
        &format!("train --out run {settings}"),
        &["timed out", "Saved run/checkpoints/step-000001"],
    );
    assert!(!stderr.contains("was killed"), "{stderr}");
}

#[test]
#[ignore = "needs MPI"]
fn sigterm_to_the_job_or_to_one_rank_leaves_a_checkpoint() {
    for (launcher, stops_job) in LAUNCHERS.into_iter().flat_map(|launcher| [(launcher, true), (launcher, false)]) {
        let sandbox = Sandbox::new().with_launcher(launcher);
        let mut child = start_long_run(&sandbox, "");
        let target = if stops_job { Pid::from_child(&child) } else { any_rank(&sandbox, &child) };
        kill_process(target, Signal::TERM).unwrap();
        assert_all_exit(&sandbox, &mut child);
        assert_eq!(child.wait().unwrap().code(), Some(143));
        assert_eq!(sandbox.path("run/checkpoints").read_dir().unwrap().count(), 1);
    }
}

/// A launcher that loses any signal that it gets before it has started the ranks.
const SLOW_LAUNCHER: &str = r#"#!/bin/sh
trap : INT HUP TERM
if [ "$1" != --version ]; then
    touch starting
    sleep 1
fi
exec "$REAL_LAUNCHER" "$@"
"#;

#[test]
#[ignore = "needs MPI"]
fn serial_a_signal_before_the_ranks_have_started_stops_the_job() {
    let signals = [Signal::INT, Signal::HUP, Signal::TERM];
    for (launcher, signal) in LAUNCHERS.into_iter().flat_map(|launcher| signals.map(|signal| (launcher, signal))) {
        let mut sandbox = Sandbox::new().with_launcher("./launcher");
        sandbox.env.push(("REAL_LAUNCHER", launcher.into()));
        sandbox.write("launcher", SLOW_LAUNCHER);
        std::fs::set_permissions(sandbox.path("launcher"), Permissions::from_mode(0o755)).unwrap();
        let train = format!("train {ONLINE} --ranks 3 trainer.steps=20000 --out {}", sandbox.path("run").display());
        let mut command = sandbox.command_under_env("--default-signal=HUP", &train);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while !sandbox.path("starting").exists() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(5));
        }
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_all_exit(&sandbox, &mut child);
        assert_eq!(child.wait().unwrap().code(), Some(128 + signal.as_raw()));
    }
}

#[test]
#[ignore = "needs MPI"]
fn an_error_is_shown_once_whether_all_ranks_or_one_hit_it() {
    for launcher in LAUNCHERS {
        let sandbox = Sandbox::new().with_launcher(launcher);
        let all = sandbox.run_expecting_error(
            &format!("train {OFFLINE} --ranks 3 data.train_files=inputs/offline/bad/foreign_id.jsonl"),
            &["line 4"],
        );
        assert_eq!(all.matches("9999999").count(), 1, "{all}");
        sandbox.run_expecting_error(
            &format!("train {OFFLINE} --ranks 3 --plugin ulysses"),
            &["`ulysses`", "must divide the 3 ranks"],
        );

        // Each rank reads a file of its own, as if the nodes had different copies.
        let rank = "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}";
        let train = format!("exec {} train {OFFLINE} data.train_files={rank}.jsonl", env!("CARGO_BIN_EXE_rlhf"));
        let rows = sandbox.read("inputs/offline/plain.jsonl");
        sandbox.write("0.jsonl", &rows);
        for (other, cause) in
            [(&rows[..9], "rank 1 of 2: 1.jsonl, line 1"), (&rows.replace('7', "8"), "rank 1 read other rows")]
        {
            sandbox.write("1.jsonl", other);
            let output = sandbox.mpirun(launcher).args(["-n", "2", "sh", "-c", &train]).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success(), "{message}");
            assert!(message.contains(cause), "{message}");
        }
    }
    let mut mismatched = with_mpich();
    mismatched.env.push(("RLHF_MPI_LIBRARY", "libmpi.so.40".into()));
    let output = mismatched.command(&format!("train {OFFLINE} --ranks 2")).output().unwrap();
    assert!(!output.status.success());
    assert!(!mismatched.path("runs").exists());
}

#[test]
fn without_mpi_the_message_says_what_to_install_and_one_process_runs() {
    let mut sandbox = Sandbox::new();
    sandbox.env.push(("PATH", "/nowhere".into()));
    sandbox.run_expecting_error(&format!("train {OFFLINE} --ranks 2"), &["no mpirun", "apt install mpich"]);
    let stderr = sandbox
        .run(&format!("train {OFFLINE} --ranks 1 actor_rollout_ref.actor.ulysses_sequence_parallel_size=2"))
        .stderr;
    assert!(stderr.contains("this is one process (see --ranks): actor_rollout_ref.actor.ulysses"), "{stderr}");
    sandbox.env.extend([("PMI_SIZE", "2".into()), ("RLHF_MPI_LIBRARY", "./absent.so".into())]);
    sandbox.run_expecting_error(&format!("train {OFFLINE}"), &["cannot load an MPI library (./absent.so)"]);
}

#[test]
fn a_plan_needs_only_a_config_and_follows_the_arithmetic_of_sharding() {
    let sandbox = Sandbox::new();
    let command = format!(
        "plan model.path={} --plugin grpo rollout.n=1 data.batch_size=64 trainer.memory_gb=80",
        repository("examples/shapes/7b").display()
    );
    let plan = |extra: &str| -> Value {
        serde_json::from_str(&sandbox.run(&format!("{command} --json {extra}")).stdout).unwrap()
    };
    // Qwen2.5-7B has 7,615,616,512 parameters.
    let weights = 4.0 * 7.615_616_512;
    for (strategy, copies, gradients_sent) in [
        ("--ranks 8", 4.0, 2.0 * 7.0 / 8.0),
        ("--ranks 8 --plugin fsdp:shard=optimizer", 2.0 + 3.0 / 8.0, 7.0 / 8.0),
        ("--ranks 8 --plugin fsdp actor.max_tokens=8192", 4.0 / 8.0, 7.0 / 8.0),
        (
            "trainer.nnodes=2 trainer.n_gpus_per_node=4 --plugin fsdp:size=node actor.max_tokens=8192",
            1.0,
            3.0 / 4.0 + 1.0 / 4.0,
        ),
    ] {
        let plan = plan(&format!("{strategy} actor.recompute=true"));
        assert!((number(&plan["memory_gb"], "state") - copies * weights).abs() < 1e-6, "{strategy}: {plan}");
        assert!(
            (number(&plan["traffic_gb"], "gradients") - gradients_sent * weights).abs() < 1e-6,
            "{strategy}: {plan}"
        );
        assert_eq!(plan["fits"], copies < 2.0, "{strategy}");
    }
    assert!(sandbox.run(&format!("{command} --ranks 8")).stdout.contains("--plugin fsdp"));
}

#[test]
#[ignore = "needs MPI, and downloads SmolLM2"]
fn slow_serial_fsdp_on_4_ranks_holds_a_quarter_of_the_state_and_the_plan_predicts_its_peak() {
    let mut sandbox = with_mpich();
    sandbox.env.retain(|(name, _)| *name != "HF_HUB_OFFLINE");
    let settings = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train_files=inputs/offline/smollm2_ids.parquet \
        data.batch_size=8 trainer.steps=2 checkpoint.at_end=false --plugin low_var_kl --plugin fsdp";
    let steps = sandbox.train("run", &format!("{settings} --ranks 4"));
    // SmolLM2 has 134,515,008 parameters. Each takes 16 bytes, with its gradient and two moments.
    assert!(
        column(&steps, "perf/actor_state_gb").iter().all(|used| (used / (16.0 * 0.134_515_008) - 0.25).abs() < 0.01)
    );
    let plan: Value = serde_json::from_str(&sandbox.run(&format!("plan {settings} --ranks 4 --json")).stdout).unwrap();
    let predicted = number(&plan["memory_gb"], "peak");
    let used = number(&steps[1], "perf/cpu_memory_used_gb");
    assert!((predicted / used - 1.0).abs() < 0.2, "{predicted} GB predicted, and {used} held");
}

proptest! {
    #![proptest_config(seeded_proptest_config(200))]

    #[test]
    fn ddp_balances_the_workers_to_within_one_sequence(
        sequences in prop::collection::vec((0..6_u32, 1..200_usize), 1..40),
        workers in 1..6_usize,
    ) {
        let (prompts, responses): (Vec<u32>, Vec<usize>) = sequences.into_iter().unzip();
        let prompt_lengths: Vec<usize> = prompts.iter().map(|&prompt| 1 + 30 * prompt as usize).collect();
        let mut work = Work::default();
        work.workers = workers;
        work.prompts = &prompts;
        work.prompt_lengths = &prompt_lengths;
        work.response_lengths = &responses;
        let owners = plugin("ddp").balance(&work, vec![0; prompts.len()]).unwrap();
        let assigned_to = |worker| (0..owners.len()).filter(|&index| owners[index] == worker).collect::<Vec<_>>();
        let load = |worker| work.tokens(&assigned_to(worker));
        let loads: Vec<usize> = (0..workers as u32).map(load).collect();
        let max_load = loads.iter().max().unwrap();
        let longest = (0..owners.len()).map(|index| work.tokens(&[index])).max().unwrap();
        assert!(max_load - loads.iter().min().unwrap() <= longest + max_load / 50, "{loads:?}");
    }
}
