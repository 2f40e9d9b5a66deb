"""A Pydantic AI agent, with a tool and typed output. It needs `pip install "pydantic-ai-slim[openai]"`."""

from typing import Any

from pydantic import BaseModel
from pydantic_ai import Agent, UnexpectedModelBehavior


class Answer(BaseModel):
    number: int


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def run(data: dict[str, Any]) -> float:
    agent = Agent("openai:policy", tools=[add], output_type=Answer)
    try:
        result = await agent.run(data["prompt"][-1]["content"])
    except UnexpectedModelBehavior:
        return 0.0
    return float(str(result.output.number) == data["reward_model"]["ground_truth"])
