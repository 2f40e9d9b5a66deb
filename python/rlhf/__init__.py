"""Runs the `rlhf` binary from a notebook or a script, with reward functions that stay in this process."""

from importlib.metadata import version

from ._process import Error
from ._train import Run, train

__all__ = ["Error", "Run", "train"]
__version__ = version("rlhf")
