//! Tests of the archive and the wheel that `scripts/package` writes, installed as users install them.

use std::path::Path;
use std::process::Command;

use crate::ONLINE;
use crate::common::{Sandbox, read_json, repository, succeed, torch_python};

#[test]
#[ignore = "needs tar and Python with TRL, and builds the release"]
fn slow_serial_the_archive_and_the_wheel_train() {
    let sandbox = Sandbox::new();
    let mut package = Command::new(repository("scripts/package"));
    // Some build scripts watch the variables that cargo sets for a test, so inheriting those would cause a rebuild.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            package.env_remove(name);
        }
    }
    let archive = succeed(package.arg(sandbox.path("out"))).stdout;
    the_archive_trains_from_anywhere_with_its_own_plugin_libraries(&sandbox, &archive);
    let mut files = sandbox.path("out").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let wheel = files.find(|file| file.extension().is_some_and(|extension| extension == "whl")).unwrap();
    the_wheel_works_from_a_notebook_in_a_new_environment(&sandbox, &wheel);
    the_wheel_reproduces_trls_first_update(&sandbox, &wheel);
}

fn the_archive_trains_from_anywhere_with_its_own_plugin_libraries(sandbox: &Sandbox, archive: &str) {
    succeed(Command::new("tar").current_dir(sandbox.path("out")).args([
        "-xzf",
        archive.trim(),
        "--strip-components=1",
    ]));
    let mut train = Command::new(sandbox.path("out/bin/rlhf"));
    succeed(
        train
            .current_dir(sandbox.path(""))
            .args(format!("train --out run {ONLINE} --plugin gae --plugin low_var_kl").split_whitespace()),
    );
    let plugins = read_json(&sandbox.path("run/plugins.json"));
    for plugin in plugins["plugins"].as_array().unwrap() {
        assert!(plugin["origin"].as_str().unwrap().contains("out/lib/rlhf/"), "{plugin}");
    }
    for file in ["include/rlhf.h", "LICENSE-MIT", "LICENSE-APACHE", "examples/sentiment.yaml"] {
        assert!(sandbox.path("out").join(file).is_file(), "{file}");
    }
    succeed(Command::new("make").current_dir(sandbox.path("out/examples/c-plugin")));
}

fn the_wheel_works_from_a_notebook_in_a_new_environment(sandbox: &Sandbox, wheel: &Path) {
    succeed(Command::new("python3").args(["-m", "venv"]).arg(sandbox.path("env")));
    succeed(Command::new(sandbox.path("env/bin/pip")).arg("install").arg(wheel));
    let mut python = Command::new(sandbox.path("env/bin/python"));
    python.current_dir(sandbox.path("")).env("PATH", "/nowhere").arg(repository("tests/python/from_a_notebook.py"));
    let printed = succeed(python.args(["models/llama", "notebook"])).stdout;
    assert!(printed.contains("step 3/3"), "{printed}");
    assert!(printed.ends_with("all is well\n"), "{printed}");
}

fn the_wheel_reproduces_trls_first_update(sandbox: &Sandbox, wheel: &Path) {
    succeed(
        torch_python().args(["-m", "pip", "install", "--no-deps", "--prefix"]).arg(sandbox.path("beside")).arg(wheel),
    );
    let packages = sandbox.path("beside/lib/python3.12/site-packages");
    let script = repository("tests/python/beside_trl.py");
    let printed = succeed(torch_python().current_dir(sandbox.path("")).env("PYTHONPATH", packages).arg(script)).stdout;
    println!("{printed}");
    assert_eq!(printed.lines().filter(|line| line.contains("agrees within")).count(), 3);
}
