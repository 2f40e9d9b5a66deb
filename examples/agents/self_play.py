"""Self-play at Nim: two players take 1 to 3 stones in turn, and whoever takes the last one wins.

It needs `pip install openai`, and any rows, which it does not read:

rlhf train agent.path=examples/agents/self_play.py rollout.n=8 data.max_response_length=256 --plugin grpo
"""

from typing import Any

from openai import OpenAI

MOVE: Any = {"type": "json_schema", "json_schema": {"name": "move", "schema": {"enum": [1, 2, 3]}}}


def run(data: dict[str, Any], context: dict[str, int]) -> dict[str, Any]:
    """Returns a score for each role. To play against the frozen starting model, give one side `model="reference"`."""
    stones = 5 + context["group"] % 3
    player, opponent = "first", "second"
    with OpenAI() as client:
        while True:
            question = f"There are {stones} stones. Whoever takes the last one wins. Do you take 1, 2 or 3?"
            messages: Any = [{"role": "user", "content": question}]
            reply = client.chat.completions.create(model="policy", user=player, messages=messages, response_format=MOVE)
            stones -= int(reply.choices[0].message.content or "")
            if stones <= 0:
                return {"score": {player: 1, opponent: -1}}
            player, opponent = opponent, player
