//! Tests of loading plugins, of the ABI's stability, and of the tools for plugin authors. C plugins are built with
//! `cc`, which cargo needs anyway.

mod python;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::Path;
use std::process::Command;

use rlhf_host::{Kind, Registry};
use serde_json::Value;

use crate::common::{Sandbox, read_json, repository, succeed};
use crate::{ONLINE, PAIRS};

/// Builds `source` against the frozen version 1 header, into the library `name` in the sandbox.
fn compile_c_plugin(sandbox: &Sandbox, name: &str, source: &Path, flags: &[&str]) {
    let mut command = Command::new("cc");
    command.args(["-shared", "-fPIC", "-std=c99", "-I"]).arg(repository("tests/data/v1")).args(flags).arg(source);
    succeed(command.arg("-o").arg(sandbox.path(name)).arg("-lm"));
}

/// Builds `misbehaving.so`, whose plugins crash or hang on request.
pub fn build_misbehaving(sandbox: &Sandbox) {
    compile_c_plugin(sandbox, "misbehaving.so", &repository("tests/data/plugins/misbehaving.c"), &[]);
}

/// Builds `tests/data/plugins/faulty.c` with one of its faults, and returns the library's path.
fn build_faulty(sandbox: &Sandbox, fault: &str) -> String {
    compile_c_plugin(
        sandbox,
        &format!("{fault}.so"),
        &repository("tests/data/plugins/faulty.c"),
        &[&format!("-DFAULT={fault}")],
    );
    format!("./{fault}.so")
}

/// Builds a Rust plugin, and returns its library's path in the sandbox.
fn cargo_build(sandbox: &Sandbox, folder: &Path, name: &str) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    succeed(
        cargo
            .current_dir(folder)
            .args(["build", "--release", "--offline"])
            .env("CARGO_TARGET_DIR", sandbox.path("target")),
    );
    format!("target/release/{DLL_PREFIX}{name}{DLL_SUFFIX}")
}

/// Copies one of the built-in plugins' libraries to `to`. Cargo builds those beside the test binary.
fn copy_library(sandbox: &Sandbox, name: &str, to: &str) {
    let built = std::env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}rlhf_{name}{DLL_SUFFIX}"));
    sandbox.write(to, std::fs::read(built).unwrap());
}

/// Trains with a plugin, and asserts that the run recorded it and that the actor had a gradient.
fn train_with(sandbox: &Sandbox, spec: &str, name: &str) {
    let out = format!("run-{}", spec.replace(['/', '#'], "_"));
    // The length penalty makes the rewards differ, whichever reward plugin is used.
    let online = format!("{ONLINE} algorithm.kl_in_loss=true plugins.shapers=length_penalty");
    let is_for_pairs = sandbox.run(&format!("plugin show {spec}")).stdout.contains("kind: preference-loss");
    let settings = match (is_for_pairs, name) {
        (true, "bradley_terry") => format!("{PAIRS} objective=reward"),
        (true, _) => format!("{PAIRS} objective=dpo"),
        (false, _) => online,
    };
    let steps = sandbox.train(&out, &format!("{settings} --plugin {spec}"));
    assert!(steps[1]["actor/grad_norm"].as_f64().unwrap() > 0.0, "{spec}");
    let record = read_json(&sandbox.path(&format!("{out}/plugins.json")));
    assert!(record["plugins"].as_array().unwrap().iter().any(|plugin| plugin["name"] == name), "{spec}");
}

#[test]
fn every_built_in_plugin_passes_the_check_and_trains() {
    let sandbox = Sandbox::new();
    let listed: Vec<Value> = serde_json::from_str(&sandbox.run("plugin list --json").stdout).unwrap();
    assert_eq!(listed.len(), Registry::search(&[]).unwrap().plugins().len());
    for plugin in listed {
        let [kind, name] = ["kind", "name"].map(|field| plugin[field].as_str().unwrap());
        sandbox.run(&format!("plugin check {kind}/{name}"));
        train_with(&sandbox, &format!("{kind}/{name}"), name);
    }
    let shown = sandbox.run("plugin show grpo_vectorized").stdout;
    for line in ["kind: advantage", "origin: built in", "version: ", "norm_adv_by_std_in_grpo=true"] {
        assert!(shown.contains(line), "{shown}");
    }
}

