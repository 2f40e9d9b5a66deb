"""Runs commands against a clock, and keeps all that they print and measure."""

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

HERE = Path(__file__).resolve().parent.parent

Step = dict[str, float]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class OutOfTime(Failed):
    pass


def require(holds: bool, message: str) -> None:
    if not holds:
        raise Failed(message)


def json_lines(path: Path) -> list[Step]:
    """Those that are whole, of a file that may be missing."""
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def complaints(log: str) -> str:
    """Every line that tells of a fault, wherever it is, and the last few."""
    lines = log.splitlines()
    faults = [line for line in lines[:-8] if re.search(r"WRONG|differs|fails|error|panicked", line, re.IGNORECASE)]
    return "\n".join(line[:300] for line in faults[:40] + lines[-8:])


class Machine:
    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.cpu: bool = arguments.cpu
        self.small: bool = arguments.small or arguments.cpu
        self.out: Path = arguments.out.resolve()
        self.work, self.logs = work, work / "logs"
        self.logs.mkdir()
        self.device = "cpu" if self.cpu else "cuda"
        self.gsm8k: Path | None = arguments.gsm8k and arguments.gsm8k.resolve()
        self.kernels: Path | None = None
        # Of every run. Parts add to them what they have found to be needed.
        self.settings: list[str] = list(arguments.settings)
        # The operations whose kernels are wrong, crash or hang.
        self.wrong: set[str] = set()
        for setting in arguments.settings:
            if setting.startswith("gpu.use_reference="):
                self.wrong.update(re.findall(r"\w+", setting.partition("=")[2]))
        self.results: dict[str, dict[str, object]] = {}
        self.part, self.deadline = "", 0.0
        self.toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        self.env = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            # cuDNN's attention would have the peer build a plan for each length of keys.
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
            "PATH": f"{os.environ['PATH']}:{self.toolkit}/bin",
        }

        # PyTorch brings cuBLAS and NCCL, which a toolkit may lack.
        folders = [path for root in site.getsitepackages() for path in sorted(Path(root).glob("nvidia/*/lib"))]
        folders += [self.toolkit / "lib64", self.toolkit / "lib"]
        if self.cpu and (stub := next(self.toolkit.glob("lib*/stubs/libcuda.so"), None)):
            (work / "libcuda.so.1").symlink_to(stub)
            folders.append(work)
        self.libraries = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders)]))

    def record(self, **figures: object) -> None:
        """Adds to the current part's results. Both files are whole at every moment."""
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
        """Gives all that the command printed. It ends with the part's time, children and all."""
        limit = self.deadline - time.monotonic()
        if limit < 1:
            raise OutOfTime(f"no time was left for {name}")
        env = self.env if command[0] == sys.executable else self.env | {"LD_LIBRARY_PATH": self.libraries}
        with self.log(name).open("w") as file:
            process = subprocess.Popen(command, cwd=HERE, env=env, stdout=file, stderr=file, start_new_session=True)
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            raise OutOfTime(f"{name} took over {limit:.0f} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        text = self.log(name).read_text(errors="replace")
        require(status == 0, f"{name} ended with status {status}:\n{complaints(text)}")
        return text

    def doctor(self, *arguments: str | Path, timeout: int = 40) -> list[str | Path]:
        """The doctor goes on past a kernel that crashes, or that hangs for `timeout` seconds."""
        command: list[str | Path] = [HERE / "rlhf", "doctor", "--device", self.device, "--timeout", str(timeout)]
        command += ["--kernels", self.kernels] if self.kernels else []
        command += ["--skip", ",".join(sorted(self.wrong))] if self.wrong else []
        return [*command, *arguments]

    def steps(self, name: str) -> list[Step]:
        """As far as that run got."""
        return json_lines(self.work / name / "metrics.jsonl")

    def train(self, name: str, settings: str) -> list[Step]:
        """A run that fails is tried again without graphs. If that mends it, later runs do without them too."""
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
        common += [f"gpu.use_reference=[{','.join(sorted(self.wrong))}]"] if self.wrong else []
        common += [f"gpu.kernels={self.kernels}"] if self.kernels else []
        try:
            self.run(log or name, HERE / "rlhf", "train", *common, *settings.split(), "--out", self.work / name)
        finally:
            lines = "".join(json.dumps(step) + "\n" for step in self.steps(name))
            (self.logs / f"{log or name}.jsonl").write_text(lines)
