"""Loads each run's exports with transformers and peft, and writes what they make of some tokens."""

import json
from pathlib import Path

import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM


def own_class(folder):
    return getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0], None)


def load(folder):
    model, report = own_class(folder).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and model.dtype == torch.float32, (folder, report)
    return model


def log_probs(model):
    return model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


given, found = json.loads(Path("input.json").read_text()), {}
ids = torch.tensor([given["tokens"]])
torch.set_grad_enabled(False)
for run in map(Path, given["runs"]):
    own = found[str(run)] = {"model": log_probs(load(run / "model"))}
    if (run / "adapter").exists():
        own["adapter"] = log_probs(AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32).eval())
    # Some families have no such class.
    if (run / "judge").exists() and own_class(run / "judge/model"):
        own["judge"] = load(run / "judge/model")(input_ids=ids, use_cache=False).logits[0].tolist()
Path("output.json").write_text(json.dumps(found))
