"""Writes the calculator's data into a folder.

The demonstrations have small sums, and only a third of them use the tool: they teach how to call it, but not when. The
prompts have large products, which the model cannot do alone.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from tools import calculate

EXPRESSION = {"type": "string", "description": "Such as 12 * 34."}
FUNCTION = {
    "name": "calculate",
    "description": "Adds, subtracts or multiplies two whole numbers.",
    "parameters": {"type": "object", "properties": {"expression": EXPRESSION}, "required": ["expression"]},
    "return": {"type": "integer"},
}


def demonstration(expression: str, uses_tool: bool) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    result = str(calculate(expression))
    exchange = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    question, answer = (
        {"role": "user", "content": f"What is {expression}?"},
        {"role": "assistant", "content": f"It is {result}."},
    )
    return {
        "messages": [question, *exchange * uses_tool, answer],
        "tools": [{"type": "function", "function": FUNCTION}],
    }


def main(folder: Path) -> None:
    rng = random.Random(0)
    small = [f"{rng.randrange(30, 100)} {rng.choice('+-*')} {rng.randrange(2, 30)}" for _ in range(192)]
    # No product comes twice, so the test's are held out.
    large = [f"{100 + each // 900} * {100 + each % 900}" for each in rng.sample(range(900 * 900), 164)]
    prompts = [{"prompt": f"What is {each}?", "answer": str(calculate(each))} for each in large]
    demonstrations = [demonstration(each, at % 3 == 0) for at, each in enumerate(small)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in [("demonstrations", demonstrations), ("prompts", prompts[:64]), ("test", prompts[64:])]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
