"""Runs commands under a deadline, and stores their output and measurements."""

import argparse
import json
import os
import re
import signal
import site
import subprocess
import sys
import tarfile
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent.parent

StepMetrics = dict[str, float]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class OutOfTime(Failed):
    pass


def require(condition: bool, message: str) -> None:
    if not condition:
        raise Failed(message)


def json_lines(path: Path) -> list[StepMetrics]:
    """Returns the complete JSON lines of a file, or an empty list if the file does not exist."""
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def error_excerpt(log: str) -> str:
    """Returns the lines of a log that mention an error, followed by its last few lines."""
    lines = log.splitlines()
    faults = [line for line in lines[:-8] if re.search(r"WRONG|differs|fails|error|panicked", line, re.IGNORECASE)]
    return "\n".join(line[:300] for line in faults[:40] + lines[-8:])


class Harness:
    """The state that the parts share: options, working folders, the current deadline and the results so far."""

    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.cpu: bool = arguments.cpu
        self.small: bool = arguments.small or arguments.cpu
        self.out: Path = arguments.out.resolve()
        self.work = work
        self.logs = work / "logs"
        self.logs.mkdir()
        self.device = "cpu" if self.cpu else "cuda"
        self.gsm8k: Path | None = arguments.gsm8k and arguments.gsm8k.resolve()
        self.kernels: Path | None = None
        # Settings for every run. Any workaround that turns out to be needed is added here.
        self.settings: list[str] = list(arguments.settings)
        # The operations whose kernels give wrong results, crash or hang.
        self.faulty_kernels: set[str] = set()
        for setting in arguments.settings:
            if setting.startswith("gpu.use_reference="):
                self.faulty_kernels.update(re.findall(r"\w+", setting.partition("=")[2]))
        self.results: dict[str, dict[str, object]] = {}
        self.part = ""
        self.deadline = 0.0
        self.toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        self.env = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            # cuDNN's attention would make the peer build a new plan for each key length.
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
            "PATH": f"{os.environ['PATH']}:{self.toolkit}/bin",
        }

        # PyTorch bundles cuBLAS and NCCL, which a toolkit may lack.
        folders = [path for root in site.getsitepackages() for path in sorted(Path(root).glob("nvidia/*/lib"))]
        folders += [self.toolkit / "lib64", self.toolkit / "lib"]
        if self.cpu and (stub := next(self.toolkit.glob("lib*/stubs/libcuda.so"), None)):
            (work / "libcuda.so.1").symlink_to(stub)
            folders.append(work)
        self.libraries = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders)]))

    def record(self, **figures: object) -> None:
        """Adds to the current part's results. Both output files are replaced atomically, so they are always valid."""
        self.results.setdefault(self.part, {}).update(figures)
        partial = self.out / "partial"
        partial.write_text(json.dumps(self.results, indent=2) + "\n")
        partial.replace(self.out / "results.json")
        with tarfile.open(partial, "w:gz") as archive:
            archive.add(self.logs, "logs")
        partial.replace(self.out / "logs.tar.gz")

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def run(self, name: str, *command: str | Path) -> str:
        """Runs a command and returns its output. At the part's deadline, it is killed together with its children."""
        limit = self.deadline - time.monotonic()
        if limit < 1:
            raise OutOfTime(f"no time was left for {name}")
        env = self.env if command[0] == sys.executable else self.env | {"LD_LIBRARY_PATH": self.libraries}
        with self.log(name).open("w") as file:
            process = subprocess.Popen(command, cwd=BUNDLE, env=env, stdout=file, stderr=file, start_new_session=True)
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            raise OutOfTime(f"{name} took over {limit:.0f} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        text = self.log(name).read_text(errors="replace")
        require(status == 0, f"{name} ended with status {status}:\n{error_excerpt(text)}")
        return text

    def doctor_command(self, *arguments: str | Path, timeout: int = 40) -> list[str | Path]:
        """Returns a `rlhf doctor` command, which survives a kernel that crashes or hangs for `timeout` seconds."""
        command: list[str | Path] = [BUNDLE / "rlhf", "doctor", "--device", self.device, "--timeout", str(timeout)]
        if self.kernels:
            command += ["--kernels", self.kernels]
        if self.faulty_kernels:
            command += ["--skip", ",".join(sorted(self.faulty_kernels))]
        return [*command, *arguments]

    def steps(self, name: str) -> list[StepMetrics]:
        """Returns the metrics of the steps that the run `name` has completed."""
        return json_lines(self.work / name / "metrics.jsonl")

    def train(self, name: str, settings: str) -> list[StepMetrics]:
        """Runs a training. A failure is retried without CUDA graphs, and if that works, later runs disable them too."""
        try:
            self.train_once(name, settings)
        except Failed as first:
            if isinstance(first, OutOfTime) or self.cpu or "gpu.graphs=false" in self.settings:
                raise
            self.record(**{f"{name}_with_graphs": str(first)})
            if (self.work / name).exists():
                (self.work / name).rename(self.work / f"{name}-with-graphs")
            self.train_once(name, f"{settings} gpu.graphs=false", log=f"{name}-without-graphs")
            self.settings.append("gpu.graphs=false")
        return self.steps(name)

    def train_once(self, name: str, settings: str, log: str | None = None) -> None:
        common = [f"device={self.device}", "gpu.self_check=off", "checkpoint.at_end=false", *self.settings]
        if self.faulty_kernels:
            common.append(f"gpu.use_reference=[{','.join(sorted(self.faulty_kernels))}]")
        if self.kernels:
            common.append(f"gpu.kernels={self.kernels}")
        try:
            self.run(log or name, BUNDLE / "rlhf", "train", *common, *settings.split(), "--out", self.work / name)
        finally:
            lines = "".join(json.dumps(step) + "\n" for step in self.steps(name))
            (self.logs / f"{log or name}.jsonl").write_text(lines)
