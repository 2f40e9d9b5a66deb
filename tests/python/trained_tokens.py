"""Generates chats, and writes transformers' tokens and assistant masks for them under each of TRL's stock templates."""

import itertools
import json
import random
import sys
from pathlib import Path

import transformers
import trl

draw = random.Random(0)
numbers = itertools.count(100)


def generate(has_system, has_calls, reasoning):
    """Returns a row with a random chat, and the unique words that make up its content."""
    words = []

    def word(kind):
        words.append(f"{kind}x{next(numbers)}x")
        return words[-1]

    messages = [{"role": "system", "content": word("U")}] if has_system else []
    rounds = draw.randint(2, 4)
    for left in reversed(range(rounds)):
        messages.append({"role": "user", "content": word("U")})
        for _ in range(draw.randint(1, 2) if has_calls else 0):
            name = f"call{next(numbers)}00"
            call = {"id": name, "type": "function", "function": {"name": "look", "arguments": {"at": word("A")}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "name": "look", "tool_call_id": name, "content": word("T")})
        reply = {"role": "assistant", "content": word("A")}
        if reasoning == "tags":
            reply["content"] = f"<think>\n{word('R' if left else 'A')}\n</think>\n\n{reply['content']}"
        elif reasoning:
            reply[reasoning] = word("R" if left else "A")
        messages.append(reply)
    row = {"messages": messages}
    if has_calls:
        parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}, "required": ["at"]}
        row["tools"] = [{"type": "function", "function": {"name": "look", "description": word("U"), "parameters": parameters}}]
    return row, words


def rendered(template, row, words):
    given = {"conversation": row["messages"], "tools": row.get("tools"), "chat_template": template}
    try:
        text = tokenizer.apply_chat_template(**given, tokenize=False)
    except Exception:
        return {"is_whole": False}
    found = {"is_whole": all(word in text or word[0] == "R" for word in words)}
    if "endgeneration" in template:
        tokens = tokenizer.apply_chat_template(**given, return_dict=True, return_assistant_tokens_mask=True)
        found |= {"ids": tokens["input_ids"], "mask": [bool(flag) for flag in tokens["assistant_masks"]]}
    return found


tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
kinds = itertools.product([False, True], [None, "tags", "reasoning_content", "thinking"])
chats = [generate(draw.random() < 0.5, *kind) for kind in kinds]
Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row, _ in chats))
paths = sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
templates = {str(path): [rendered(path.read_text(), *chat) for chat in chats] for path in paths}
Path("trained.json").write_text(json.dumps({"words": [words for _, words in chats], "templates": templates}))
