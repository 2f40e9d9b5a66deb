"""Prints PyTorch's best GEMM rate on this CPU, in FLOP/s, for square matrices in each precision."""

import json
import time

import torch

SIDES = [512, 1024, 2048, 4096]
SECONDS_EACH = 1.5


def best_rate(dtype: torch.dtype) -> float:
    best = 0.0
    for side in SIDES:
        # On a CPU without bfloat16 instructions, one large GEMM can take minutes.
        if best and 2 * side**3 / best > SECONDS_EACH:
            break
        a, b, c = (torch.randn(side, side).to(dtype) for _ in range(3))
        end = time.perf_counter() + SECONDS_EACH
        while (start := time.perf_counter()) < end:
            torch.mm(a, b, out=c)
            best = max(best, 2 * side**3 / (time.perf_counter() - start))
    return best


print(json.dumps({"float32": best_rate(torch.float32), "bfloat16": best_rate(torch.bfloat16)}))