#[test]
fn a_plugin_from_its_library_gives_the_same_bits_as_the_built_in_one() {
    let mut sandbox = Sandbox::new();
    let plugins = [
        ("advantage", "gae"),
        ("kl", "low_var_kl"),
        ("kl_control", "fixed_kl"),
        ("policy_loss", "vanilla"),
        ("reward", "regex:pattern=e"),
        ("shaper", "length_penalty"),
    ];
    for (library, _) in plugins.iter() {
        copy_library(&sandbox, library, &format!("renamed/{library}{DLL_SUFFIX}"));
    }
    let by_name = plugins.map(|(_, name)| format!("--plugin {name}")).join(" ");
    let by_path = plugins.map(|(library, name)| format!("--plugin renamed/{library}{DLL_SUFFIX}#{name}")).join(" ");
    sandbox.train("built_in", &format!("{ONLINE} actor.epochs=2 {by_name}"));
    sandbox.train("by_path", &format!("{ONLINE} actor.epochs=2 {by_path}"));
    sandbox.train("by_config", "by_path/config.yaml");
    sandbox.env.push(("RLHF_PLUGIN_PATH", "renamed".into()));
    sandbox.train("by_search", &format!("{ONLINE} actor.epochs=2 {by_name}"));

    for run in ["by_path", "by_config", "by_search"] {
        for model in ["model", "critic"] {
            assert!(sandbox.has_same_weights(&format!("built_in/{model}"), &format!("{run}/{model}")), "{run}/{model}");
        }
        let record = read_json(&sandbox.path(&format!("{run}/plugins.json")));
        assert_eq!(record["plugins"].as_array().unwrap().len(), plugins.len());
        for plugin in record["plugins"].as_array().unwrap() {
            assert!(plugin["origin"].as_str().unwrap().contains("renamed"));
            assert_eq!(plugin["sha256"].as_str().unwrap().len(), 64);
        }
    }
}

#[test]
fn the_installations_folder_is_searched_and_the_current_one_is_not() {
    let mut sandbox = Sandbox::new();
    build_faulty(&sandbox, "NONE");
    sandbox.env.push(("RLHF_PLUGIN_PATH", ":".into()));
    sandbox.run_expecting_error("plugin show planted", &["no plugin named `planted`"]);

    copy_library(&sandbox, "kl", &format!("prefix/lib/rlhf/kl{DLL_SUFFIX}"));
    std::fs::create_dir(sandbox.path("prefix/bin")).unwrap();
    // Another process makes the copy. If this one did, a concurrent fork could hold it open for writing when it is run.
    succeed(Command::new("cp").arg(env!("CARGO_BIN_EXE_rlhf")).arg(sandbox.path("prefix/bin")));
    let shown = succeed(Command::new(sandbox.path("prefix/bin/rlhf")).args(["plugin", "show", "k3"])).stdout;
    assert!(shown.contains("prefix/lib/rlhf/kl"), "{shown}");
}

#[test]
fn plugins_of_version_1_and_of_a_newer_minor_version_load() {
    let sandbox = Sandbox::new();
    for version in ["NONE", "NEWER_MINOR"] {
        let library = build_faulty(&sandbox, version);
        sandbox.run(&format!("plugin check {library}"));
        sandbox.train(version, &format!("{ONLINE} --plugin {library}#planted --plugin {library}#planted_loss"));
    }
    assert!(sandbox.has_same_weights("NONE/model", "NEWER_MINOR/model"));
}

#[test]
fn functions_beyond_a_plugins_shorter_table_count_as_absent() {
    let sandbox = Sandbox::new();
    let spec = build_faulty(&sandbox, "SHORTER") + "#shorter";
    sandbox.run(&format!("plugin check {spec}"));
    train_with(&sandbox, &spec, "shorter");
    sandbox.run_expecting_error(
        &format!("plugin check {}#planted", build_faulty(&sandbox, "CUT_FUNCTION")),
        &["does not set `estimate`"],
    );
    sandbox
        .run_expecting_error(&format!("plugin check {}", build_faulty(&sandbox, "CUT_LIBRARY")), &["lists no plugins"]);
}

#[test]
fn rust_plugins_accept_the_shorter_and_longer_structs_of_other_hosts() {
    let sandbox = Sandbox::new();
    let source = repository("tests/data/plugins/host.c");
    let host = sandbox.path("host");
    succeed(Command::new("cc").arg("-I").arg(repository("tests/data/v1")).arg(source).arg("-ldl").arg("-o").arg(&host));
    for (library, plugin, structs) in [
        ("reward", "exact_match", "response"),
        ("shaper", "truncation_penalty", "response"),
        ("advantage", "gae", "advantage_batch"),
        ("kl", "low_var_kl", "kl_batch"),
        ("kl_control", "fixed_kl", "progress"),
        ("policy_loss", "vanilla", "loss_batch host"),
        ("parallel", "fsdp", "cluster plan"),
        ("parallel", "ddp", "work"),
    ] {
        copy_library(&sandbox, library, library);
        for name in structs.split(' ') {
            let arguments = [&format!("rlhf_plugin_entry_rlhf_{library}"), plugin, &format!("rlhf_{name}")];
            succeed(Command::new(&host).arg(sandbox.path(library)).args(arguments));
        }
    }
}

