"""SFT and DPO peers: TRL's own trainers, on rows of JSON. Prints one JSON line a step."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from step_timer import StepTimer
from transformers import PrinterCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--objective", choices=["sft", "dpo"], required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--micro-batch", type=int, required=True)
parser.add_argument("--lora-rank", type=int, default=0)
parser.add_argument("--bf16", action="store_true", help="mixed precision on the CPU too")
args = parser.parse_args()

rows = [json.loads(line) for line in args.data.read_text().splitlines()[: args.steps * args.batch]]
Config, Trainer = {"sft": (SFTConfig, SFTTrainer), "dpo": (DPOConfig, DPOTrainer)}[args.objective]
with tempfile.TemporaryDirectory() as out:
    config = Config(
        output_dir=out,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        bf16=args.bf16,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        max_steps=args.steps,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.batch // args.micro_batch,
        learning_rate=1e-6,
        max_length=None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=args.lora_rank, target_modules="all-linear") if args.lora_rank else None
    data = Dataset.from_list(rows)
    trainer = Trainer(args.model, args=config, train_dataset=data, peft_config=lora, callbacks=[StepTimer()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
