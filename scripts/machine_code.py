#!/usr/bin/env python3
"""Reads the machine code of compiled CUDA kernels, and fails on what would slow their hot loops.

usage: machine_code.py FILE.cubin...    with nvdisasm on the PATH

A hot loop is an innermost loop with tensor-core instructions. It may not touch local memory, which is where spilled
registers go, and may not branch between its first product and its last.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Around its products, a hot loop may skip the next tile's copies, and it must jump back.
MOST_BRANCHES = 4
# These have too few threads to hide the latency of memory, so all their loads must start before any branch.
OVERLAPPING_LOADS = ["norm_forward_fast"]

SECTION = re.compile(r"^\s*\.section\s+\.text\.(\w+)", re.MULTILINE)
LINE = re.compile(r"^(?P<label>\.L_\w+):|/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(?P<opcode>[A-Z0-9]+)(?P<rest>[^;]*);", re.MULTILINE)


@dataclass
class Instruction:
    opcode: str
    # For a branch, the index of the instruction that it goes to.
    target: int | None


def parse(text: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    lines: list[re.Match[str]] = []
    for line in LINE.finditer(text):
        if line["label"]:
            labels[line["label"]] = len(lines)
        else:
            lines.append(line)

    def target(line: re.Match[str]) -> int | None:
        label = re.search(r"\.L_\w+", line["rest"])
        return labels[label[0]] if label and line["opcode"] == "BRA" else None

    return [Instruction(line["opcode"], target(line)) for line in lines]


def kernels(cubin: Path) -> dict[str, list[Instruction]]:
    listing = subprocess.run(["nvdisasm", "--print-code", cubin], check=True, capture_output=True, text=True).stdout
    _, *parts = SECTION.split(listing)
    return {name: parse(text) for name, text in zip(parts[::2], parts[1::2])}


def places(code: list[Instruction], *opcodes: str) -> list[int]:
    return [at for at, instruction in enumerate(code) if instruction.opcode in opcodes]


def hot_loops(code: list[Instruction]) -> list[list[Instruction]]:
    loops = [(it.target, at) for at, it in enumerate(code) if it.target is not None and it.target < at]
    hot = [(first, last) for first, last in loops if places(code[first:last], "HMMA")]

    def is_innermost(loop: tuple[int, int]) -> bool:
        return not any(other != loop and loop[0] <= other[0] and other[1] <= loop[1] for other in hot)

    return [code[first : last + 1] for first, last in filter(is_innermost, hot)]


def faults(name: str, code: list[Instruction]) -> Iterator[str]:
    loops = hot_loops(code)
    if places(code, "HMMA") and not loops:
        yield "no loop was found around its products"
    if loops and (spills := places(code, "LDL", "STL")):
        yield f"it spills: {len(spills)} instructions use local memory"
    for loop in loops:
        products = places(loop, "HMMA")
        branches = places(loop, "BRA", "BRX", "CALL")
        between = [at for at in branches if products[0] < at < products[-1]]
        if between or len(branches) > MOST_BRANCHES:
            yield f"a hot loop has {len(branches)} branches, {len(between)} of them between its products"
    if name in OVERLAPPING_LOADS and any(at < places(code, "LDG")[-1] for at in places(code, "BRA")):
        yield "a load waits behind a branch"


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    found = []
    for cubin in map(Path, sys.argv[1:]):
        all_code = kernels(cubin)
        count = sum(len(hot_loops(code)) for code in all_code.values())
        print(f"{cubin.name}: {len(all_code)} kernels, with {count} hot loops")
        found += [f"{cubin.name}: {name}: {fault}" for name, code in all_code.items() for fault in faults(name, code)]
        found += [] if count else [f"{cubin.name}: no hot loop was found"]
    sys.exit("\n".join(f"error: {fault}" for fault in found) or None)


if __name__ == "__main__":
    main()
