//! Tests of `rlhf ablate`.

use crate::ONLINE;
use crate::common::{Sandbox, number};

#[test]
fn variants_are_compared_over_seeds_on_the_same_data() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} data.val_files=builtin:arithmetic/test val.temperature=1 --plugin grpo");
    let command = format!(
        "ablate {settings} --vary advantage=gae:gamma=1,lam=0.5,rloo --vary actor.betas=[0.9,0.99],[0.5,0.5] --seeds 2 \
         --out all"
    );
    assert!(sandbox.run(&command).stdout.contains("val-core/arithmetic/acc/mean@1"));
    let summary = sandbox.read("all/summary.csv");
    let lines: Vec<&str> = summary.lines().collect();
    assert_eq!(lines.len(), 5);
    assert_eq!(lines[0], "advantage,actor.betas,mean,std,seconds,seeds,failed,metric");
    assert!(lines[1].starts_with(r#""gae:gamma=1,lam=0.5","[0.9,0.99]","#));

    let separate_runs = [0, 1].map(|seed| {
        sandbox.train(
            &format!("seed{seed}"),
            &format!("{settings} actor.betas=[0.5,0.5] val.every=2 seed={seed}").replace("grpo", "rloo"),
        )
    });
    let [a, b] = [0, 1].map(|seed| number(&separate_runs[seed][2], "val-core/arithmetic/acc/mean@1"));
    assert!(
        lines[4].starts_with(&format!(r#"rloo,"[0.5,0.5]",{:.6},{:.6},"#, (a + b) / 2.0, (a - b).abs() / 2_f64.sqrt())),
        "{summary}"
    );
    let entries = sandbox.path("all").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for variant in entries.filter(|path| path.is_dir()) {
        for (seed, separate) in separate_runs.iter().enumerate() {
            let steps = sandbox.metrics(&format!("{}/seed-{seed}", variant.display()));
            for step in 1..=2 {
                assert_eq!(steps[step]["prompt_length/mean"], separate[step]["prompt_length/mean"]);
            }
        }
    }
    assert_eq!(sandbox.run(&command).stdout.matches("already finished").count(), 8);
    assert_eq!(sandbox.read("all/summary.csv"), summary);
}

#[test]
fn every_variant_is_checked_before_the_first_runs() {
    let sandbox = Sandbox::new();
    for (vary, fragment) in [
        ("advantage=gae,grpa", "did you mean `grpo`"),
        ("actor.lr=1e-5,fast", "actor.lr=fast"),
        ("data.batch_size=4,1000", "fewer than one batch"),
        ("actor.lr=1,1", "repeated"),
        ("reference.path=a,b", "the same settings"),
    ] {
        sandbox.run_expecting_error(&format!("ablate {ONLINE} --vary {vary} --out all"), &[fragment]);
        assert!(!sandbox.path("all").exists());
    }
}

#[test]
fn an_ablation_continues_after_a_failed_variant_or_an_interruption() {
    let sandbox = Sandbox::new();
    // `grpo_passk` rejects a group of one response only when the first step runs, so the up-front check passes.
    sandbox.run_expecting_error(
        &format!("ablate {ONLINE} rollout.n=1 --vary advantage=grpo_passk,gae --out failed"),
        &["1 of 2 runs failed", "too small"],
    );
    let summary = sandbox.read("failed/summary.csv");
    assert!(summary.contains("grpo_passk,,,,0,1,\n"), "{summary}");
    assert!(summary.ends_with(",1,0,critic/score/mean\n"), "{summary}");

    let command = format!("ablate {ONLINE} --vary kl=none,abs --out stopped");
    sandbox.run(&command);
    std::fs::rename(sandbox.path("stopped/kl=abs/seed-0/model"), sandbox.path("finished")).unwrap();
    sandbox.edit_json("stopped/kl=abs/seed-0/run.json", |manifest| manifest["finished"] = ().into());
    assert_eq!(sandbox.run(&command).stdout.matches("already finished").count(), 1);
    assert!(sandbox.has_same_weights("stopped/kl=abs/seed-0/model", "finished"));
    assert!(!sandbox.has_same_weights("stopped/kl=none/seed-0/model", "finished"));
}
