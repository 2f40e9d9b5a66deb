"""Writes the calculator example's datasets into a folder.

The SFT demonstrations use small numbers, and only a third of them call the tool, so they teach how to call it but not
when. The RL prompts are large multiplications, which the model cannot do without the tool.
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
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"What is {expression}?"}]
    if uses_tool:
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": result})
    messages.append({"role": "assistant", "content": f"It is {result}."})
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": FUNCTION}],
    }


def main(folder: Path) -> None:
    rng = random.Random(0)
    small = [f"{rng.randrange(30, 100)} {rng.choice('+-*')} {rng.randrange(2, 30)}" for _ in range(192)]
    # No multiplication is repeated, so those in the test set are held out.
    large = [f"{100 + each // 900} * {100 + each % 900}" for each in rng.sample(range(900 * 900), 164)]
    prompts = [{"prompt": f"What is {each}?", "answer": str(calculate(each))} for each in large]
    demonstrations = [demonstration(each, index % 3 == 0) for index, each in enumerate(small)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in [("demonstrations", demonstrations), ("prompts", prompts[:64]), ("test", prompts[64:])]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
