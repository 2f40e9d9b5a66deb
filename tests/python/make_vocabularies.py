"""Replaces tokenizer.json by a SentencePiece or a tiktoken vocabulary in the folders with those names.

expected.json has the ids that each library itself gives the text in the first argument.
"""

import base64
import json
import sys
from pathlib import Path

import sentencepiece
import tiktoken

TEXT = sys.argv[1]
# Unlike transformers' default pattern, this one splits numbers into single digits.
PATTERN = r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"
OWN_CODE = f"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer


class OwnTokenizer(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "tiktoken.model"}}

    def __init__(self, vocab_file: str, **options: object) -> None:
        ranks = load_tiktoken_bpe(vocab_file)
        special = {{"[EOS]": len(ranks)}}
        self.model = tiktoken.Encoding("own", pat_str={PATTERN!r}, mergeable_ranks=ranks, special_tokens=special)
        super().__init__(**options)

    def get_vocab(self) -> dict[str, int]:
        return self.model._special_tokens
"""


def write_sentencepiece(folder: Path) -> list[int]:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 10),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=295,
        byte_fallback=True,
        normalization_rule_name="identity",
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT)


def write_tiktoken(folder: Path) -> list[int]:
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"35", b"359"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_own.py").write_text(OWN_CODE)
    config = {"auto_map": {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "tokenizer_class": "OwnTokenizer"}))
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={}).encode(TEXT)


expected = {}
for name, write in [("sentencepiece", write_sentencepiece), ("tiktoken", write_tiktoken)]:
    Path(name, "tokenizer.json").unlink()
    expected[name] = write(Path(name))
Path("expected.json").write_text(json.dumps(expected))
