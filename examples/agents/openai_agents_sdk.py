"""An agent in the OpenAI Agents SDK, with a tool and typed output. It needs `pip install openai-agents`."""

from typing import Any

from agents import Agent, ModelSettings, Runner, function_tool
from pydantic import BaseModel


class Answer(BaseModel):
    number: int


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


agent = Agent(name="Solver", tools=[add], output_type=Answer, model_settings=ModelSettings(tool_choice="required"))


async def run(data: dict[str, Any]) -> float:
    result = await Runner.run(agent, data["prompt"])
    return float(str(result.final_output.number) == data["reward_model"]["ground_truth"])
