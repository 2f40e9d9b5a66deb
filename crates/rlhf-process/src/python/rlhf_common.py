"""Helpers for all of rlhf's Python processes. rlhf starts each of those as the leader of its own process group."""

import ast
import contextlib
import contextvars
import glob
import importlib.util
import io
import json
import math
import os
import select
import signal
import sys
import sysconfig
import traceback
from types import ModuleType
from typing import Any, TextIO

# verl's prefix for a path that names an importable module.
MODULE_PREFIX = "pkg://"
# The maximum length of the captured output, and of the traceback, in one reply.
MAX_REPORTED_CHARACTERS = 4000
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
# Only the process with this id may reply to rlhf. The user's code may fork others.
replying_pid = os.getpid()


class Printed(io.TextIOWrapper):
    """Replaces standard output and error, and captures the start of what each call prints, so that rlhf can show it."""

    # The value is a list that holds one string. Concurrent calls each set their own list.
    captured: "contextvars.ContextVar[list[str]]" = contextvars.ContextVar("printed", default=[""])

    @classmethod
    def install(cls) -> None:
        sys.stdout = sys.stderr = cls(open(2, "wb"), "utf-8", "replace", line_buffering=True)  # noqa: SIM115

    @classmethod
    def take(cls) -> str:
        """Returns the captured text, and clears it."""
        captured = cls.captured.get()
        text = captured[0]
        captured[0] = ""
        return text

    def write(self, text: str) -> int:
        captured = self.captured.get()
        captured[0] += text[: MAX_REPORTED_CHARACTERS - len(captured[0])]
        return super().write(text)


def become_replying_process() -> None:
    """Makes this the process that replies to rlhf.

    It ignores stop signals. A job scheduler sends them to every process of a job, and rlhf still needs this one to
    finish its step.
    """
    global replying_pid
    replying_pid = os.getpid()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def restore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def exit_if_forked() -> None:
    """Exits in a child that the user's code forked. If it returned from that code, it would send a second reply."""
    if os.getpid() != replying_pid:
        os._exit(0)


def descendants(pid: int) -> "list[int]":
    """Returns a process's descendants, including those that have left its process group. It needs Linux."""
    children: "list[int]" = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError), open(path) as file:
            children += map(int, file.read().split())
    return children + [descendant for child in children for descendant in descendants(child)]


def end_with_rlhf() -> None:
    """Forks a watcher that kills this process group when rlhf exits. A thread could be blocked by the GIL."""
    become_replying_process()
    if os.fork() == 0:
        os.close(1)
        os.close(2)
        # Standard input hangs up when rlhf exits.
        hang_up = select.poll()
        hang_up.register(0, select.POLLHUP)
        hang_up.poll()
        for pid in set(descendants(replying_pid)) - {os.getpid()}:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        os.killpg(0, signal.SIGKILL)
    os.register_at_fork(after_in_child=restore_stop_signals)


def take_streams() -> "tuple[TextIO, TextIO]":
    """Returns the streams for rlhf's requests and replies, after moving them out of reach of the user's code.

    Afterwards standard input is empty, and standard output goes to standard error, for child processes too.
    """
    requests = open(os.dup(0), encoding="utf-8")  # noqa: SIM115
    replies = open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def import_from(path: str, name: str = "custom_module") -> ModuleType:
    """Imports a file as the module `name`, or imports the module that a `pkg://` path names."""
    if path.startswith(MODULE_PREFIX):
        return importlib.import_module(path[len(MODULE_PREFIX) :].replace("/", "."))
    # verl does not search the file's folder. It goes last here, so that imports that work in verl find the same
    # modules.
    sys.path.append(os.path.dirname(path))
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def user_module_files() -> "list[str]":
    """Returns the files of the user's own modules: those imported so far, and neighbours that they may import."""
    library_folders = tuple(
        os.path.realpath(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "purelib", "platlib")
    )
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType)
    pending = [os.path.realpath(path) for path in loaded if isinstance(path, str) and path.endswith(".py")]
    found = set()
    while pending:
        path = pending.pop()
        is_library = path.startswith(library_folders) or "-packages" in path
        if path not in found and not is_library and os.path.isfile(path):
            found.add(path)
            pending += possible_neighbour_imports(path)
    return sorted(found)


def possible_neighbour_imports(path: str) -> "list[str]":
    """Returns the paths that a file's imports would have if they were in its folder. The paths may not exist."""
    names = []
    with contextlib.suppress(SyntaxError, ValueError, OSError), open(path, "rb") as file:
        for node in ast.walk(ast.parse(file.read())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = node.module or ""
                names.append(package)
                names += [f"{package}.{alias.name}" for alias in node.names]
    stems = [os.path.join(os.path.dirname(path), *name.strip(".").split(".")) for name in names]
    return [stem + suffix for stem in stems for suffix in (".py", os.sep + "__init__.py")]


def plain(value: Any) -> Any:
    """Converts a value for JSON. A finite number, including NumPy's and torch's, becomes a float, and all else text."""
    if isinstance(value, (str, bytes)):
        return str(value)
    try:
        number = float(value)
    except Exception:
        return str(value)
    return number if math.isfinite(number) else str(number).replace("nan", "NaN")


def describe_error(error: BaseException) -> str:
    """Returns an exception's type and message, with the line of the user's code that raised it."""
    # An exception that was forwarded from a notebook brings its own description.
    if hasattr(error, "rlhf_description"):
        return str(error.rlhf_description)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    location = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"


def trace(error: BaseException) -> str:
    """Returns an exception's traceback, without rlhf's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(("<rlhf_", "<frozen "))]
    return "".join(summary.format()).rstrip()


def error_fields(error: BaseException) -> "dict[str, str]":
    """Returns the fields of a reply that reports an exception."""
    return {"error": describe_error(error), "trace": trace(error)[-MAX_REPORTED_CHARACTERS:], "python": sys.executable}


def as_score(result: Any) -> Any:
    """Converts a reward's result for JSON.

    The result is a number or a dict. It may also be the first item of a tuple or list, provided that no other item
    could be mistaken for a score.
    """
    if isinstance(result, (tuple, list)) and result:
        if any(isinstance(plain(other), float) and not isinstance(other, bool) for other in result[1:]):
            raise TypeError(f"it gave {result!r:.100}, and not one score; give a number, or a dict with a `score`")
        result = result[0]
    if isinstance(result, dict):
        return {str(key): plain(value) for key, value in result.items()}
    return plain(result)


def send(replies: TextIO, **fields: Any) -> None:
    """Sends one reply to rlhf."""
    exit_if_forked()
    line = json.dumps(fields, ensure_ascii=False, default=plain)
    # The round trip replaces lone surrogates, which UTF-8 cannot encode.
    replies.write(line.encode("utf-8", "replace").decode() + "\n")
    replies.flush()


def stand_in_for_verl(packages: "list[str]", modules: "list[str]", substitute: ModuleType) -> None:
    """Fakes a part of verl. `packages` will import as empty packages, and each of `modules` as `substitute`."""
    for name in ["verl", *packages]:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = []
    sys.modules.update(dict.fromkeys(modules, substitute))
    for name in [name for name in sys.modules if name.startswith("verl.")]:
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, sys.modules[name])
