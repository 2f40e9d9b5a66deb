"""What rlhf's Python processes share. Each starts as the leader of a process group."""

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

PACKAGE = "pkg://"
MOST_PRINTED = 4000
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
# The process that may reply to rlhf.
owner = os.getpid()


class Printed(io.TextIOWrapper):
    """Standard output and error, with the start of what each call prints kept so that rlhf can show it."""

    # Calls that run at once each set a list of their own.
    kept: "contextvars.ContextVar[list[str]]" = contextvars.ContextVar("printed", default=[""])

    @classmethod
    def install(cls) -> None:
        sys.stdout = sys.stderr = cls(open(2, "wb"), "utf-8", "replace", line_buffering=True)  # noqa: SIM115

    @classmethod
    def take(cls) -> str:
        kept = cls.kept.get()
        text, kept[0] = kept[0], ""
        return text

    def write(self, text: str) -> int:
        kept = self.kept.get()
        kept[0] += text[: MOST_PRINTED - len(kept[0])]
        return super().write(text)


def serve_rlhf() -> None:
    """Makes this the process that replies. A scheduler signals every process of a job, and rlhf ends this one itself."""
    global owner
    owner = os.getpid()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def obey_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def leave_if_forked() -> None:
    """A fork that returns from the user's code would reply a second time."""
    if os.getpid() != owner:
        os._exit(0)


def descendants(pid: int) -> "list[int]":
    """On Linux, with those that have left its process group."""
    children: "list[int]" = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError), open(path) as file:
            children += map(int, file.read().split())
    return children + [each for child in children for each in descendants(child)]


def end_with_rlhf() -> None:
    """Forks a watcher that ends the whole group when rlhf is gone. A thread would have to wait for the GIL."""
    serve_rlhf()
    if os.fork() == 0:
        os.close(1)
        os.close(2)
        hang_up = select.poll()
        hang_up.register(0, select.POLLHUP)
        hang_up.poll()
        for pid in set(descendants(owner)) - {os.getpid()}:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        os.killpg(0, signal.SIGKILL)
    os.register_at_fork(after_in_child=obey_signals)


def take_streams() -> "tuple[TextIO, TextIO]":
    """Moves the conversation out of the user's code's reach. What it or its children print goes to standard error."""
    requests, replies = open(os.dup(0), encoding="utf-8"), open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def import_from(path: str, name: str = "custom_module") -> ModuleType:
    if path.startswith(PACKAGE):
        return importlib.import_module(path[len(PACKAGE) :].replace("/", "."))
    # Last, so that whatever it imports under verl, which does not search this folder, it also imports here.
    sys.path.append(os.path.dirname(path))
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def local_modules() -> "list[str]":
    """The files of the user's own that have been imported, and those beside them that their functions import."""
    installed = tuple(os.path.realpath(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "purelib", "platlib"))
    named = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType)
    waiting = [os.path.realpath(path) for path in named if isinstance(path, str) and path.endswith(".py")]
    found = set()
    while waiting:
        path = waiting.pop()
        if path not in found and os.path.isfile(path) and not path.startswith(installed) and "-packages" not in path:
            found.add(path)
            waiting += imported_beside(path)
    return sorted(found)


def imported_beside(path: str) -> "list[str]":
    """The files that its imports would name, if they were in its folder."""
    names = []
    with contextlib.suppress(SyntaxError, ValueError, OSError), open(path, "rb") as file:
        for node in ast.walk(ast.parse(file.read())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [f"{node.module or ''}.{name}" for name in ["", *(alias.name for alias in node.names)]]
    stems = [os.path.join(os.path.dirname(path), *name.strip(".").split(".")) for name in names]
    return [stem + end for stem in stems for end in (".py", os.sep + "__init__.py")]


def plain(value: Any) -> Any:
    """A number, NumPy's and torch's included, as a float; anything else, NaN too, as text."""
    if not isinstance(value, (str, bytes)):
        with contextlib.suppress(Exception):
            return float(value) if math.isfinite(float(value)) else str(float(value)).replace("nan", "NaN")
    return str(value)


def describe(error: BaseException) -> str:
    # One that was raised in a notebook comes described.
    if hasattr(error, "rlhf_description"):
        return str(error.rlhf_description)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    place = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def trace(error: BaseException) -> str:
    """Python's traceback, without rlhf's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(("<rlhf_", "<frozen "))]
    return "".join(summary.format()).rstrip()


def failure(error: BaseException) -> "dict[str, str]":
    """The fields of a reply that reports an error."""
    return {"error": describe(error), "trace": trace(error)[-MOST_PRINTED:], "python": sys.executable}


def as_score(result: Any) -> Any:
    """A score may come first in a tuple or a list, before things that could not be taken for one."""
    if isinstance(result, (tuple, list)) and result:
        if any(isinstance(plain(other), float) and not isinstance(other, bool) for other in result[1:]):
            raise TypeError(f"it gave {result!r:.100}, and not one score; give a number, or a dict with a `score`")
        result = result[0]
    return {str(key): plain(value) for key, value in result.items()} if isinstance(result, dict) else plain(result)


def send(replies: TextIO, **fields: Any) -> None:
    leave_if_forked()
    line = json.dumps(fields, ensure_ascii=False, default=plain)
    replies.write(line.encode("utf-8", "replace").decode() + "\n")
    replies.flush()


def stand_in_for_verl(packages: "list[str]", modules: "list[str]", substitute: ModuleType) -> None:
    """Makes `packages` import as empty ones, and each of `modules` as `substitute`."""
    for name in ["verl", *packages]:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = []
    sys.modules.update(dict.fromkeys(modules, substitute))
    for name in [name for name in sys.modules if name.startswith("verl.")]:
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, sys.modules[name])
