"""Writes the pipeline example's datasets into a folder. Each question asks which of three words is in a category.

The SFT demonstrations are correct only half of the time, which leaves room for PPO to improve. The preference pairs are
all ranked correctly.
"""

import json
import random
import sys
from pathlib import Path
from typing import NamedTuple

KINDS = {
    "an animal": "dog cat horse lion tiger rabbit sheep wolf bear mouse cow monkey",
    "a fruit": "apple banana pear mango cherry grape peach lemon plum melon apricot strawberry",
    "a colour": "red blue green yellow purple black white pink brown grey violet crimson",
    "a country": "France Japan Brazil Canada Egypt India Spain Kenya Italy Mexico Norway China",
}
SIZES = {"demonstrations": 480, "pairs": 640, "prompts": 192, "test": 128}


class Question(NamedTuple):
    prompt: str
    right: str
    wrong: str


def questions(rng: random.Random) -> list[Question]:
    """Returns unique questions, so that the test set is held out. Each has its correct answer and a wrong one."""
    found: dict[str, Question] = {}
    while len(found) < sum(SIZES.values()):
        kinds = rng.sample(list(KINDS), 3)
        right, wrong, other = (rng.choice(KINDS[kind].split()) for kind in kinds)
        prompt = f"{', '.join(rng.sample([right, wrong, other], 3))}. Which is {kinds[0]}?\nAnswer:"
        found[prompt] = Question(prompt, right, wrong)
    return list(found.values())


def pair(rng: random.Random, prompt: str, right: str, wrong: str) -> dict[str, str]:
    """Makes a preference pair.

    Half of the rejected answers are in the right category but were not among the three words. Without those, PPO would
    learn to name any word of the category.
    """
    unlisted = [word for words in KINDS.values() if right in words.split() for word in words.split() if word != right]
    return {"prompt": prompt, "chosen": f" {right}", "rejected": f" {rng.choice([wrong, rng.choice(unlisted)])}"}


def main(folder: Path) -> None:
    rng = random.Random(0)
    remaining = iter(questions(rng))
    for_sft, for_pairs, for_ppo, test = ([next(remaining) for _ in range(size)] for size in SIZES.values())
    files = {
        "demonstrations": [{"prompt": prompt, "completion": f" {rng.choice(both)}"} for prompt, *both in for_sft],
        "pairs": [pair(rng, *question) for question in for_pairs],
        "test_pairs": [pair(rng, *question) for question in test],
        "prompts": [{"prompt": prompt} for prompt, _, _ in for_ppo],
        "test": [{"prompt": prompt, "answer": right} for prompt, right, _ in test],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
