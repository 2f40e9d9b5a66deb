#!/usr/bin/env python3
"""Times sampling through `rlhf serve` against a native build of llama.cpp, in each weight format and on each shape.

llama.cpp is timed with llama-batched-bench, which leaves out drawing the tokens and so favours it a little. Of its two
attention kernels, the faster counts. rlhf runs without speculative decoding. See docs/performance.md.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from compare import MODEL, PEERS, build, measure, print_row, speed_cells
from serve import NO_PROXY_OPENER, serving


@dataclass
class Shape:
    sequences: int
    prompt_tokens: int
    new_tokens: int
    shares_prompt: bool = False


SHAPES = {
    "one": Shape(1, 64, 128),
    "short": Shape(32, 64, 64),
    "long": Shape(8, 64, 1024),
    "group": Shape(8, 2048, 128, shares_prompt=True),
    "prompt": Shape(1, 4096, 8),
}
# llama.cpp's name for each format, and the settings that give rlhf's counterpart.
FORMATS = {"F16": [], "Q8_0": ["model.int8=true"], "Q4_K_M": ["model.int4=true"]}
# The CPU flags that llama.cpp must have been compiled for if this CPU has them, and an instruction that proves each.
VECTOR_INSTRUCTIONS = {"avx2": "%ymm", "avx512f": "%zmm", "avx512_vnni": "vpdpbusd"}


def check_is_native(llama: Path) -> None:
    """Refuses a llama.cpp that leaves this CPU's vector instructions unused, as some packaged builds do."""
    flags = Path("/proc/cpuinfo").read_text().split()
    files = [llama / "llama-batched-bench", *llama.glob("libggml-cpu*.so")]
    code = subprocess.run(["objdump", "-d", *files], capture_output=True, text=True, check=True).stdout
    for flag, instruction in VECTOR_INSTRUCTIONS.items():
        if flag in flags and instruction not in code:
            raise SystemExit(f"{llama} was built without {flag}, which this CPU has; build it with benches/peers/llama")


def time_rlhf(url: str, shape: Shape) -> float:
    prompt_count = 1 if shape.shares_prompt else shape.sequences
    body = {
        # The prompts are new each time, so none is in the prefix cache.
        "prompt": [random.choices(range(1000, 20000), k=shape.prompt_tokens) for _ in range(prompt_count)],
        "n": shape.sequences // prompt_count,
        "max_tokens": shape.new_tokens,
        "ignore_eos": True,
        "temperature": 1,
    }
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    started = time.perf_counter()
    with NO_PROXY_OPENER.open(request) as response:
        usage = json.load(response)["usage"]
    assert usage["completion_tokens"] == shape.sequences * shape.new_tokens
    return time.perf_counter() - started


def time_llama(llama: Path, model: Path, shape: Shape) -> float:
    context = shape.sequences * (shape.prompt_tokens + shape.new_tokens + 256)
    sizes = f"-c {context} -npp {shape.prompt_tokens} -ntg {shape.new_tokens} -npl {shape.sequences}"
    options = [*sizes.split(), "-t", str(os.cpu_count()), "--output-format", "jsonl"]
    if shape.shares_prompt:
        options += ["-pps", "-kvu"]
    bench = llama / "llama-batched-bench"
    return min(measure(bench, "-m", model, *options, "-fa", flash).total("t") for flash in ("on", "off"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a model of the Llama architecture")
    parser.add_argument("--only", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32", help="rlhf's precision")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each program; the median time is reported")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs; by default they are built")
    parser.add_argument("--binary", help="the rlhf to measure; by default this checkout is built")
    args = parser.parse_args()
    binary = args.binary or build()
    llama = args.llama or Path(subprocess.check_output([PEERS / "llama"], text=True).strip()) / "bin"
    check_is_native(llama)

    print_row("Shape", "Format", "rlhf, s", "llama.cpp, s", "Speed")
    print_row(*["---"] * 5)
    with tempfile.TemporaryDirectory() as folder:
        original = Path(folder) / "float32.gguf"
        converted = Path(folder) / "converted.gguf"
        measure(PEERS / "run", PEERS / "to_gguf.py", args.model, original)
        for weight_format in args.formats:
            measure(llama / "llama-quantize", original, converted, weight_format)
            settings = [f"model.path={args.model}", f"precision={args.precision}", "rollout.speculate=off"]
            with serving(binary, "serve", *settings, *FORMATS[weight_format]) as url:
                for name in args.only:
                    ours = []
                    theirs = []
                    for _ in range(args.rounds):
                        ours.append(time_rlhf(url, SHAPES[name]))
                        theirs.append(time_llama(llama, converted, SHAPES[name]))
                    print_row(name, weight_format, *speed_cells(statistics.median(ours), statistics.median(theirs)))


if __name__ == "__main__":
    main()
