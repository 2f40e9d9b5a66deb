"""Loads each run's exports with transformers and peft, and writes their outputs for input.json's tokens."""

import json
from pathlib import Path

import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM


def own_class(folder):
    return getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0], None)


def load(folder):
    model, report = own_class(folder).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    assert model.dtype == torch.float32, (folder, report)
    return model


def log_probs(model):
    return model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


given = json.loads(Path("input.json").read_text())
found = {}
ids = torch.tensor([given["tokens"]])
torch.set_grad_enabled(False)
for run in map(Path, given["runs"]):
    own = found[str(run)] = {"model": log_probs(load(run / "model"))}
    if (run / "adapter").exists():
        own["adapter"] = log_probs(AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32).eval())
    # transformers has no sequence classification class for some families.
    if (run / "judge").exists() and own_class(run / "judge/model"):
        own["judge"] = load(run / "judge/model")(input_ids=ids, use_cache=False).logits[0].tolist()
Path("output.json").write_text(json.dumps(found))
