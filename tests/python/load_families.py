"""Loads each run's exports with transformers and peft, and writes their outputs for input.json's tokens."""

import json
from pathlib import Path

import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM, PeftModel

HASH_CONSTANTS = ("ngram_heads_offsets", "ngram_heads_vocab_sizes", "layer_multipliers")


def own_class(folder):
    return getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0], None)


def load(folder):
    model, report = own_class(folder).from_pretrained(folder, output_loading_info=True)
    # The tiny Qwen4 leaves out the constants of its n-gram hash, which transformers computes from the config.
    report["missing_keys"] = [name for name in report["missing_keys"] if not name.endswith(HASH_CONSTANTS)]
    assert not any(report.values()), (folder, report)
    assert model.dtype == torch.float32, (folder, report)
    return model


def load_adapter(folder):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    # peft's Auto class needs a causal language model class, and transformers has none for Mistral 3.
    if hf.AutoConfig.from_pretrained(base).model_type == "mistral3":
        return PeftModel.from_pretrained(load(base), folder)
    return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def log_probs(model):
    return model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


given = json.loads(Path("input.json").read_text())
found = {}
ids = torch.tensor([given["tokens"]])
torch.set_grad_enabled(False)
for run in map(Path, given["runs"]):
    own = found[str(run)] = {"model": log_probs(load(run / "model"))}
    if (run / "adapter").exists():
        own["adapter"] = log_probs(load_adapter(run / "adapter").eval())
    # transformers has no sequence classification class for some families.
    if (run / "judge").exists() and own_class(run / "judge/model"):
        own["judge"] = load(run / "judge/model")(input_ids=ids, use_cache=False).logits[0].tolist()
Path("output.json").write_text(json.dumps(found))
