"""An agent on Anthropic's client, with a tool and typed output. It needs `pip install anthropic`."""

from typing import Any

from anthropic import Anthropic, beta_tool
from pydantic import BaseModel


class Answer(BaseModel):
    number: int


@beta_tool
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return str(a + b)


def run(data: dict[str, Any]) -> float:
    runner = Anthropic().beta.messages.tool_runner(
        model="policy", max_tokens=1024, messages=data["prompt"], tools=[add], output_format=Answer
    )
    answer = runner.until_done().parsed_output
    return float(answer is not None and str(answer.number) == data["reward_model"]["ground_truth"])
