"""The `rlhf-cuda` command. Its binary is installed among the packages, where it can find NVIDIA's libraries."""

import os
import sys


def main() -> None:
    os.environ.setdefault("RLHF_PYTHON", sys.executable)
    os.execv(os.path.join(os.path.dirname(__file__), "rlhf_cuda.bin", "rlhf-cuda"), ["rlhf", *sys.argv[1:]])
