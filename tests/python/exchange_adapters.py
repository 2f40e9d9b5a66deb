"""Loads each run's adapter through peft's Auto class, and saves a new peft adapter for the same base model.

It reads the runs and some tokens from input.json, and writes both adapters' log-probabilities to output.json.
"""

import json
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model


def log_probs(model):
    logits = model.eval()(input_ids=ids, use_cache=False).logits
    return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


given = json.loads(Path("input.json").read_text())
found = {}
ids = torch.tensor([given["tokens"]])
torch.manual_seed(0)
torch.set_grad_enabled(False)
for run in given["runs"]:
    model = AutoPeftModelForCausalLM.from_pretrained(f"{run}/adapter", dtype=torch.float32)
    found[f"{run}/adapter"] = log_probs(model)
    base = model.unload()
    # The pattern selects the language model's output projections, which every family has.
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=r"(?!.*vis).*\.(o_proj|out_proj)", init_lora_weights=False)
    theirs = get_peft_model(base, config)
    theirs.save_pretrained(f"{run}-theirs")
    found[f"{run}-theirs"] = log_probs(theirs)
Path("output.json").write_text(json.dumps(found))
