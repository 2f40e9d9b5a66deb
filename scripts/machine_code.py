#!/usr/bin/env python3
"""Disassembles compiled CUDA kernels, and fails if it finds something that would slow their hot loops.

usage: machine_code.py FILE.cubin...    with nvdisasm on the PATH

A hot loop is an innermost loop with tensor-core (HMMA) instructions. A kernel with a hot loop may not use local memory,
which is where spilled registers go, and the loop may not branch between its first HMMA and its last.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Outside its products, a hot loop may branch to skip the next tile's copies, and must branch back to its start.
MAX_BRANCHES = 4
# These kernels have too few threads to hide memory latency, so all their loads must start before any branch.
OVERLAPPING_LOADS = ["norm_forward_fast"]

SECTION = re.compile(r"^\s*\.section\s+\.text\.(\w+)", re.MULTILINE)
LINE = re.compile(
    r"^(?P<label>\.L_\w+):|/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(?P<opcode>[A-Z0-9]+)(?P<rest>[^;]*);", re.MULTILINE
)


@dataclass
class Instruction:
    opcode: str
    # For a branch, the index of the instruction that it jumps to.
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
    """Returns the instructions of each kernel in a cubin, by the kernel's name."""
    listing = subprocess.run(["nvdisasm", "--print-code", cubin], check=True, capture_output=True, text=True).stdout
    _, *parts = SECTION.split(listing)
    return {name: parse(text) for name, text in zip(parts[::2], parts[1::2])}


def indices_of(code: list[Instruction], *opcodes: str) -> list[int]:
    return [index for index, instruction in enumerate(code) if instruction.opcode in opcodes]


def hot_loops(code: list[Instruction]) -> list[list[Instruction]]:
    # A backward branch closes a loop.
    loops = [
        (instruction.target, index)
        for index, instruction in enumerate(code)
        if instruction.target is not None and instruction.target < index
    ]
    hot = [(first, last) for first, last in loops if indices_of(code[first:last], "HMMA")]

    def is_innermost(loop: tuple[int, int]) -> bool:
        return not any(other != loop and loop[0] <= other[0] and other[1] <= loop[1] for other in hot)

    return [code[first : last + 1] for first, last in filter(is_innermost, hot)]


def problems(name: str, code: list[Instruction]) -> Iterator[str]:
    loops = hot_loops(code)
    if indices_of(code, "HMMA") and not loops:
        yield "no loop was found around its products"
    if loops and (spills := indices_of(code, "LDL", "STL")):
        yield f"it spills: {len(spills)} instructions use local memory"
    for loop in loops:
        products = indices_of(loop, "HMMA")
        branches = indices_of(loop, "BRA", "BRX", "CALL")
        between = [index for index in branches if products[0] < index < products[-1]]
        if between or len(branches) > MAX_BRANCHES:
            yield f"a hot loop has {len(branches)} branches, {len(between)} of them between its products"
    if name in OVERLAPPING_LOADS and any(branch < indices_of(code, "LDG")[-1] for branch in indices_of(code, "BRA")):
        yield "a load waits behind a branch"


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    errors = []
    for cubin in map(Path, sys.argv[1:]):
        all_code = kernels(cubin)
        count = sum(len(hot_loops(code)) for code in all_code.values())
        print(f"{cubin.name}: {len(all_code)} kernels, with {count} hot loops")
        for name, code in all_code.items():
            errors += [f"{cubin.name}: {name}: {problem}" for problem in problems(name, code)]
        if count == 0:
            errors.append(f"{cubin.name}: no hot loop was found")
    if errors:
        sys.exit("\n".join(f"error: {error}" for error in errors))


if __name__ == "__main__":
    main()
