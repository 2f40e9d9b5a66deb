"""Converts settings to command-line arguments, and in-memory rows to files."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields nested settings as pairs of a dotted key and a value."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def format_value(value: Any) -> str:
    """Formats a value in the command line's syntax. Text is quoted, so that it is never interpolated or parsed."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (str, os.PathLike)):
        text = os.fspath(value)
        if text.endswith("\\"):
            raise ValueError(f"a setting cannot end with a backslash, as {text!r} does; add a space")
        return "'" + text.replace("${", "\\${").replace("'", "\\'") + "'"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{format_value(str(key))}:{format_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(format_value, value)) + "]"
    return json.dumps(value, allow_nan=False)


def json_default(value: Any) -> Any:
    """Converts the arrays and dates that `json` cannot serialize."""
    for method in ["tolist", "isoformat"]:
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}, which JSON cannot")


def store_rows(rows: Any, name: str, folder: Path) -> str:
    """Writes rows as JSON Lines under `folder`, and returns the file's path. A path is returned unchanged.

    The path contains a hash of the rows, so the same rows get the same file and other data is never overwritten.
    """
    if isinstance(rows, (str, os.PathLike)):
        return str(rows)
    if hasattr(rows, "iloc"):
        # Iterating over a data frame would yield its column names.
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
                    line = json.dumps(row, default=json_default).encode() + b"\n"
                except TypeError as error:
                    raise TypeError(f"row {number} of the {name} data: {error}; remove that column") from None
                digest.update(line)
                file.write(line)
        path = folder / digest.hexdigest()[:16] / (re.sub(r"[^\w-]", "_", name) + ".jsonl")
        path.parent.mkdir(exist_ok=True)
        return str(partial.replace(path))
