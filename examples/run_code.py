"""A reward that runs the response's Python against the tests in its ground truth, as `assert add(1, 2) == 3`.

The model's code runs with your rights. The limits here stop accidents, not attacks: train in a container.
"""

import re
import resource
import secrets
import subprocess
import sys
import tempfile
from typing import Any

SECONDS = 5


def limit() -> None:
    for kind, most in [(resource.RLIMIT_AS, 1 << 30), (resource.RLIMIT_FSIZE, 1 << 20)]:
        resource.setrlimit(kind, (most, most))


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    blocks = re.findall(r"```(?:python)?\n(.*?)```", solution_str, re.DOTALL)
    # The exit status would pay for a response that only exits.
    proof = secrets.token_hex()
    program = f"{blocks[-1] if blocks else solution_str}\n{ground_truth}\nprint({proof!r})".encode()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        try:
            streams: dict[str, Any] = {"input": program, "stdout": output, "stderr": subprocess.DEVNULL}
            subprocess.run(
                [sys.executable, "-I", "-"], cwd=folder, env={}, timeout=SECONDS, preexec_fn=limit, **streams
            )
        except subprocess.TimeoutExpired:
            return 0.0
        output.seek(0)
        return float(proof.encode() in output.read())
