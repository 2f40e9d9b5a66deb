//! Tests of the experiment trackers, the HTML report and the terminal's output.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::common::{Sandbox, python_tool, repository, succeed};
use crate::{OFFLINE, ONLINE, VAL};

const HOSTILE: &str = "</p></svg><script>document.title='run'</script><img src=x>\u{1b}[2J";

fn names_in(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    sandbox.path(folder).read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Trains with HTML and terminal escapes in a prompt, a data source and a setting. Returns all that the run printed.
fn train_hostile(sandbox: &Sandbox, out: &str) -> String {
    sandbox.write_rows("val.jsonl", [json!({"prompt": HOSTILE, "data_source": HOSTILE})]);
    sandbox.write("mine.yaml", json!({"data": {"template_args": {"x": HOSTILE}}}).to_string());
    let output = sandbox.run(&format!(
        "train mine.yaml --out {out} {ONLINE} data.val_files=val.jsonl val.every=1 val.show=1 actor.epochs=2 \
         guard.target_kl=1e-4 actor.lr=1 guard.rollback=true"
    ));
    output.stdout + &output.stderr
}

#[test]
#[ignore = "needs Python with wandb, tensorboard and swanlab"]
fn slow_each_trackers_own_client_reads_a_resumed_run_back() {
    let mut sandbox = Sandbox::new();
    sandbox.env.extend([("WANDB_MODE", "offline".into()), ("WANDB_ENTITY", "team".into())]);
    let train = format!(
        "train --out run {ONLINE} {VAL} val.every=5 trainer.logger=[wandb,tensorboard,swanlab] \
         trainer.project_name=mine"
    );
    sandbox.run(&format!("{train} trainer.steps=10"));
    let stderr = sandbox.run(&format!("{train} trainer.steps=30")).stderr;
    let convert = stderr.lines().find_map(|line| line.split_once("upload the run: swanlab ")).unwrap().1;
    let mut python = Command::new(python_tool("python"));
    python
        .current_dir(sandbox.path(""))
        .envs(sandbox.env.clone())
        .env("HOME", sandbox.path(""))
        .env("WANDB_ERROR_REPORTING", "false");
    let output = succeed(python.arg(repository("tests/python/check_trackers.py")).args(convert.split(' ')));
    assert_eq!(output.stdout.matches("agrees").count(), 3, "{}", output.stdout);
}

#[test]
fn wandb_is_synced_live_only_with_credentials_and_never_stops_a_run() {
    let mut sandbox = Sandbox::new();
    sandbox.write("bin/wandb", "#!/bin/sh\necho \"$@\" > called.partial; /bin/mv called.partial called; exit 1");
    std::fs::set_permissions(sandbox.path("bin/wandb"), std::fs::Permissions::from_mode(0o755)).unwrap();
    let home = sandbox.path("").display().to_string();
    sandbox.env.extend([
        ("PATH", format!("{home}/bin")),
        ("HOME", home),
        ("WANDB_API_KEY", String::new()),
        ("WANDB_MODE", "online".into()),
    ]);
    let train =
        |sandbox: &Sandbox, out: &str| sandbox.run(&format!("train --out {out} {OFFLINE} trainer.logger=wandb"));

    let output = train(&sandbox, "offline");
    let folder = format!("offline/wandb/{}", names_in(&sandbox, "offline/wandb")[0]);
    assert!(output.stderr.contains(&format!("Upload it with: wandb sync {folder}")));
    assert!(!output.stdout.contains("step 1"));
    sandbox.env.extend([("WANDB_API_KEY", "key".into()), ("WANDB_MODE", "disabled".into())]);
    train(&sandbox, "disabled");
    assert!(!sandbox.path("disabled/wandb").exists());
    assert!(!sandbox.path("called").exists());

    sandbox.env.push(("WANDB_MODE", "online".into()));
    assert!(train(&sandbox, "live").stderr.contains("being synced"));
    while !sandbox.path("called").exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert!(sandbox.read("called").starts_with("beta sync --live live/wandb/offline-run-"));

    sandbox.write("blocked/wandb", "a file where its folder would be");
    assert!(train(&sandbox, "blocked").stderr.contains("the W&B tracker failed"));
    assert!(sandbox.has_same_weights("blocked/model", "live/model"));
    sandbox.run_expecting_error(&format!("train {OFFLINE} trainer.logger=wanb"), &["did you mean `wandb`"]);
}

#[test]
fn a_report_shows_the_run_and_escapes_its_text() {
    let sandbox = Sandbox::new();
    let printed = train_hostile(&sandbox, "run");
    let page = sandbox.read("run/report.html");
    assert!(printed.contains("<script>"));
    assert!(!printed.contains('\u{1b}'));
    assert!(page.contains("&lt;script&gt;"));
    assert!(!page.contains("<script"));
    assert!(!page.contains("<img"));
    assert!(!page.contains("http:"));
    for part in [
        "finished",
        "Reward",
        "target 1e-4",
        "Entropy",
        "explained variance",
        "update_actor",
        "mark rollback",
        "step 2 · score",
        "vanilla",
    ] {
        assert!(page.contains(part), "the report lacks {part}");
    }

    sandbox.train("other", OFFLINE);
    sandbox.run("report run other --out both.html");
    let both = sandbox.read("both.html");
    let (_, table) = both.split_once("Settings that differ").unwrap();
    assert!(table.contains("<th>actor.lr</th><td>1.0</td><td>0.01</td>"), "{table}");
    sandbox.run_expecting_error("report run models --out both.html", &["models has no metrics.jsonl"]);
    sandbox.run_expecting_error(&format!("train --out failed {ONLINE} actor.lr=1e39"), &["not finite"]);
    assert!(sandbox.read("failed/report.html").contains("state failed"));
}

#[test]
fn an_ablations_report_has_bands_over_seeds_and_its_csv_escapes_formulas() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("ablate {ONLINE} --vary data.template_args.x==SUM(1),-1 --seeds 2 --out all"));
    assert!(sandbox.read("all/summary.csv").contains("\n'=SUM(1),"));
    assert!(sandbox.read("all/summary.csv").contains("\n-1,"));
    let page = sandbox.read("all/report.html");
    assert!(page.contains("<polygon"));
    assert!(page.contains("the mean of 2 seeds"));
    assert!(page.contains("Settings that differ"));
}

