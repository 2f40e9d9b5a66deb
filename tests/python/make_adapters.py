"""Creates peft adapters for the tiny models, and for each one a stored trajectory with peft's own log-probabilities."""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
tokens = torch.tensor([[at * 37 % 384 for at in range(1, 20)]])
for name, base, options in [
    ("listed", "llama", {"target_modules": ["q_proj", "down_proj", "of_another_family"]}),
    ("pattern", "qwen3", {"target_modules": r".*1\.self_attn\.[kv]_proj", "use_rslora": True}),
    ("layers", "qwen2", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
    ("all", "gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
]:
    config = LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=5, init_lora_weights=False, **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(f"models/{base}"), config).eval()
    model.save_pretrained(name)
    log_probs = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    row = {"prompt_ids": tokens[0, :1].tolist(), "response_ids": tokens[0, 1:].tolist(), "reward": 1}
    with open(f"{name}.jsonl", "w") as file:
        print(json.dumps({**row, "rollout_log_probs": log_probs.tolist()}), file=file)
