"""Multi-turn peer: TRL's GRPOTrainer with the calculator's tool and reward. Prints one JSON line a step."""

import argparse
import json
import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from step_timer import StepTimer
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--model", required=True)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--prompts", type=int, default=4)
parser.add_argument("--n", type=int, default=8)
parser.add_argument("--micro-batch", type=int, default=4)
parser.add_argument("--bf16", action="store_true", help="mixed precision on the CPU too")
args = parser.parse_args()
example = runpy.run_path(str(Path(__file__).parents[2] / "examples/calculator/tools.py"))


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [example["compute_score"](truth, {"messages": chat}) for chat, truth in zip(completions, answer)]


rows = [json.loads(line) for line in args.data.read_text().splitlines()[: args.steps * args.prompts]]
with tempfile.TemporaryDirectory() as out:
    config = GRPOConfig(
        output_dir=out,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        bf16=args.bf16,
        gradient_checkpointing=False,
        max_steps=args.steps,
        num_generations=args.n,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.prompts * args.n // args.micro_batch,
        max_completion_length=96,
        max_tool_calling_iterations=1,
        beta=0.001,
        learning_rate=1e-6,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list([{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    trainer = GRPOTrainer(args.model, reward, config, dataset, tools=[example["calculate"]], callbacks=[StepTimer()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