/// The Rust structs, the current header and the frozen ones put every version 1 field in the same place.
#[test]
fn the_headers_agree_with_the_rust_structs() {
    use rlhf_core::abi;
    macro_rules! assertions {
        ($($rust:ident $c:ident: $($field:ident)+;)+) => {
            [$($(format!("_Static_assert(offsetof({}, {}) == {}, \"\");\n", stringify!($c), stringify!($field), std::mem::offset_of!(abi::$rust, $field))),+),+].concat()
        };
    }
    let assertions = assertions! {
        Host rlhf_host: context error metric write;
        Text rlhf_text: data length;
        Param rlhf_param: name default_value about;
        Response rlhf_response: prompt text ground_truth data_source extra_json token_count tokens mask max_tokens truncated;
        AdvantageBatch rlhf_advantage_batch: sequences offsets rewards mask groups values baselines old_log_probs sum_pi_squared
            component_count component_names components advantages returns;
        KlBatch rlhf_kl_batch: tokens log_probs ref_log_probs values derivatives;
        Progress rlhf_progress: step total_steps;
        LossBatch rlhf_loss_batch: sequences offsets log_probs old_log_probs advantages mask importance weights keys total_tokens total_sequences;
        Plugin rlhf_plugin: kind needs flags name version about aliases data_sources param_count params create destroy save load
            check_truth score shape estimate divergence coefficient observe prepare loss;
        Library rlhf_library: abi_major abi_minor plugin_count plugins;
    };
    let sandbox = Sandbox::new();
    let added = assertions! {
        Cluster rlhf_cluster: ranks ranks_per_node query_heads key_heads memory_bytes block_count block_bytes;
        Plan rlhf_plan: sharded shard_ranks sequence_ranks prefetch gather_for_sampling;
        Work rlhf_work: workers token_budget sequences prompts prompt_lengths response_lengths;
        Plugin rlhf_plugin: plan balance;
    };
    let all = format!("{assertions}{added}");
    let newest = assertions! {
        LossBatch rlhf_loss_batch: ref_log_probs entropy tokens;
        PairBatch rlhf_pair_batch: pairs scores references lengths margins losses derivatives rewards;
        Plugin rlhf_plugin: compare select record replay;
        AdvantageBatch rlhf_advantage_batch: turn_ids roles;
        Selection rlhf_selection: batch seed batch_size row_count;
        Group rlhf_group: batch row count scores episode_bytes episodes;
    };
    for (header, assertions) in [
        ("crates/rlhf-core/include/rlhf.h", &format!("{all}{newest}")),
        ("tests/data/v1/rlhf-1.1.h", &all),
        ("tests/data/v1/rlhf.h", &assertions),
    ] {
        sandbox.write("layout.c", format!("#include {:?}\n{assertions}", repository(header)));
        compile_c_plugin(&sandbox, "layout.so", &sandbox.path("layout.c"), &["-std=c11", "-Wall", "-Werror"]);
    }
}

#[test]
fn the_check_catches_each_planted_fault() {
    let sandbox = Sandbox::new();
    for (fault, fragment) in [
        ("NAN_OUTPUT", "gave NaN"),
        ("NAN_ON_EDGE", "on a batch of one token"),
        ("WRITES_PAST", "out of the bounds of its returns"),
        ("WRITES_BEFORE", "out of the bounds of its returns"),
        ("WRITES_INPUT", "wrote to an input"),
        ("BY_POSITION", "depends on the order of the rows"),
        ("FORGETS_STATE", "FAILED  state survives"),
        ("FAILS", "the moon is full"),
        ("CRASHES", "crashed"),
        ("WRONG_SLOPE", "finite differences give"),
        ("OWN_MEAN", "change with the micro-batch size"),
        ("MASKED_SLOPE", "not 0 on a masked token"),
    ] {
        sandbox.run_expecting_error(&format!("plugin check {}", build_faulty(&sandbox, fault)), &[fragment]);
    }
}

#[test]
fn a_faulty_plugin_stops_the_run_with_its_name_and_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.write("text.so", "not a library");
    sandbox.write("other.c", "int answer(void) { return 42; }");
    compile_c_plugin(&sandbox, "other.so", &sandbox.path("other.c"), &[]);
    for (spec, fragments) in [
        ("./absent.so".into(), &["absent.so", "No such file"][..]),
        ("text.so".into(), &["text.so", "not a shared library"]),
        ("other.so".into(), &["other.so", "not an rlhf plugin"]),
        (build_faulty(&sandbox, "OTHER_MAJOR"), &["OTHER_MAJOR.so", "ABI version 2.0"]),
        (build_faulty(&sandbox, "NONE"), &["several plugins", "planted, planted_loss"]),
        (build_faulty(&sandbox, "NONE") + "#planted:depth=1", &["`planted`", "no parameter `depth`"]),
        (build_faulty(&sandbox, "UNKNOWN_NEED") + "#planted", &["`planted`", "upgrade rlhf"]),
        (build_faulty(&sandbox, "NO_FUNCTION") + "#planted", &["`planted`", "`estimate`"]),
        (build_faulty(&sandbox, "FAILS") + "#planted", &["`planted`", "step 1", "the moon is full"]),
        (build_faulty(&sandbox, "NAN_OUTPUT") + "#planted", &["`planted`", "NaN", "from finite inputs"]),
    ] {
        sandbox.run_expecting_error(&format!("train {ONLINE} --plugin {spec}"), fragments);
    }
}

