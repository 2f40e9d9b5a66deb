"""A reward that runs the Python code in a response against the tests in its ground truth.

A ground truth looks like `assert add(1, 2) == 3`. The model's code runs with your permissions. The limits here stop
accidents but not attacks, so train in a container.
"""

import re
import resource
import secrets
import subprocess
import sys
import tempfile
from typing import Any

TIMEOUT_SECONDS = 5


def set_resource_limits() -> None:
    for kind, max_bytes in [(resource.RLIMIT_AS, 1 << 30), (resource.RLIMIT_FSIZE, 1 << 20)]:
        resource.setrlimit(kind, (max_bytes, max_bytes))


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    blocks = re.findall(r"```(?:python)?\n(.*?)```", solution_str, re.DOTALL)
    # The program prints this after the tests. Checking the exit status instead would reward code that just exits.
    success_marker = secrets.token_hex()
    program = f"{blocks[-1] if blocks else solution_str}\n{ground_truth}\nprint({success_marker!r})".encode()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        try:
            streams: dict[str, Any] = {"input": program, "stdout": output, "stderr": subprocess.DEVNULL}
            subprocess.run(
                [sys.executable, "-I", "-"],
                cwd=folder,
                env={},
                timeout=TIMEOUT_SECONDS,
                preexec_fn=set_resource_limits,
                **streams,
            )
        except subprocess.TimeoutExpired:
            return 0.0
        output.seek(0)
        return float(success_marker.encode() in output.read())
