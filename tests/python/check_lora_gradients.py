"""Checks, for each adapter's folder, that peft's gradients of the loss in `case.json` equal those that rlhf stored."""

import json
import sys
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

for folder in map(Path, sys.argv[1:]):
    config = PeftConfig.from_pretrained(folder)
    case = json.loads((folder / "case.json").read_text())
    is_critic = config.task_type == "TOKEN_CLS"
    kind = AutoModelForTokenClassification if is_critic else AutoModelForCausalLM
    model = PeftModel.from_pretrained(kind.from_pretrained(config.base_model_name_or_path), folder, is_trainable=True)
    ids = torch.tensor([case["tokens"]])
    logits = model.eval()(input_ids=ids).logits[0, :-1]
    outputs = logits if is_critic else logits.log_softmax(-1).gather(1, ids[0, 1:, None])
    (outputs[:, 0] * torch.tensor(case["weights"])).sum().backward()

    ours = load_file(folder / "gradients.safetensors")
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            got = ours.pop(name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", ""))
            assert 0 < parameter.grad.norm(), name
            assert (got - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), name
    assert not ours, list(ours)
    print(folder, "agrees")
