"""A GRPO script for TRL. `with_rlhf.py` is the same one, ported."""

from datasets import Dataset
from task import brief, correct, rows
from trl import GRPOConfig, GRPOTrainer

config = GRPOConfig(
    output_dir="runs/trl",
    per_device_train_batch_size=32,
    num_generations=4,
    max_completion_length=16,
    max_steps=8,
    learning_rate=2e-5,
    lr_scheduler_type="constant",
    beta=0.01,
    reward_weights=[1.0, 0.5],
    bf16=False,
    logging_steps=1,
)
GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[correct, brief],
    args=config,
    train_dataset=Dataset.from_list(rows()),
).train()
