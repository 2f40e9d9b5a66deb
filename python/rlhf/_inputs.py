"""Turns settings into arguments, and rows into files."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def spelt(value: Any) -> str:
    """In the command line's syntax, with text as it is."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (str, os.PathLike)):
        text = os.fspath(value)
        if text.endswith("\\"):
            raise ValueError(f"a setting cannot end with a backslash, as {text!r} does; add a space")
        return "'" + text.replace("${", "\\${").replace("'", "\\'") + "'"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{spelt(str(key))}:{spelt(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(spelt, value)) + "]"
    return json.dumps(value, allow_nan=False)


def as_json(value: Any) -> Any:
    """For what `json` cannot write by itself."""
    for method in ["tolist", "isoformat"]:
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}, which JSON cannot")


def store(rows: Any, name: str, folder: Path) -> str:
    """Gives the name of a file that has these rows. The same rows get the same, and no file is written over."""
    if isinstance(rows, (str, os.PathLike)):
        return str(rows)
    if hasattr(rows, "iloc"):
        # A data frame would give the names of its columns.
        rows = rows.to_dict("records")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise TypeError(f"the {name} data must be a file's name or rows, not a {type(rows).__name__}; choose a split")
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "rows")
        with partial.open("wb") as file:
            for number, row in enumerate(rows, 1):
                try:
                    line = json.dumps(row, default=as_json).encode() + b"\n"
                except TypeError as error:
                    raise TypeError(f"row {number} of the {name} data: {error}; remove that column") from None
                digest.update(line)
                file.write(line)
        path = folder / digest.hexdigest()[:16] / (re.sub(r"[^\w-]", "_", name) + ".jsonl")
        path.parent.mkdir(exist_ok=True)
        return str(partial.replace(path))
