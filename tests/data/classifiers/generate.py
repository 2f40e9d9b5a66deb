"""Writes two tiny random encoders, and transformers' scores for them and for the tiny decoder reward model.

Run it with `benches/peers/run tests/data/classifiers/generate.py`.
"""

import json
import os
import string
from pathlib import Path

import torch
import transformers as hf

os.chdir(Path(__file__).parent)
PROMPT = "Say it."
RESPONSES = ["a", "Good, very good!", "It was DULL, café and all.", "b", "No. " * 5]
PIECES = [*string.ascii_lowercase, *".,!"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "it", *PIECES, *(f"##{p}" for p in PIECES[:26])]


def save(name, model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(name)


common = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 64}
torch.manual_seed(0)
labels = {0: "NEGATIVE", 1: "POSITIVE"}
config = hf.DistilBertConfig(dim=16, hidden_dim=24, n_layers=2, n_heads=2, id2label=labels, **common)
save("distilbert", hf.DistilBertForSequenceClassification(config))
Path("distilbert/vocab.txt").write_text("\n".join(VOCABULARY) + "\n")

# These settings are DeBERTa-v3's.
relative = {"relative_attention": True, "position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
config = hf.DebertaV2Config(
    num_hidden_layers=2,
    num_labels=3,
    pos_att_type=["p2c", "c2p"],
    position_biased_input=False,
    **relative,
    **sizes,
    **common,
)
save("deberta", hf.DebertaV2ForSequenceClassification(config))
hf.BertTokenizer.from_pretrained("distilbert").save_pretrained("deberta")


def scores(folder, encode, pick):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = [torch.tensor([encode(tokenizer, response)]) for response in RESPONSES]
    return [pick(model(input_ids=ids).logits[0]).item() for ids in inputs]


def chat(tokenizer, response):
    messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": response}]
    return tokenizer.apply_chat_template(messages, return_dict=False)


def text(tokenizer, response):
    return tokenizer.encode(f"{PROMPT}\n{response}")


def pair(tokenizer, response):
    return tokenizer.encode(PROMPT, response)


decoder = "../reference/models/llama_reward"
key = "reward.model"
cases = {
    f"{key}.path=models/llama_reward": scores(decoder, chat, lambda logits: logits[0]),
    f"{key}.path=models/llama_reward {key}.input=text {key}.probability=true": scores(decoder, text, torch.sigmoid),
    f"{key}.path=classifiers/distilbert": scores("distilbert", text, lambda logits: logits[1]),
    f"{key}.path=classifiers/distilbert {key}.input=response {key}.label=negative {key}.probability=true": scores(
        "distilbert", lambda tokenizer, response: tokenizer.encode(response), lambda logits: logits.softmax(0)[0]
    ),
    f"{key}.path=classifiers/deberta {key}.label=2": scores("deberta", text, lambda logits: logits[2]),
    f"{key}.path=classifiers/deberta {key}.label=0 {key}.input=pair": scores("deberta", pair, lambda logits: logits[0]),
}
Path("expected.json").write_text(json.dumps({"responses": RESPONSES, "scores": cases}, indent=1) + "\n")
