#!/usr/bin/env python3
"""Compares two GSM8K validation dumps (`val.dump_dir`), from before and after training, and prints a table.

Strict accuracy requires the correct number after `#### `, and flexible accuracy only that the last number is correct.
Both follow the rules of the `gsm8k` plugin. The intervals are 95% Wilson intervals, and p is from McNemar's exact test
on the problems whose outcome changed.
"""

import argparse
import json
import math
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from pathlib import Path

STRICT = r"#### (-?[0-9.,]+)"
FLEXIBLE = r"-?[0-9.,]*[0-9][0-9.,]*"
SEARCHED_CHARACTERS = 300
Z = 1.96


def answers(pattern: str, output: str) -> list[str]:
    return re.findall(pattern, output[-SEARCHED_CHARACTERS:])


def is_correct(pattern: str, output: str, truth: str) -> bool:
    found = answers(pattern, output)
    try:
        return bool(found) and Decimal(found[-1].replace(",", "").rstrip(".")) == Decimal(truth)
    except InvalidOperation:
        return False


MEASURES: dict[str, Callable[[str, str], bool]] = {
    "Has `#### N`": lambda output, _: bool(answers(STRICT, output)),
    "Strict accuracy": lambda output, truth: is_correct(STRICT, output, truth),
    "Flexible accuracy": lambda output, truth: is_correct(FLEXIBLE, output, truth),
}


def rate_with_interval(outcomes: list[bool]) -> str:
    hits = sum(outcomes)
    count = len(outcomes)
    middle = (hits + Z**2 / 2) / (count + Z**2)
    half_width = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4) / (count + Z**2)
    return f"{hits / count:.1%} ({abs(middle - half_width):.1%} to {middle + half_width:.1%})"


def mcnemar_p_value(gained: int, lost: int) -> float:
    tail = sum(math.comb(gained + lost, fewer) for fewer in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail / 2 ** (gained + lost))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dumps", nargs=2, type=Path, metavar="DUMP")
    dumps = [[json.loads(line) for line in path.read_bytes().splitlines()] for path in parser.parse_args().dumps]
    if [row["input"] for row in dumps[0]] != [row["input"] for row in dumps[1]]:
        parser.error("the dumps hold different problems; validate both models with the same data and seed")
    print(f"| Of {len(dumps[0])} problems | Before | After | Gained | Lost | p |\n|---|---|---|---|---|---|")
    for name, measure in MEASURES.items():
        before, after = ([measure(row["output"], str(row["gts"])) for row in dump] for dump in dumps)
        gained = sum(new > old for old, new in zip(before, after))
        lost = sum(new < old for old, new in zip(before, after))
        rates = f"{rate_with_interval(before)} | {rate_with_interval(after)}"
        print(f"| {name} | {rates} | {gained} | {lost} | {mcnemar_p_value(gained, lost):.2g} |")


if __name__ == "__main__":
    main()
