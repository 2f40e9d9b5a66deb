"""An agent for training, written with OpenAI's Agents SDK.

Run as a script with a server's URL, it checks that server against OpenAI's own client.
"""

import asyncio
import json
import sys

import openai
from agents import Agent, MaxTurnsExceeded, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool


@function_tool
def add(a: int) -> int:
    """Adds.

    Args:
        a: It.
    """
    return a + 1


# The tiny model was trained on exactly this schema, and calls the tool only when it sees it.
add.params_json_schema = {
    "type": "object",
    "properties": {"a": {"type": "integer", "description": "It."}},
    "required": ["a"],
}


async def run(data, base_url, api_key):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = Agent(name="adder", tools=[add], model=OpenAIChatCompletionsModel("policy", client))
        settings = {"max_turns": 4, "run_config": RunConfig(tracing_disabled=True)}
        try:
            if data["number"] % 2:
                result = Runner.run_streamed(agent, data["prompt"], **settings)
                [event async for event in result.stream_events()]
            else:
                result = await Runner.run(agent, data["prompt"], **settings)
        except MaxTurnsExceeded:
            return {"score": 0, "turns": 4}
    return {"score": result.final_output.endswith("1"), "turns": len(result.raw_responses)}


def check(base_url):
    client = openai.OpenAI(base_url=base_url, api_key="none", _strict_response_validation=True)
    [model] = [each.id for each in client.models.list()]
    assert client.models.retrieve(model).id == model
    tools = [
        {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": add.params_json_schema}}
    ]
    asked = {"model": model, "messages": [{"role": "user", "content": "Row 1"}], "tools": tools, "temperature": 0}
    whole = client.chat.completions.create(**asked, n=2, logprobs=True, top_logprobs=2)
    [call] = whole.choices[1].message.tool_calls
    assert call.function.name == "add"
    assert "a" in json.loads(call.function.arguments)
    assert whole.usage.completion_tokens == 2 * len(whole.choices[0].logprobs.content)
    streamed = [
        choice.delta.tool_calls
        for chunk in client.chat.completions.create(**asked, stream=True)
        for choice in chunk.choices
    ]
    assert streamed[-1][0].function.arguments == call.function.arguments
    text = client.completions.create(
        model=model, prompt="It is", max_tokens=3, logprobs=1, extra_body={"ignore_eos": True}
    )
    assert len(text.choices[0].logprobs.tokens) == 3
    try:
        client.chat.completions.create(**asked, presence_penalty=3)
        raise AssertionError("it was not refused")
    except openai.BadRequestError as error:
        assert error.param == "presence_penalty"
    assert all(
        asyncio.run(run({"prompt": "Row 1", "number": number}, base_url, "none"))["turns"] > 1 for number in [0, 1]
    )


if __name__ == "__main__":
    check(sys.argv[1])
