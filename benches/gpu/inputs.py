"""Makes randomly initialised models and synthetic prompts.

Third-party libraries are imported inside the functions, so a missing one fails only the parts that need it.
"""

import json
import random
import shutil
from pathlib import Path

from .harness import BUNDLE, Harness

ModelConfig = dict[str, object]

SMALL: ModelConfig = {
    "model_type": "qwen2",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 400,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
QWEN_05B = SMALL | {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_hidden_layers": 24,
    "vocab_size": 151936,
}
# Qwen3-8B's layers and vocabulary, with so few layers that PPO's models fit on one GPU.
QWEN3_8B_LAYERS = SMALL | {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "vocab_size": 151936,
}
QWEN3_SMALL = SMALL | {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 8}


def config_file(harness: Harness, name: str, sizes: ModelConfig) -> Path:
    (harness.work / name).mkdir(exist_ok=True)
    (harness.work / name / "config.json").write_text(json.dumps(sizes))
    return harness.work / name / "config.json"


def random_model(harness: Harness, name: str, sizes: ModelConfig) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = harness.work / name
    if not (folder / "model.safetensors").exists():
        config = AutoConfig.from_pretrained(config_file(harness, name, sizes))
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
        torch.cuda.empty_cache()
        for file in (BUNDLE / "models/llama").glob("tokenizer*.json"):
            shutil.copy(file, folder)
    return folder


def prompts(harness: Harness, count: int, terms: int = 30) -> Path:
    """Writes `count` prompts to a Parquet file. Each is a sum of between `terms // 3` and `terms` random numbers."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    path = harness.work / f"prompts-{count}-{terms}.parquet"
    lengths = [rng.randrange(terms // 3, terms) for _ in range(count)]
    sums = (" + ".join(str(rng.randrange(1000)) for _ in range(length)) for length in lengths)
    rows = [{"prompt": [{"role": "user", "content": text}], "reward_model": {"ground_truth": "0"}} for text in sums]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path
