#!/usr/bin/env python3
"""Measures the time, the memory and the error of a LoRA step on a base model in each weight format.

The step is offline, on responses that the unquantised model sampled, so its rollout correction metrics compare the
quantised model with the original. See docs/performance.md.
"""

import argparse
import tempfile
from pathlib import Path

from compare import build, json_lines, measure, print_row

FORMATS = {"as stored": [], "`model.int8`": ["model.int8=true"], "`model.int4`": ["model.int4=true"]}
RESPONSES = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.parquet")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--binary", help="the rlhf to measure; by default this checkout is built")
    args = parser.parse_args()
    binary = args.binary or build()
    common = [f"model.path={args.model}", "data.max_response_length=64"]

    print_row("Weights", "Seconds", "Peak memory, GB", "KL, in nats per token", "Standard deviation of the ratio")
    print_row(*["---"] * 5)
    with tempfile.TemporaryDirectory() as folder:
        samples = Path(folder) / "samples.parquet"
        prompts = [f"data.train_files={args.data / 'train.parquet'}", f"data.train_max_samples={RESPONSES}"]
        measure(binary, "rollout", *common, *prompts, "--out", samples)
        step = f"data.train_files={samples} data.batch_size={RESPONSES} model.lora_rank=16 trainer.steps=1"
        step += " actor.recompute=false checkpoint.at_end=false --plugin reinforce_plus_plus"
        for name, settings in FORMATS.items():
            with tempfile.TemporaryDirectory() as out:
                peak_gb = measure(binary, "train", *common, *step.split(), *settings, "--out", out).peak_gb
                [metrics] = json_lines((Path(out) / "metrics.jsonl").read_text())
            errors = [f"{metrics['rollout_corr/k3_kl']:.4f}", f"{metrics['rollout_corr/rollout_is_std']:.3f}"]
            print_row(name, f"{metrics['timing_s/step']:.1f}", f"{peak_gb:.1f}", *errors)


if __name__ == "__main__":
    main()
