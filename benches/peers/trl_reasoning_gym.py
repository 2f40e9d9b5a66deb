"""TRL's GRPOTrainer on questions with one right answer. It prints a JSON line for each step, and stops at an accuracy."""

import argparse
import json
import tempfile

import torch
from datasets import Dataset
from step_timer import StepTimer
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("held_out")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--val-every", type=int, required=True)
parser.add_argument("--target", type=float, required=True)
parser.add_argument("--micro-batch", type=int, default=16)
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()

MAX_NEW_TOKENS = 6


def exact_match(completions: list, ground_truth: list[str], **_) -> list[float]:
    return [float(c[0]["content"].strip().lower() == truth.lower()) for c, truth in zip(completions, ground_truth)]


def truncation_penalty(completion_ids: list[list[int]], **_) -> list[float]:
    return [-float(ids[-1] != trainer.processing_class.eos_token_id) for ids in completion_ids]


class Validation(TrainerCallback):
    def on_step_end(self, _, state, control, model, processing_class, **__) -> None:
        if state.global_step % args.val_every:
            return
        held_out = Dataset.from_json(args.held_out)[:]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
        inputs = processing_class.apply_chat_template(held_out["prompt"], **options)
        with torch.no_grad():
            outputs = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False, use_cache=True)
        texts = processing_class.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        scores = exact_match([[{"content": text}] for text in texts], held_out["ground_truth"])
        accuracy = sum(scores) / len(scores)
        print(json.dumps({"accuracy": accuracy}), flush=True)
        control.should_training_stop |= accuracy >= args.target


with tempfile.TemporaryDirectory() as out:
    config = GRPOConfig(
        output_dir=out,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=args.bf16,
        gradient_checkpointing=False,
        max_steps=args.steps,
        num_generations=8,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=64 // args.micro_batch,
        max_completion_length=MAX_NEW_TOKENS,
        beta=0,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    callbacks = [StepTimer(), Validation()]
    rewards = [exact_match, truncation_penalty]
    trainer = GRPOTrainer(args.model, rewards, config, Dataset.from_json(args.train), callbacks=callbacks)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
