"""The environment `reasoning-gym:NAME`: one question, one reply, and the task's own scorer."""

import zlib
from typing import Any

HELD_OUT_ROWS = 256
# A question is held out if its hash is divisible by this. Different seeds alone would not keep the splits apart, since a
# small task has few questions.
HELD_OUT_MODULUS = 4
# This many problems in a row are tried, to find one of the wanted split.
MAX_ATTEMPTS = 200


class ReasoningGym:
    def __init__(self, name: str, setup: "dict[str, Any]") -> None:
        import reasoning_gym
        from reasoning_gym.utils import SYSTEM_PROMPTS

        arguments = dict(setup["environment_args"])
        self.name = name
        self.size = arguments.pop("size", None)
        # A problem depends on the sum of this seed and its index. The run's seed chooses the indices.
        arguments.setdefault("seed", 0)
        self.dataset = reasoning_gym.create_dataset(name, size=2**32, **arguments)
        system_message = {"role": "system", "content": SYSTEM_PROMPTS["default"]}
        self.system_messages = [] if setup["has_system_prompt"] else [system_message]

    def row_counts(self) -> "dict[str, Any]":
        return {"train": self.size, "validation": HELD_OUT_ROWS}

    def row(self, index: int, seed: int, is_held_out: bool) -> "dict[str, Any]":
        # The held-out set is the same for every seed.
        first = index * MAX_ATTEMPTS if is_held_out else seed
        for problem in range(first, first + MAX_ATTEMPTS):
            entry = self.dataset[problem]
            if (zlib.crc32(entry["question"].encode()) % HELD_OUT_MODULUS == 0) == is_held_out:
                return {
                    "prompt": [*self.system_messages, {"role": "user", "content": entry["question"]}],
                    "data_source": self.name,
                    "ground_truth": entry["answer"],
                    "problem": problem,
                }
        raise ValueError("it has too few different questions for a held-out set; widen it with environment.args")

    def score(self, row: "dict[str, Any]", reply: str) -> "dict[str, Any]":
        """Scores what is between the reply's answer tags, or the whole reply if it has none."""
        from reasoning_gym.utils import extract_answer

        tagged = extract_answer(reply)
        answer = reply.strip() if tagged is None else tagged
        score = self.dataset.score_answer(answer, self.dataset[row["problem"]])
        return {"score": score, "acc": score >= 1, "has_tags": tagged is not None, "pred": answer}
