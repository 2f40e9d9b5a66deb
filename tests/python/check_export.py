"""Checks that transformers and peft load each run's exports, and reproduce the log-probabilities that rlhf sampled."""

import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer, PreTrainedTokenizerFast


def load(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    assert model.dtype == torch.float32, (folder, report)
    return model


def with_adapter(kind, folder, **options):
    base = kind.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path, **options)
    return PeftModel.from_pretrained(base, folder).eval()


torch.set_grad_enabled(False)
for run in map(Path, sys.argv[1:]):
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    actors = [load(AutoModelForCausalLM, run / "model")]
    if actors[0].config.model_type == "qwen2":
        # AutoTokenizer would add the real Qwen2's normalizer, which the tiny model's tokenizer does not have.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(run / "model")
    critics = [load(AutoModelForTokenClassification, run / "critic")]
    if (run / "adapter").exists():
        actors.append(with_adapter(AutoModelForCausalLM, run / "adapter"))
        critics.append(with_adapter(AutoModelForTokenClassification, run / "critic_adapter", num_labels=1))

    worst = 0.0
    for row in pq.read_table(run / "sampled.parquet").to_pylist():
        if tokenizer.chat_template:
            prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        else:
            prompt = tokenizer.encode(row["prompt"][0]["content"])
        assert prompt == row["prompt_ids"], (run, row)
        ids = torch.tensor([prompt + row["response_ids"]])
        for actor in actors:
            log_probs = actor(input_ids=ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            chosen = log_probs.gather(1, ids[0, len(prompt) :, None])[:, 0]
            worst = max(worst, (chosen - torch.tensor(row["rollout_log_probs"])).abs().max().item())
        values = [critic(input_ids=ids).logits for critic in critics]
        assert values[0].shape == (*ids.shape, 1), run
        assert torch.allclose(values[0], values[-1], atol=1e-4), run
    # The tolerances are the reference data's: 1e-4 for the tiny models, and 1e-3 for real ones.
    assert worst < (1e-4 if actors[0].config.vocab_size < 1000 else 1e-3), (run, worst)
    print(run, "agrees within", worst)
