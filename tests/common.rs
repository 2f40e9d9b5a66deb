//! What both test binaries use: the data, and the real `rlhf` run in a folder of its own.

#![allow(dead_code)]

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use rlhf_host::{Instance, Registry, Spec};
use serde_json::Value;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))).unwrap()
}

pub fn tensors(path: &Path) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// In the Euclidean norm.
pub fn distance(a: &Tensor, b: &Tensor) -> f64 {
    norm(&(a.to_dtype(DType::F64).unwrap() - b.to_dtype(DType::F64).unwrap()).unwrap())
}

pub fn norm(tensor: &Tensor) -> f64 {
    tensor.to_dtype(DType::F64).unwrap().sqr().unwrap().sum_all().unwrap().to_scalar::<f64>().unwrap().sqrt()
}

pub fn plugin(spec: &str) -> Instance {
    let spec: Spec = spec.parse().unwrap();
    Instance::create(&Registry::search(&[]).unwrap().find(&spec, None).unwrap(), &spec.params).unwrap()
}

/// MPICH's and Open MPI's, as Debian names them.
pub const LAUNCHERS: [&str; 2] = ["mpirun.mpich", "mpirun.openmpi"];

/// Lets Open MPI run in a small container.
pub const OPEN_MPI_LEAVE: [(&str, &str); 3] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
];

/// A program of the Python environment that `.ci/run` makes.
pub fn tool(name: &str) -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or(std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    cache.join("rlhf-tools/bin").join(name)
}

/// A temporary current folder, in which `models`, `inputs` and so on lead to the test data.
pub struct Sandbox {
    folder: tempfile::TempDir,
    binary: PathBuf,
    /// The set of reference data.
    pub reference: PathBuf,
    pub env: Vec<(&'static str, String)>,
}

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

    /// Runs the CUDA build on an emulated GPU, both as `scripts/cuda check` leaves them.
    pub fn on_emulated_gpu(mut self) -> Self {
        let [folder, library] = ["", "libemulator.so"].map(|name| self.emulator().join(name).display().to_string());
        assert!(Path::new(&library).exists(), "run this test through `scripts/cuda check`");
        self.binary = self.emulator().with_file_name("rlhf");
        let [scratch, trace] = ["", "trace"].map(|name| self.path(name).display().to_string());
        self.env.extend([
            ("LD_LIBRARY_PATH", folder),
            ("LD_PRELOAD", library.clone()),
            ("NVTX_INJECTION64_PATH", library),
        ]);
        self.env.extend([("TMPDIR", scratch), ("EMULATED_TRACE", trace)]);
        self
    }

    pub fn emulator(&self) -> PathBuf {
        self.binary.ancestors().nth(2).unwrap().join("cuda/emulator")
    }

    /// For `--ranks`.
    pub fn with_launcher(mut self, launcher: &str) -> Self {
        self.env.push(("RLHF_MPIRUN", launcher.into()));
        self
    }

    pub fn mpirun(&self, launcher: &str) -> Command {
        let mut command = Command::new(launcher);
        command.current_dir(self.folder.path()).envs(self.env.iter().cloned()).envs(OPEN_MPI_LEAVE);
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Of every file in and below a folder, as far as they are text.
    pub fn all_bytes(&self, folder: &str) -> String {
        let read = |entry: std::io::Result<std::fs::DirEntry>| match entry.unwrap().path() {
            inner if inner.is_dir() => self.all_bytes(inner.to_str().unwrap()),
            file => String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned(),
        };
        self.path(folder).read_dir().unwrap().map(read).collect()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
    }

    /// A copy of one of the tiny models, to be changed.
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

    /// Whether two model folders hold the same bytes of weights.
    pub fn same_bits(&self, a: &str, b: &str) -> bool {
        let [a, b] = [a, b].map(|model| std::fs::read(self.path(model).join("model.safetensors")).unwrap());
        a == b
    }

    /// The reference data's rule: each tensor is within 0.1% of how far it moved from `start`.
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

    /// `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let runner = std::env::var_os("RLHF_TEST_RUNNER");
        let mut command = Command::new(runner.as_deref().unwrap_or(self.binary.as_os_str()));
        command.args(runner.map(|_| &self.binary));
        command.current_dir(self.folder.path()).args(arguments.split_whitespace());
        command.env_remove("RLHF_PLUGIN_PATH").envs(self.env.iter().cloned());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Output {
        succeed(&mut self.command(arguments))
    }

    /// Requires a failure that is no crash, with all of `words` in what it printed.
    #[track_caller]
    pub fn refuse(&self, arguments: &str, words: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        let text = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap()).concat();
        assert_eq!(output.status.code(), Some(1), "rlhf {arguments}\n{text}");
        words.iter().for_each(|word| assert!(text.contains(word), "rlhf {arguments}\nlacks `{word}` in:\n{text}"));
        text
    }

    /// Trains into the folder `out`, and gives the lines of its metrics.
    #[track_caller]
    pub fn train(&self, out: &str, arguments: &str) -> Vec<Value> {
        self.run(&format!("train --out {out} {arguments}"));
        self.metrics(out)
    }

    pub fn metrics(&self, out: &str) -> Vec<Value> {
        json_lines(&self.read(&format!("{out}/metrics.jsonl")))
    }

    /// The step and message of each of a run's events of one kind.
    pub fn events(&self, out: &str, kind: &str) -> Vec<(u64, String)> {
        let events =
            json_lines(&self.read(&format!("{out}/events.jsonl"))).into_iter().filter(|event| event["kind"] == kind);
        events.map(|event| (event["step"].as_u64().unwrap(), event["message"].as_str().unwrap().into())).collect()
    }

    /// The rows of a data file, as `rlhf data show --json` prints them.
    #[track_caller]
    pub fn shown(&self, file: &str) -> Vec<Value> {
        json_lines(&self.run(&format!("data show --json {file}")).stdout)
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// One metric over the steps.
#[track_caller]
pub fn column(steps: &[Value], name: &str) -> Vec<f64> {
    steps.iter().map(|step| number(step, name)).collect()
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    Output { stdout, stderr }
}

#[track_caller]
pub fn number(metrics: &Value, name: &str) -> f64 {
    metrics[name].as_f64().unwrap_or_else(|| panic!("no number `{name}` in {metrics}"))
}
