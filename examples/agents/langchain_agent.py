"""A LangChain agent, with a tool and typed output. It needs `pip install langchain langchain-openai`."""

from typing import Any

from langchain.agents import create_agent
from pydantic import BaseModel


class Answer(BaseModel):
    number: int


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def run(data: dict[str, Any]) -> float:
    agent = create_agent("openai:policy", tools=[add], response_format=Answer)
    answer = agent.invoke({"messages": data["prompt"]}).get("structured_response")
    return float(answer is not None and str(answer.number) == data["reward_model"]["ground_truth"])
