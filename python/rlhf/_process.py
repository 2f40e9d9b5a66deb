"""Runs the `rlhf` binary as a subprocess, and relays its output."""

from __future__ import annotations

import functools
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from importlib.metadata import distribution
from queue import SimpleQueue
from typing import Callable, Optional

# A queue of work for the calling thread. None means that the binary's output has ended.
Jobs = SimpleQueue[Optional[Callable[[], None]]]


class Error(RuntimeError):
    """The run failed. The message is the binary's error message."""


def binary() -> str:
    """Returns the path of the binary that was installed with this package."""
    for file in distribution("rlhf").files or []:
        if file.parts[-2:] == ("bin", "rlhf"):
            return os.path.normpath(str(file.locate()))
    raise Error("the rlhf binary is not among this package's files; install the package again")


def run(arguments: list[str], variables: dict[str, str], jobs: Jobs) -> None:
    """Runs the binary with extra environment `variables`, and executes `jobs` on this thread until it exits.

    The first interrupt makes the binary save a checkpoint and stop. A second one ends it immediately.
    """
    last_lines: deque[str] = deque(maxlen=100)

    def show(line: str) -> None:
        last_lines.append(line)
        print(line, end="", flush=True)

    def relay(lines: Iterable[str]) -> None:
        for line in lines:
            jobs.put(functools.partial(show, line))
        jobs.put(None)

    with subprocess.Popen(
        [binary(), *arguments],
        env={"RLHF_PYTHON": sys.executable, **os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        threading.Thread(target=relay, args=[process.stdout], daemon=True).start()
        job = None
        was_interrupted = False
        while True:
            try:
                # After the first interrupt, the job is run again, because the step may still need its result.
                job = job or jobs.get()
                if job is None:
                    break
                job()
                job = None
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                if was_interrupted:
                    job = None
                was_interrupted = True
            except BaseException:
                process.kill()
                raise
    if was_interrupted:
        raise KeyboardInterrupt
    if process.returncode != 0:
        _, found, message = "".join(["\n", *last_lines]).rpartition("\nerror: ")
        raise Error(message.strip() if found else f"rlhf ended with the status {process.returncode}")