/// Older releases reported rows without a data source twice: under their file's name, and pooled as `unknown`.
#[test]
fn the_pooled_duplicates_in_an_older_runs_metrics_are_dropped() {
    let stored = json!({
        "val-core/a/acc/mean@1": 0.5,
        "val-core/unknown/acc/mean@1": 0.5,
        "val-aux/unknown/files": 1,
    });
    let metrics: rlhf_track::Metrics = serde_json::from_value(stored).unwrap();
    assert_eq!(json!(metrics), json!({"val-core/a/acc/mean@1": 0.5}));
}

#[test]
fn a_report_of_100_000_steps_stays_small_and_keeps_its_spike() {
    let sandbox = Sandbox::new();
    let step = |step: u32| {
        json!({
            "step": step,
            "critic/score/mean": if step == 77_777 { 900.0 } else { f64::from(step).sin() },
        })
    };
    sandbox.write_rows("run/metrics.jsonl", (1..=100_000).map(step));
    sandbox.run("report run --out long.html");
    let page = sandbox.read("long.html");
    assert!(page.len() < 30_000, "{}", page.len());
    assert!(page.contains(">800</text>"), "{}", page.len());
    assert!(page.contains(">100k</text>"), "{}", page.len());
}

#[test]
#[ignore = "needs Chromium"]
fn slow_in_a_browser_the_report_fits_narrow_and_wide_windows_and_runs_no_script() {
    let sandbox = Sandbox::new();
    train_hostile(&sandbox, "run");
    // The report's content security policy allows no script, so a page around it does the measuring.
    let probe = "<iframe src=run/report.html width=360></iframe><iframe src=run/report.html width=1400></iframe><script>
        onload = () => document.body.textContent = JSON.stringify([frames[0], frames[1]].map(({document: page}) => [
            page.title,
            page.documentElement.scrollWidth <= page.documentElement.clientWidth,
            page.querySelectorAll('script, img').length,
            page.body.innerText.includes('<img src=x>'),
            [...page.querySelectorAll('svg')].filter(chart => chart.getBBox().width > 300 && chart.clientHeight > 100).length > 8,
        ]))</script>";
    sandbox.write("probe.html", probe);
    let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking \
        --disable-sync --disable-component-update --allow-file-access-from-files --user-data-dir=profile --dump-dom";
    let mut chromium = Command::new("chromium");
    let page =
        succeed(chromium.current_dir(sandbox.path("")).args(flags.split_whitespace()).arg(sandbox.path("probe.html")))
            .stdout;
    assert_eq!(page.matches(r#"["run · rlhf",true,0,true,true]"#).count(), 2, "{page}");
}

#[test]
fn names_in_the_settings_override_wandbs_environment_variables() {
    let mut sandbox = Sandbox::new();
    sandbox.env.extend(
        [("WANDB_PROJECT", "shell-project"), ("WANDB_NAME", "shell-name"), ("WANDB_MODE", "offline")]
            .map(|(name, value)| (name, value.into())),
    );
    for (out, names, is_from_shell) in
        [("a", "", true), ("b", "trainer.project_name=p trainer.experiment_name=e", false)]
    {
        sandbox.train(out, &format!("{ONLINE} trainer.logger=[wandb] {names}"));
        let written = sandbox.read_all_files(&format!("{out}/wandb"));
        for name in ["shell-project", "shell-name"] {
            assert_eq!(written.contains(name), is_from_shell, "{name}");
        }
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_command_but_loses_no_run() {
    let sandbox = Sandbox::new();
    for command in [
        "--help",
        "settings",
        "plugin list --json",
        &format!("train --out run {ONLINE}"),
        &format!("eval run {VAL} --json"),
    ] {
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let output = sandbox.command(command).stdout(full).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{command}: {message}");
        assert!(message.contains("cannot write to standard output"), "{command}: {message}");
    }
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(sandbox.command("settings").stdout(writer).status().unwrap().success());
}

#[test]
fn help_has_examples_and_each_shell_has_completions() {
    let sandbox = Sandbox::new();
    for command in ["", "train", "rollout", "eval", "ablate", "plan", "report"] {
        assert!(sandbox.run(&format!("{command} --help")).stdout.contains(&format!("\n  rlhf {command}")), "{command}");
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(sandbox.run(&format!("completions {shell}")).stdout.contains("dry-run"));
    }
}
