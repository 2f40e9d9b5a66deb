"""Prints the best rate, in FLOP/s, at which PyTorch multiplies square matrices on this CPU in each precision."""

import json
import time

import torch

SIDES = [512, 1024, 2048, 4096]
SECONDS_EACH = 1.5


def best_rate(dtype: torch.dtype) -> float:
    best = 0.0
    for side in SIDES:
        # Without instructions for it, one large product in bfloat16 can take minutes.
        if best and 2 * side**3 / best > SECONDS_EACH:
            break
        a, b, c = (torch.randn(side, side).to(dtype) for _ in range(3))
        end = time.perf_counter() + SECONDS_EACH
        while (start := time.perf_counter()) < end:
            torch.mm(a, b, out=c)
            best = max(best, 2 * side**3 / (time.perf_counter() - start))
    return best


print(json.dumps({"float32": best_rate(torch.float32), "bfloat16": best_rate(torch.bfloat16)}))
