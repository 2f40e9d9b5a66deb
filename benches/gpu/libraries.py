"""Measures NVIDIA's libraries through PyTorch, to help decide whether rlhf should use them.

When run as a module, it prints one measurement as JSON.
"""

import json
import os
import sys

from .harness import Harness, Skipped, json_lines


def libraries(harness: Harness) -> None:
    if harness.cpu:
        raise Skipped("it needs a GPU")
    for name in MEASUREMENTS:
        harness.run(name, sys.executable, "-m", "gpu.libraries", name)
        harness.record(**{name: json_lines(harness.log(name))})


def cudnn_attention() -> dict[str, float]:
    """Times cuDNN attention in microseconds, with Qwen3-8B's heads and 8,192 tokens.

    Compare the result with `attend at 8192` and its backward pass in the output of `rlhf doctor`.
    """
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.benchmark import Timer

    inputs = [
        torch.randn(1, heads, 8192, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in [32, 8, 8]
    ]

    def forward() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    output = forward()
    passes = {"forward": forward, "backward": lambda: torch.autograd.grad(output, inputs, output, retain_graph=True)}
    return {name: Timer("run()", globals={"run": run}).timeit(20).mean * 1e6 for name, run in passes.items()}


def cublas_rows_are_equal() -> dict[str, float]:
    """Tests whether cuBLAS without a workspace gives a row the same bits in GEMMs of 8, 256 and 8,192 rows.

    The sampler could match the trainer bit for bit only if it does.
    """
    os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":0:0", "CUBLASLT_WORKSPACE_SIZE": "0"}
    import torch

    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    equal: dict[str, float] = {}
    for inputs, outputs in [(4096, 6144), (4096, 24576), (12288, 4096)]:
        x = torch.randn(8192, inputs, device="cuda", dtype=torch.bfloat16)
        weight = torch.randn(outputs, inputs, device="cuda", dtype=torch.bfloat16)
        first_rows = [(x[:rows] @ weight.T)[:8] for rows in [8, 256, 8192]]
        equal[f"{inputs}x{outputs}"] = all(torch.equal(first_rows[0], other) for other in first_rows)
    return equal


MEASUREMENTS = {measure.__name__: measure for measure in [cudnn_attention, cublas_rows_are_equal]}

if __name__ == "__main__":
    print(json.dumps(MEASUREMENTS[sys.argv[1]]()))
