"""Compares the JSON schemas that rlhf and transformers derive from tool functions, including the order of their keys."""

import enum
import json
import sys
from pathlib import Path
from typing import Any, Literal, Optional, Union

from transformers.utils import get_json_schema

sys.path.append(str(Path(__file__).parents[2] / "crates/rlhf-rollout/src/python"))
from rlhf_schemas import schema_of  # noqa: E402

HINTS = [int, float, str, bool, Any, list, dict, list[str], list[list[int]], dict[str, float], tuple[int, str]]
HINTS += [
    Optional[int],
    str | None,
    int | str,
    Union[list[int], str, None],
    Literal["a", "b"],
    Literal[1, "a"],
    int | Any,
    list | tuple,
    enum.Enum("Size", {"SMALL": "s", "LARGE": 2}),
]
DOCSTRINGS = [
    "Does it.\n\n    Args:\n        a: One.\n        b: Two.\n    ",
    "Does it.\n\n    Well.\n\n    Args:\n        a: One,\n            and more: this.\n\n        b: Two.\n\n    Returns:\n        Three\n        lines.\n",
    '\n    Does it.\n    Args:\n        b: Two (choices: ["x", " y"])\n        a:\n            One.\n    Returns:\n        It.\n    Raises:\n        E: Never.',
]

for hint in HINTS:
    for docstring in DOCSTRINGS:
        for returns in [{}, {"return": hint}, {"return": None}, {"return": list[Path]}]:

            def tool(self, a, b=None):
                pass

            tool.__doc__ = docstring
            tool.__annotations__ = {"a": hint, "b": str, **returns}
            ours = json.dumps(schema_of(tool))
            theirs = json.dumps(get_json_schema(tool))
            assert ours == theirs, (ours, theirs)
print("agrees")
