"""Writes a Llama model's weights as float32 GGUF, for timing llama.cpp.

The RoPE dimensions are left in transformers' order. The model therefore takes the same time to run, but its output is
meaningless.
"""

import json
import sys

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, path = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
config = model.config
writer = gguf.GGUFWriter(path, "llama")
writer.add_context_length(config.max_position_embeddings)
writer.add_embedding_length(config.hidden_size)
writer.add_block_count(config.num_hidden_layers)
writer.add_feed_forward_length(config.intermediate_size)
writer.add_head_count(config.num_attention_heads)
writer.add_head_count_kv(config.num_key_value_heads)
writer.add_layer_norm_rms_eps(config.rms_norm_eps)
writer.add_vocab_size(config.vocab_size)
tokenizer = json.loads(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())["model"]
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
writer.add_token_merges([" ".join(pair) for pair in tokenizer["merges"]])
writer.add_eos_token_id(config.eos_token_id)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for key, tensor in model.named_parameters():
    writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), tensor.detach().numpy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
