"""Writes some chats to chats.jsonl and chats.parquet, and renders them with each of TRL's templates into rendered.json.

For each template and chat, rendered.json lists the texts that are acceptable. That is usually just transformers' own.
If transformers fails on content that is missing or given in parts, or drops it, the list instead has its renderings of
the chat with that content replaced by plain strings. An empty list means that an error is expected.
"""

import datetime
import itertools
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": "It's <é>.", "parameters": parameters}}


def call(name, **arguments):
    return {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM = say("system", "Be brief.")
ASK = say("user", " Café, or 'tea'?\n")
AGAIN = say("user", "And then?")
RESULT = say("tool", "72", name="weigh", tool_call_id="call12345")
WEIGH = tool("weigh", what={"type": "string", "description": "A thing"}, step={"type": "number", "minimum": 1e-5})
PICK = tool(
    "pick",
    size={"type": "string", "description": "Which", "enum": ["S", "L"]},
    tags={"type": "array", "description": "Labels", "items": {"type": "string"}},
    box={"type": "object", "description": "Where", "properties": {"open": {"type": "boolean"}}},
)
CALLS = [call("weigh", what="bolts", step=1e-5), call("pick", size="S", tags=["a", "é"], box={"open": True})]
CHATS = [
    {"prompt": [ASK]},
    {"prompt": [SYSTEM, ASK]},
    {"prompt": [SYSTEM, ASK, say("assistant", "<think>\nHm.\n</think>\n\nTea."), AGAIN]},
    {"prompt": [ASK, say("assistant", "Tea.", reasoning_content="Hm."), AGAIN]},
    {"prompt": [ASK], "tools": [WEIGH]},
    {"prompt": [SYSTEM, ASK], "tools": [WEIGH, PICK]},
    {"prompt": [ASK, say("assistant", "Wait.", tool_calls=CALLS[:1]), RESULT], "tools": [WEIGH]},
    {"prompt": [ASK, say("assistant", "", tool_calls=CALLS), RESULT, RESULT], "tools": [WEIGH, PICK]},
    {"prompt": [ASK, say("assistant", None, tool_calls=CALLS[1:]), RESULT], "tools": [PICK]},
    {"prompt": [ASK, say("assistant", "First, ")]},
    # The remaining chats do not fit in one Parquet schema with those above.
    {"prompt": [ASK, {"role": "assistant", "tool_calls": CALLS[:1]}, RESULT, say("assistant", "72."), AGAIN]},
    {"prompt": [ASK], "tools": []},
    {"prompt": [say("user", parts("Uno", "Dos"))]},
    {"prompt": [say("system", parts("Cero")), say("user", parts("Uno")), say("assistant", parts("Dos")), AGAIN]},
    {"prompt": [ASK, say("assistant", parts("Uno", "Dos"))]},
]
IN_PARQUET = 10


def render(template, messages, tools):
    prefill = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not prefill, "continue_final_message": prefill}
    try:
        return tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)
    except Exception:
        return None


def right_texts(template, prompt, tools=None):
    own = render(template, prompt, tools)
    if any("reasoning_content" in message for message in prompt):
        # rlhf passes the reasoning in whichever field the template reads.
        spelt = [json.dumps(prompt).replace("reasoning_content", field) for field in ["reasoning", "thinking"]]
        texts = [text for text in [own, *(render(template, json.loads(each), tools) for each in spelt)] if text is not None]
        return [text for text in texts if "Hm." in text] or texts
    listed = [message for message in prompt if isinstance(message.get("content"), list)]
    if not listed:
        plain = [{**message, "content": message.get("content") or ""} for message in prompt]
        texts = [text for text in [own, render(template, plain, tools)] if text is not None]
        return sorted(texts, key=lambda text: text.count("None"))[:1]

    def is_whole(text):
        has_all = text is not None and all(part["text"] in text for message in listed for part in message["content"])
        return has_all and "'text':" not in text and '"text":' not in text

    def joined(roles):
        def plain(message):
            if message not in listed or message["role"] not in roles:
                return message
            return {**message, "content": "".join(part["text"] for part in message["content"])}

        return render(template, [plain(message) for message in prompt], tools)

    if is_whole(own):
        return [own]
    roles = [message["role"] for message in listed]
    texts = [joined(some) for count in range(len(roles)) for some in itertools.combinations(roles, count + 1)]
    return [text for text in texts if is_whole(text)] or [text for text in [own, *texts] if text is not None]


tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
columns = {name: [chat.get(name) for chat in CHATS[:IN_PARQUET]] for name in ["prompt", "tools"]}
pq.write_table(pa.table(columns), "chats.parquet")
rendered = {}
with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
    clock.now.return_value = datetime.datetime.fromisoformat(sys.argv[2])
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja")):
        rendered[str(path)] = [right_texts(path.read_text(), **chat) for chat in CHATS]
Path("rendered.json").write_text(json.dumps(rendered))
