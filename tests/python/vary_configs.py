"""Saves tiny random classifiers with varied configs, and writes transformers' logits for each to logits.json."""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

IDS = [5 + (at * 7) % 50 for at in range(40)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
DECODERS = [
    {},
    {"is_causal": False},
    {"is_causal": True},
    {"head_dim": 8},
    {"num_key_value_heads": 1},
    {"attention_bias": True, "mlp_bias": True},
    {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.1},
    {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 7.0}},
    {"rope_scaling": {}, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    {"rope_scaling": {}, "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 16}},
    {"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 7.0}},
    {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 16}, "original_max_position_embeddings": 32},
    {"rope_scaling": LLAMA3, "max_position_embeddings": 64},
    {"rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_scaling": None, "rope_type": "llama3", "factor": 2.0},
    {"partial_rotary_factor": 0.5},
    {**WINDOW, "max_window_layers": 1},
    {**WINDOW, "max_window_layers": 2},
    {**WINDOW, "max_window_layers": 0, "layer_types": ["full_attention"] * 2},
    {**WINDOW, "max_window_layers": 2, "layer_types": ["sliding_attention"] * 2},
    {**WINDOW, "max_window_layers": 0, "sliding_window": None},
    {**WINDOW, "max_window_layers": 0, "sliding_window": 64, "max_position_embeddings": 64},
    {"sliding_window": 4, "attention_chunk_size": 4, "pretraining_tp": 2, "scale_attn_weights": False},
]
GPT2 = [
    {},
    {"is_causal": False},
    {"num_attention_heads": 2},
    {"num_hidden_layers": 1, "hidden_size": 32, "max_position_embeddings": 48},
    {"head_dim": 8, "num_key_value_heads": 1, "hidden_act": "relu", "rope_theta": 7.0},
    {"activation_function": "silu", "layer_norm_epsilon": 0.1, "n_inner": 24},
    {"scale_attn_weights": False},
    {"scale_attn_by_inverse_layer_idx": True},
    {"reorder_and_upcast_attn": True},
]
DISTILBERT = [
    {},
    {"is_causal": True},
    {"num_attention_heads": 4},
    {"activation": "relu", "hidden_act": "gelu", "layer_norm_eps": 0.1},
    {"activation": "gelu_new"},
    {"activation": "silu"},
    {"sinusoidal_pos_embds": True},
]
DEBERTA = [
    {},
    {"pos_att_type": "P2C | c2p", "norm_rel_ebd": "none|Layer_Norm"},
    {"pos_att_type": ["c2p"], "share_att_key": False},
    {"pos_att_type": ["p2c"], "share_att_key": False, "norm_rel_ebd": "none"},
    {"pos_att_type": None},
    {"position_buckets": -1},
    {"position_buckets": -1, "max_relative_positions": 6},
    {"max_relative_positions": 16},
    {"relative_attention": False, "position_biased_input": True, "type_vocab_size": 2},
    {"hidden_act": "gelu_new", "pooler_hidden_act": "relu", "layer_norm_eps": 0.1},
    {"hidden_act": None, "activation": "relu"},
    {"pooler_hidden_act": "tanh"},
    {"embedding_size": 8, "position_biased_input": True},
    {"conv_kernel_size": 3},
]

data = Path(sys.argv[1])
logits = {}
families = [(data / "reference/models" / name, DECODERS) for name in ["llama", "qwen2", "qwen3"]]
families += [(data / "reference/models/gpt2", GPT2)]
families += [(data / "classifiers/distilbert", DISTILBERT), (data / "classifiers/deberta", DEBERTA)]
hf.logging.disable_progress_bar()
torch.set_grad_enabled(False)
torch.manual_seed(0)
for source, variants in families:
    for number, changes in enumerate(variants):
        folder = Path(f"{source.name}-{number}")
        folder.mkdir()
        config = {**json.loads((source / "config.json").read_text()), **changes}
        config = {key: value for key, value in config.items() if value is not None or key == "sliding_window"}
        (folder / "config.json").write_text(json.dumps(config))
        try:
            model = hf.AutoModelForSequenceClassification.from_config(hf.AutoConfig.from_pretrained(folder))
            for parameter in model.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
            model.save_pretrained(folder)
            (folder / "config.json").write_text(json.dumps({**config, "architectures": [type(model).__name__]}))
            model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
            computed = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0].tolist()
            logits[str(folder)] = {"changes": changes, "logits": computed}
        except Exception as error:
            print(folder, changes, error, file=sys.stderr)
Path("logits.json").write_text(json.dumps({"ids": IDS, "models": logits}))
