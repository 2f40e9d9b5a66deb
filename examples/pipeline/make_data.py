"""Writes the pipeline's data into a folder: questions that ask which of three things is of a kind.

The demonstrations come from a careless teacher, who is right half of the time. The pairs are ranked correctly.
"""

import json
import random
import sys
from pathlib import Path

KINDS = {
    "an animal": "dog cat horse lion tiger rabbit sheep wolf bear mouse cow monkey",
    "a fruit": "apple banana pear mango cherry grape peach lemon plum melon apricot strawberry",
    "a colour": "red blue green yellow purple black white pink brown grey violet crimson",
    "a country": "France Japan Brazil Canada Egypt India Spain Kenya Italy Mexico Norway China",
}
SIZES = {"demonstrations": 480, "pairs": 640, "prompts": 192, "test": 128}


def questions(rng: random.Random) -> list[tuple[str, str, str]]:
    """Each with its right answer and a wrong one. No two are the same, so the test's are held out."""
    found: dict[str, tuple[str, str, str]] = {}
    while len(found) < sum(SIZES.values()):
        kinds = rng.sample(list(KINDS), 3)
        right, wrong, other = (rng.choice(KINDS[kind].split()) for kind in kinds)
        prompt = f"{', '.join(rng.sample([right, wrong, other], 3))}. Which is {kinds[0]}?\nAnswer:"
        found[prompt] = (prompt, right, wrong)
    return list(found.values())


def pair(rng: random.Random, prompt: str, right: str, wrong: str) -> dict[str, str]:
    """Half of the rejected answers are of the right kind but not in the list, or PPO would learn to name any animal."""
    unlisted = [word for words in KINDS.values() if right in words.split() for word in words.split() if word != right]
    return {"prompt": prompt, "chosen": f" {right}", "rejected": f" {rng.choice([wrong, rng.choice(unlisted)])}"}


def main(folder: Path) -> None:
    rng = random.Random(0)
    left = iter(questions(rng))
    taught, ranked, asked, test = ([next(left) for _ in range(size)] for size in SIZES.values())
    files = {
        "demonstrations": [{"prompt": prompt, "completion": f" {rng.choice(both)}"} for prompt, *both in taught],
        "pairs": [pair(rng, *question) for question in ranked],
        "test_pairs": [pair(rng, *question) for question in test],
        "prompts": [{"prompt": prompt} for prompt, _, _ in asked],
        "test": [{"prompt": prompt, "answer": right} for prompt, right, _ in test],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
