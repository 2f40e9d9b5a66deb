"""Saves a model of about 200M random parameters, with SmolLM2's tokenizer. usage: random_model.py FAMILY FOLDER"""

import sys

import torch
import transformers as hf

family, folder = sys.argv[1:]
tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
common = {"vocab_size": len(tokenizer), "num_hidden_layers": 12, "tie_word_embeddings": True}
common |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
# Each config keeps its family's head size, and its fraction of active experts or of recurrent layers.
SHAPES = {
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 12,
        "linear_num_value_heads": 12,
    },
    "qwen4": {
        "model_type": "qwen4_text",
        "hidden_size": 768,
        "intermediate_size": 2560,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 12,
        "hc_lowrank": 120,
        "indexer_n_heads": 6,
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "hidden_size": 768,
        "intermediate_size": 2560,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 6,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": len(tokenizer),
        "hidden_size_per_layer_input": 64,
        "final_logit_softcapping": 30.0,
    },
    "nemotron_h": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-M-M*-M-M-M-M*-M-M-",
        "num_hidden_layers": 22,
        "hidden_size": 896,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "mamba_num_heads": 28,
        "n_groups": 2,
        "tie_word_embeddings": False,
    },
}
torch.manual_seed(0)
model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**common | SHAPES[family]))
print(f"{family} has {model.num_parameters() / 1e6:.0f}M parameters", file=sys.stderr)
model.save_pretrained(folder)
tokenizer.save_pretrained(folder)
