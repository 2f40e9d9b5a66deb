"""The environment `openenv:URL`. This agent shows the model each observation, and takes its reply as the next action.

The reply is constrained to the server's schema of actions. A server that offers tools gets the model's tool calls
instead. Each step's reward is the score of its turn.
"""

import contextlib
import json
import time
import urllib.error
import urllib.request
from typing import Any

HELD_OUT_ROWS = 64
MAX_MESSAGE_BYTES = 8 << 20
CAPACITY_POLL_SECONDS = 0.05


class AtCapacityError(Exception):
    pass


class InvalidActionError(Exception):
    """The action fits the schema, but not the server's own validation."""


class Session:
    """One WebSocket to the server, which holds one instance of the environment."""

    def __init__(self, url: str) -> None:
        from websockets.sync.client import connect

        self.url = url
        self.socket = connect("ws" + url.removeprefix("http") + "/ws", max_size=MAX_MESSAGE_BYTES, ping_interval=None)

    def request(self, kind: str, **fields: Any) -> Any:
        from websockets import ConnectionClosed

        # A full server says so and hangs up at once, and its message can still be read.
        with contextlib.suppress(ConnectionClosed):
            self.socket.send(json.dumps({"type": kind, **fields}))
        try:
            reply = json.loads(self.socket.recv())
        except ConnectionClosed as error:
            raise RuntimeError(f"the server at {self.url} hung up during `{kind}`: {error}") from None
        if reply["type"] != "error":
            return reply["data"]
        if reply["data"].get("code") == "CAPACITY_REACHED":
            raise AtCapacityError
        # If a validator of the action raises an error, OpenEnv fails to serialize that, and reports this failure instead.
        is_invalid = (
            reply["data"].get("code") == "VALIDATION_ERROR" or "serialize unknown type" in reply["data"]["message"]
        )
        if kind == "step" and is_invalid:
            raise InvalidActionError
        raise RuntimeError(f"the server at {self.url} refused `{kind}`: {reply['data']}")

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.socket.send(json.dumps({"type": "close"}))
        self.socket.close()


def as_text(observation: Any) -> str:
    """Returns an observation as JSON, without its empty fields. A single text field stands for itself."""
    if not isinstance(observation, dict):
        return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)
    fields = {
        name: value for name, value in observation.items() if name != "metadata" and value not in (None, "", [], {})
    }
    values = list(fields.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(fields, ensure_ascii=False)


def tool_result_text(observation: "dict[str, Any]") -> str:
    result = observation.get("error") or observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", "") for part in result["content"])
    return as_text(result)


def complete(base_url: str, api_key: str, body: "dict[str, Any]") -> Any:
    """Returns the model's choice, or None if the episode has reached one of its limits."""
    headers = {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)["choices"][0]
    except urllib.error.HTTPError as rejection:
        error = json.load(rejection)["error"]
        if error["code"] == "context_length_exceeded":
            return None
        raise RuntimeError(error["message"]) from None


class OpenEnv:
    def __init__(self, url: str, setup: "dict[str, Any]") -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError("it needs the URL of a running server, as in openenv:http://localhost:8000")
        self.url = url.rstrip("/")
        self.reset_arguments = setup["environment_args"]
        self.max_episodes = setup["max_episodes"]
        with urllib.request.urlopen(f"{self.url}/schema") as response:
            self.action_schema = json.load(response)["action"]
        properties = self.action_schema.get("properties", {})
        properties.pop("metadata", None)
        self.has_tools = "tool_name" in properties

    def describe(self) -> "dict[str, Any]":
        """Also finds how many sessions the server accepts, which by default is one."""
        accepted = 0
        with contextlib.ExitStack() as sessions, contextlib.suppress(AtCapacityError):
            while accepted < self.max_episodes:
                sessions.enter_context(contextlib.closing(Session(self.url))).request("state")
                accepted += 1
        return {"rows": {"train": None, "validation": HELD_OUT_ROWS}, "max_episodes": max(accepted, 1)}

    def row(self, index: int, seed: int, is_held_out: bool) -> "dict[str, Any]":
        """A row is the seed of an episode. The lowest seeds are held out."""
        return {"data_source": "openenv", "seed": index if is_held_out else HELD_OUT_ROWS + seed}

    def run(self, row: "dict[str, Any]", base_url: str, api_key: str, **_: Any) -> Any:
        if not isinstance(row.get("seed"), int):
            raise ValueError("a file's rows need an integer column `seed`, with which the environment is reset")
        # Another rank may hold the server's last session. `rollout.timeout` ends the wait.
        while True:
            with contextlib.closing(Session(self.url)) as session, contextlib.suppress(AtCapacityError):
                first = session.request("reset", data={"seed": row["seed"], **self.reset_arguments})
                return self.play(session, first["observation"], base_url, api_key)
            time.sleep(CAPACITY_POLL_SECONDS)

    def play(self, session: Session, observation: Any, base_url: str, api_key: str) -> Any:
        if self.has_tools:
            tools = session.request("step", data={"type": "list_tools"})["observation"]["tools"]
            functions = [
                {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]} for t in tools
            ]
            options: "dict[str, Any]" = {
                "tools": [{"type": "function", "function": function} for function in functions]
            }
            # These servers often put the task in the metadata, having no other field for it.
            text = as_text({**observation, **observation.get("metadata", {})})
        else:
            options = {"response_format": {"type": "json_schema", "json_schema": {"schema": self.action_schema}}}
            schema = json.dumps(self.action_schema, ensure_ascii=False)
            text = f"{as_text(observation)}\n\nReply with your action, as JSON with this schema: {schema}"
        messages = [{"role": "user", "content": text}]
        turn_scores = []
        is_done = False
        while not is_done and (choice := complete(base_url, api_key, {"messages": messages, **options})):
            messages.append(choice["message"])
            turn_scores.append(0.0)
            if choice["finish_reason"] == "length" or (self.has_tools and not choice["message"].get("tool_calls")):
                break
            for action, answer in self.actions(choice["message"]):
                try:
                    step = session.request("step", data=action)
                except InvalidActionError:
                    return {"turn_scores": turn_scores, "done": False, "invalid_action": True}
                turn_scores[-1] += step["reward"] or 0.0
                content = (tool_result_text if self.has_tools else as_text)(step["observation"])
                messages.append({**answer, "content": content})
                if is_done := step["done"]:
                    break
        return {"turn_scores": turn_scores, "done": is_done, "invalid_action": False}

    def actions(self, reply: "dict[str, Any]") -> "list[tuple[Any, dict[str, str]]]":
        """Returns each action in a reply, with the fields of the message that will hold its observation."""
        if not self.has_tools:
            return [(json.loads(reply["content"]), {"role": "user"})]
        actions = []
        for call in reply["tool_calls"]:
            function = call["function"]
            action = {
                "type": "call_tool",
                "tool_name": function["name"],
                "arguments": json.loads(function["arguments"]),
            }
            actions.append((action, {"role": "tool", "tool_call_id": call["id"]}))
        return actions
