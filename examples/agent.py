"""An agent that asks the model a question, and then asks it to check its answer. It needs `pip install openai`.

rlhf train agent.path=examples/agent.py rollout.n=4 data.max_response_length=64 --plugin grpo
"""

import re
from typing import Any

from openai import OpenAI


def run(data: dict[str, Any], base_url: str, api_key: str) -> float:
    """Plays one episode for the dataset row `data`, and returns its reward. `base_url` serves the policy."""
    messages: list[Any] = list(data["prompt"])
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for follow_up in ["Check that, and give only the number.", None]:
            answer = client.chat.completions.create(model="policy", messages=messages, max_tokens=16).choices[0].message
            messages += [answer, {"role": "user", "content": follow_up}]
    last_number = re.findall(r"-?\d+", answer.content or "")[-1:]
    return float(last_number == [data["reward_model"]["ground_truth"]])
