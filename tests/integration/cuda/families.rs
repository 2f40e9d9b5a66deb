//! The newer layers on the emulated GPU, in bfloat16.

use serde_json::json;

use super::decoding::captures;
use super::{UNCHECKED, count, resize, take_trace};
use crate::ONLINE;
use crate::common::{Sandbox, column};

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_token_is_one_graph_and_the_sampler_agrees_with_the_trainer() {
    for (family, head_size, kernels) in [
        ("gemma3", Some(256), &["attend_split_256", "attend_256", "key_gradients_256"][..]),
        ("gpt_oss", Some(64), &["attend_split_64", "attend_64", "flash_64", "sink_backward", "matmul_groups_fast"]),
        ("olmo3", Some(64), &["copy_view"]),
        ("deepseek_v3", None, &["attend_split_any", "matmul_groups_any"]),
        ("qwen3_5_moe", None, &["delta_rule_step", "delta_keys_backward", "sort_pairs"]),
        ("lfm2", None, &["convolve_step", "convolve_weight_backward"]),
    ] {
        let sandbox = Sandbox::new().on_emulated_gpu();
        let folder = sandbox.add_family(family);
        resize(&sandbox, &folder, &head_size.map_or(json!({}), |size| json!({"head_dim": size})));
        let job = format!(
            "{ONLINE} {UNCHECKED} model.path={folder} --plugin grpo trainer.steps=1 data.batch_size=2 \
             data.max_response_length=20 rollout.ignore_eos=true rollout.recompute_log_probs=true actor.entropy_coeff=0.1"
        );
        let steps = sandbox.train("run", &job);
        let (trace, gap) = (take_trace(&sandbox), column(&steps, "training/rollout_log_probs_diff_max")[0]);
        println!("{family}: the sampler and the trainer differ by at most {gap:.4}");
        assert!(gap < 0.03, "{family}");
        assert!(kernels.iter().all(|kernel| count(&trace, &format!("kernel {kernel}")) > 0), "{family}");
        assert!(captures(&trace).len() == 1 && count(captures(&trace)[0], "allocation") == 0, "{family}");
        let [first, last] = [trace.iter().position(|it| it == "graph"), trace.iter().rposition(|it| it == "graph")];
        let decoding = &trace[first.unwrap()..=last.unwrap()];
        assert_eq!(
            ["graph", "download", "wait", "allocation"].map(|line| count(decoding, line)),
            [19, 0, 0, 0],
            "{family}"
        );
    }
}
