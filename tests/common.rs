//! Helpers that both test binaries use to read the test data, and to run the real `rlhf` in a temporary folder.

#![allow(dead_code)]

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use rlhf_host::{Instance, PluginSpec, Registry};
use serde_json::Value;

/// Returns the absolute form of a path that is relative to the repository's root.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))).unwrap()
}

/// Loads a safetensors file.
pub fn tensors(path: &Path) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Returns the Euclidean distance between two tensors, computed in float64.
pub fn distance(a: &Tensor, b: &Tensor) -> f64 {
    let difference = a.to_dtype(DType::F64).unwrap() - b.to_dtype(DType::F64).unwrap();
    norm(&difference.unwrap())
}

/// Returns a tensor's Euclidean norm, computed in float64.
pub fn norm(tensor: &Tensor) -> f64 {
    tensor.to_dtype(DType::F64).unwrap().sqr().unwrap().sum_all().unwrap().to_scalar::<f64>().unwrap().sqrt()
}

/// Creates a built-in plugin from a spec such as `gae:lam=0.9`.
pub fn plugin(spec: &str) -> Instance {
    let spec: PluginSpec = spec.parse().unwrap();
    let descriptor = Registry::search(&[]).unwrap().find(&spec, None).unwrap();
    Instance::create(&descriptor, &spec.params).unwrap()
}

/// The launchers of MPICH and Open MPI, in that order, as Debian names them.
pub const LAUNCHERS: [&str; 2] = ["mpirun.mpich", "mpirun.openmpi"];

/// These variables let Open MPI run as root, and with more ranks than cores.
pub const OPEN_MPI_CONTAINER_ENV: [(&str, &str); 3] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
];

/// Returns the path of a program in the Python environment that `.ci/run` and `.ci/full` install.
pub fn python_tool(name: &str) -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or(std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    cache.join("rlhf-tools/bin").join(name)
}

/// Returns a command for the Python that has PyTorch, transformers, TRL and verl. Only `.ci/full` installs those, so a
/// test that uses this must have a name that starts with `slow_`.
pub fn torch_python() -> Command {
    Command::new(repository("benches/peers/run"))
}

/// Returns this process's `PATH`, with the folder of the `rlhf` under test in front.
pub fn path_with_rlhf() -> String {
    let folder = Path::new(env!("CARGO_BIN_EXE_rlhf")).with_file_name("");
    format!("{}:{}", folder.display(), std::env::var("PATH").unwrap())
}