#[test]
fn a_plugin_that_crashes_is_named() {
    let sandbox = Sandbox::new();
    build_misbehaving(&sandbox);
    for (spec, fragments) in [
        ("judge:how=null", ["reward plugin `judge`", "crashed (SIGSEGV)"]),
        ("judge:how=exit", ["reward plugin `judge`", "by calling exit"]),
        ("guess:how=abort", ["advantage plugin `guess`", "crashed (SIGABRT)"]),
        ("guess:how=stack", ["advantage plugin `guess`", "crashed"]),
        ("guess:how=deaf reward.timeout=0.1", ["advantage plugin `guess`", "timed out after 1 s"]),
    ] {
        sandbox.run_expecting_error(&format!("train {ONLINE} --plugin misbehaving.so#{spec}"), &fragments);
    }
}

#[test]
fn a_plugin_that_hangs_leaves_a_checkpoint_to_resume_from() {
    for (spec, timeout, name) in [("judge:at=30", 1.0, "`judge`"), ("guess:at=3", 0.1, "`guess`")] {
        let mut sandbox = Sandbox::new();
        build_misbehaving(&sandbox);
        let settings = format!("{ONLINE} trainer.steps=4 --plugin misbehaving.so#{spec}");
        let fragments = ["step 3", name, "timed out after 1 s", "Saved run/checkpoints/step-000002"];
        sandbox.run_expecting_error(&format!("train --out run {settings} reward.timeout={timeout}"), &fragments);
        sandbox.env.push(("MENDED", "1".into()));
        for out in ["run", "whole"] {
            sandbox.train(out, &settings);
        }
        assert!(sandbox.has_same_weights("run/model", "whole/model"));
    }
}

#[test]
fn a_new_rust_plugin_of_each_kind_builds_passes_and_trains() {
    let sandbox = Sandbox::new();
    for kind in Kind::ALL {
        let name = format!("my-{kind}");
        sandbox.run(&format!("plugin new {name} --kind {kind}"));
        assert!(!sandbox.read(&format!("{name}/src/lib.rs")).contains("unsafe"));
        let library = cargo_build(&sandbox, &sandbox.path(&name), &name.replace('-', "_"));
        sandbox.run(&format!("plugin check {library}"));
        train_with(&sandbox, &library, &name);
    }
    sandbox.run_expecting_error("plugin new my-kl --kind kl", &["already exists"]);
    sandbox.run_expecting_error("plugin new 9lives --kind kl", &["cannot name a plugin"]);

    sandbox.write(
        "my-kl/src/lib.rs",
        sandbox.read("my-kl/src/lib.rs").replace("let d =", "assert!(log_prob > 0.0, \"too unlikely\");\nlet d ="),
    );
    let library = cargo_build(&sandbox, &sandbox.path("my-kl"), "my_kl");
    sandbox.run_expecting_error(
        &format!("train {ONLINE} --plugin {library}"),
        &["the kl plugin `my-kl`", "it panicked: too unlikely"],
    );
}

#[test]
#[ignore = "needs make"]
fn a_new_c_plugin_of_each_kind_builds_passes_and_trains() {
    let sandbox = Sandbox::new();
    for kind in Kind::ALL {
        let name = &format!("my_{}", kind as u32);
        sandbox.run(&format!("plugin new {name} --kind {kind} --lang c"));
        assert_eq!(succeed(Command::new("make").current_dir(sandbox.path(name))).stderr, "");
        let library = format!("{name}/{DLL_PREFIX}{name}{DLL_SUFFIX}");
        sandbox.run(&format!("plugin check {library}"));
        train_with(&sandbox, &library, name);
    }
}

#[test]
fn the_examples_build_pass_and_train() {
    let sandbox = Sandbox::new();
    compile_c_plugin(
        &sandbox,
        "huber.so",
        &repository("examples/c-plugin/huber_kl.c"),
        &["-Wall", "-Wextra", "-Werror"],
    );
    let rust = cargo_build(&sandbox, &repository("examples/rust-plugin"), "running_baseline");
    for (library, name) in [("huber.so", "huber_kl"), (&rust, "running_baseline")] {
        sandbox.run(&format!("plugin check {library}"));
        train_with(&sandbox, library, name);
    }
}
