"""The environment `reasoning-gym:NAME`: one question, one reply, and the task's own scorer."""

import zlib
from typing import Any

HELD_OUT_ROWS = 256
# A question is held out if its hash is divisible by this. Different seeds alone would not keep the splits apart, since a
# small task has few questions.
HELD_OUT_MODULUS = 4
# This many problems in a row are tried, to find one of the wanted split.
MAX_ATTEMPTS = 200
# Some tasks prepare something for each index when they are created, so the size cannot be vast.
DATASET_SIZE = 2000


class ReasoningGym:
    def __init__(self, name: str, setup: "dict[str, Any]") -> None:
        import reasoning_gym
        from reasoning_gym.composite import DatasetSpec
        from reasoning_gym.utils import SYSTEM_PROMPTS

        arguments = dict(setup["environment_args"])
        self.name = name
        self.size = arguments.pop("size", None)
        self.seed = arguments.pop("seed", 0)
        if name == "composite":
            arguments["datasets"] = [
                DatasetSpec(**{"weight": 1, "config": {}, **each}) for each in arguments.get("datasets", [])
            ]
        self.dataset = reasoning_gym.create_dataset(name, size=DATASET_SIZE, seed=self.seed, **arguments)
        system_message = {"role": "system", "content": SYSTEM_PROMPTS["default"]}
        self.system_messages = [] if setup["has_system_prompt"] else [system_message]

    def row_counts(self) -> "dict[str, Any]":
        return {"train": self.size, "validation": HELD_OUT_ROWS}

    def entry(self, problem: int) -> Any:
        """A task generates a problem from the sum of its seed and an index, so moving the seed reaches any number."""
        index = problem % DATASET_SIZE
        self.dataset.seed = self.seed + problem - index
        return self.dataset[index]

    def row(self, index: int, seed: int, is_held_out: bool) -> "dict[str, Any]":
        # The held-out set is the same for every seed.
        first = index * MAX_ATTEMPTS if is_held_out else seed
        for problem in range(first, first + MAX_ATTEMPTS):
            entry = self.entry(problem)
            if (zlib.crc32(entry["question"].encode()) % HELD_OUT_MODULUS == 0) == is_held_out:
                return {
                    "prompt": [*self.system_messages, {"role": "user", "content": entry["question"]}],
                    "data_source": self.name,
                    "ground_truth": entry["answer"],
                    "problem": problem,
                }
        raise ValueError("it has too few different questions for a held-out set; widen it with environment.args")

    def entry_of(self, row: "dict[str, Any]") -> Any:
        """Returns the entry that a row was made from. A row of the user's file is an entry itself."""
        if isinstance(row.get("problem"), int):
            return self.entry(row["problem"])
        entry = {"metadata": {}, **row}
        try:
            self.dataset.score_answer(entry["answer"], entry)
        except Exception as error:
            raise ValueError(
                f"`{self.name}` cannot score the row's own answer ({error!r}); "
                "a file's rows need the task's columns `question`, `answer` and `metadata`"
            ) from error
        return entry

    def score(self, row: "dict[str, Any]", reply: str) -> "dict[str, Any]":
        """Scores what is between the reply's answer tags, or the whole reply if it has none."""
        from reasoning_gym.utils import extract_answer

        tagged = extract_answer(reply)
        answer = reply.strip() if tagged is None else tagged
        entry = self.entry_of(row)
        details = {"has_tags": tagged is not None, "is_unreadable": False, "pred": answer}
        try:
            score = self.dataset.score_answer(answer, entry)
        except Exception:
            # Some scorers raise an error for an answer that they cannot parse.
            score = 0.0
            details["is_unreadable"] = True
        return {"score": score, "acc": score >= 1, **details}
