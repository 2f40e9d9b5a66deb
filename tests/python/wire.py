"""A minimal chat completions client for the tests' agents. It needs only the standard library."""

import json
import urllib.request

ADD = {"type": "object", "properties": {"a": {"type": "integer", "description": "It."}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": ADD}}]


def ask(base_url, api_key, messages, retries=0, **more):
    body = json.dumps({"messages": messages, "return_token_ids": True, **more}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "X-Stainless-Retry-Count": str(retries)}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]


def user(text):
    return {"role": "user", "content": text}


def use_tools(data, base_url, api_key):
    messages = [user(data["prompt"])]
    while True:
        reply = ask(base_url, api_key, messages, tools=TOOLS, temperature=0.3)["message"]
        if not reply.get("tool_calls"):
            return reply["content"]
        result = json.loads(reply["tool_calls"][0]["function"]["arguments"])["a"] + 1
        messages += [reply, {"role": "tool", "content": str(result)}]