/// A temporary working directory for `rlhf`. In it, `models`, `inputs` and a few other names link to the test data.
pub struct Sandbox {
    folder: tempfile::TempDir,
    binary: PathBuf,
    /// The root folder of the reference data.
    pub reference: PathBuf,
    /// Environment variables for every command. A later entry overrides an earlier one of the same name.
    pub env: Vec<(&'static str, String)>,
}

/// What a successful command printed.
pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self::with_reference(&repository("tests/data/reference"))
    }

    pub fn with_reference(reference: &Path) -> Self {
        let binary = env!("CARGO_BIN_EXE_rlhf").into();
        let folder = tempfile::tempdir().unwrap();
        let env = vec![("HF_HUB_OFFLINE", "1".into())];
        let sandbox = Self { folder, binary, reference: reference.into(), env };
        let data = repository("tests/data");
        for (root, name) in [
            (reference, "models"),
            (reference, "ppo_step"),
            (reference, "objectives"),
            (&data, "inputs"),
            (&data, "classifiers"),
            (&data, "v1"),
        ] {
            std::os::unix::fs::symlink(root.join(name), sandbox.path(name)).unwrap();
        }
        sandbox
    }

    /// Makes the sandbox run the CUDA build on the GPU emulator. `scripts/cuda check` builds both.
    pub fn on_emulated_gpu(mut self) -> Self {
        let folder = self.emulator_folder().display().to_string();
        let library = self.emulator_folder().join("libemulator.so").display().to_string();
        assert!(Path::new(&library).exists(), "run this test through `scripts/cuda check`");
        self.binary = self.emulator_folder().with_file_name("rlhf");
        let scratch = self.path("").display().to_string();
        let trace = self.path("trace").display().to_string();
        self.env.extend([
            ("LD_LIBRARY_PATH", folder),
            ("LD_PRELOAD", library.clone()),
            ("NVTX_INJECTION64_PATH", library),
            ("TMPDIR", scratch),
            ("EMULATED_TRACE", trace),
        ]);
        self
    }

    pub fn emulator_folder(&self) -> PathBuf {
        self.binary.ancestors().nth(2).unwrap().join("cuda/emulator")
    }

    /// Runs users' Python code in an environment that has NumPy, which Python plugins need.
    pub fn with_numpy(mut self) -> Self {
        self.env.push(("RLHF_PYTHON", python_tool("python").display().to_string()));
        self
    }

    /// Chooses the MPI launcher that `--ranks` starts.
    pub fn with_launcher(mut self, launcher: &str) -> Self {
        self.env.push(("RLHF_MPIRUN", launcher.into()));
        self
    }

    /// Returns a command that runs `launcher` in the sandbox, for tests that start the ranks themselves.
    pub fn mpirun(&self, launcher: &str) -> Command {
        let mut command = Command::new(launcher);
        command.current_dir(self.folder.path()).envs(self.env.iter().cloned()).envs(OPEN_MPI_CONTAINER_ENV);
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Concatenates every file in and below a folder. Bytes that are not UTF-8 are replaced.
    pub fn read_all_files(&self, folder: &str) -> String {
        let mut text = String::new();
        for entry in self.path(folder).read_dir().unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                text += &self.read_all_files(path.to_str().unwrap());
            } else {
                text += &String::from_utf8_lossy(&std::fs::read(path).unwrap());
            }
        }
        text
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// Writes a JSON Lines file.
    pub fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
    }

    /// Copies the tiny model `models/MODEL` to the folder `name`, where a test may change it.
    pub fn copy_model(&self, model: &str, name: &str) {
        for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            self.write(&format!("{name}/{file}"), std::fs::read(self.path(&format!("models/{model}/{file}"))).unwrap());
        }
    }

    pub fn edit_json(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut json = read_json(&self.path(name));
        change(&mut json);
        self.write(name, json.to_string());
    }

    pub fn edit_weights(&self, model: &str, change: impl FnOnce(&mut HashMap<String, Tensor>)) {
        let mut weights = self.weights(model);
        change(&mut weights);
        candle_core::safetensors::save(&weights, self.path(model).join("model.safetensors")).unwrap();
    }

    pub fn weights(&self, model: &str) -> HashMap<String, Tensor> {
        tensors(&self.path(model).join("model.safetensors"))
    }

    /// Returns whether two model folders hold bit-identical weights.
    pub fn has_same_weights(&self, a: &str, b: &str) -> bool {
        let [a, b] = [a, b].map(|model| std::fs::read(self.path(model).join("model.safetensors")).unwrap());
        a == b
    }

    /// Asserts that the model in the folder `got` has the weights `want`. As the reference data requires, each tensor's
    /// error may be at most 0.1% of its distance from the model in the folder `start`.
    #[track_caller]
    pub fn assert_same_update(&self, got: &str, want: &HashMap<String, Tensor>, start: &str) {
        let weights = self.weights(got);
        let start = self.weights(start);
        assert_eq!(weights.len(), want.len());
        for (name, want) in want {
            let moved = start.get(name).map_or(norm(want), |start| distance(want, start));
            let error = distance(&weights[name], want);
            assert!(error <= 1e-3 * moved, "{got}: {name} is off by {error}, and moved by {moved}");
        }
    }

    /// Returns a command that runs `rlhf` in the sandbox. `arguments` is split at whitespace, with no quoting.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.binary);
        if let Some(runner) = std::env::var_os("RLHF_TEST_RUNNER") {
            command = Command::new(runner);
            command.arg(&self.binary);
        }
        command.current_dir(self.folder.path()).args(arguments.split_whitespace());
        command.env_remove("RLHF_PLUGIN_PATH").envs(self.env.iter().cloned());
        command
    }

    /// Like [`Self::command`], but under `env` with one of its options. Tests of SIGHUP need this, because they may
    /// themselves be run under `nohup`.
    pub fn command_under_env(&self, option: &str, arguments: &str) -> Command {
        let rlhf = self.command(arguments);
        let mut command = Command::new("env");
        command.current_dir(self.folder.path()).envs(self.env.iter().cloned());
        command.arg(option).arg(rlhf.get_program()).args(rlhf.get_args());
        command
    }

    /// Runs `rlhf`, and asserts that it succeeds.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> Output {
        succeed(&mut self.command(arguments))
    }

    /// Runs `rlhf`, and asserts that it exits with an error, not a crash, and prints each of `fragments`. Returns its
    /// standard output followed by its standard error.
    #[track_caller]
    pub fn run_expecting_error(&self, arguments: &str, fragments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        let text = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap()).concat();
        assert_eq!(output.status.code(), Some(1), "rlhf {arguments}\n{text}");
        for word in fragments.iter() {
            assert!(text.contains(word), "rlhf {arguments}\nlacks `{word}` in:\n{text}");
        }
        text
    }

    /// Runs `rlhf train` into the folder `out`, and returns the metrics of each step.
    #[track_caller]
    pub fn train(&self, out: &str, arguments: &str) -> Vec<Value> {
        self.run(&format!("train --out {out} {arguments}"));
        self.metrics(out)
    }

    /// Returns the lines of a run's `metrics.jsonl`. If the run validates before training, the first is step 0.
    pub fn metrics(&self, out: &str) -> Vec<Value> {
        json_lines(&self.read(&format!("{out}/metrics.jsonl")))
    }

    /// Returns the step and the message of each event of one kind that a run logged.
    pub fn events(&self, out: &str, kind: &str) -> Vec<(u64, String)> {
        let events =
            json_lines(&self.read(&format!("{out}/events.jsonl"))).into_iter().filter(|event| event["kind"] == kind);
        events.map(|event| (event["step"].as_u64().unwrap(), event["message"].as_str().unwrap().into())).collect()
    }

    /// Returns the rows of a dataset, as `rlhf data show --json` prints them.
    #[track_caller]
    pub fn data_show_json(&self, file: &str) -> Vec<Value> {
        json_lines(&self.run(&format!("data show --json {file}")).stdout)
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns one metric's value at each step.
#[track_caller]
pub fn column(steps: &[Value], name: &str) -> Vec<f64> {
    steps.iter().map(|step| number(step, name)).collect()
}

/// Runs a command, asserts that it succeeds, and returns what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    Output { stdout, stderr }
}

/// Returns the numeric field `name` of a JSON object.
#[track_caller]
pub fn number(metrics: &Value, name: &str) -> f64 {
    metrics[name].as_f64().unwrap_or_else(|| panic!("no number `{name}` in {metrics}"))
}
