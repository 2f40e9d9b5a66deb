"""verl's tools, called as its tool agent calls them and with the same texts for the model."""

import asyncio
import importlib
import importlib.util
import os
import sys
import uuid
from types import SimpleNamespace
from typing import Any

import rlhf_verl_stand_in
from rlhf_common import describe, import_from


class VerlTools:
    def __init__(self, setup: "dict[str, Any]") -> None:
        if importlib.util.find_spec("verl") is None:
            rlhf_verl_stand_in.install()
        self.schemas = importlib.import_module("verl.tools.schemas")
        self.functions = importlib.import_module("verl.tools.function_tool")
        self.listed = setup["verl_tools"] or []
        if setup["verl_config"]:
            sys.path.append(os.path.dirname(setup["verl_config"]))
        if setup["verl_functions"]:
            import_from(setup["verl_functions"], "verl_functions")
        self.tools: "dict[str, Any]" = {}

    def class_of(self, entry: "dict[str, Any]") -> Any:
        module, _, name = entry["class_name"].rpartition(".")
        return getattr(importlib.import_module(module), name)

    def build(self) -> "dict[str, Any]":
        def tool(entry: "dict[str, Any]") -> Any:
            config, schema = entry.get("config") or {}, entry.get("tool_schema")
            if config.get("type", "native") != "native":
                raise ValueError(f"{entry['class_name']} has the type {config['type']}; only `native` is supported")
            schema = schema and self.schemas.OpenAIFunctionToolSchema.model_validate(schema)
            return self.class_of(entry)(config=config, tool_schema=schema)

        registry = self.functions.FUNCTION_TOOL_REGISTRY
        tools = [tool(entry) for entry in self.listed] + [registry[name] for name in sorted(registry)]
        if len({tool.name for tool in tools}) < len(tools):
            raise ValueError("two tools have one name; rename one")
        return {tool.name: tool for tool in tools}

    def describe(self) -> "dict[str, Any]":
        schemas = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in self.build().values()]
        modules = [sys.modules[self.class_of(entry).__module__] for entry in self.listed]
        return {"tools": schemas, "files": [module.__file__ for module in modules]}

    def reset(self, row: "dict[str, Any]", extra_info: Any, tools: "list[str]", **_: Any) -> None:
        self.tools = self.tools or self.build()
        self.offered = tools
        arguments = (extra_info if isinstance(extra_info, dict) else {}).get("tools_kwargs") or {}
        self.state = SimpleNamespace(messages=[], tools_kwargs=arguments, request_id=uuid.uuid4().hex, metrics={})
        vars(self.state).update(extra_fields={}, turn_scores=[], tool_rewards=[], user_turns=0, assistant_turns=0)

    async def call(self, calls: "list[dict[str, Any]]", messages: "list[Any]") -> "list[dict[str, Any]]":
        self.state.messages = messages
        self.state.assistant_turns += 1
        results = await asyncio.gather(*(self.call_one(**call) for call in calls))
        self.state.tool_rewards += [reward for _, reward in results if reward is not None]
        self.state.user_turns += 1
        return [result for result, _ in results]

    async def call_one(self, name: str, arguments: "dict[str, Any]") -> "tuple[dict[str, Any], Any]":
        if name not in self.offered:
            text = f"Unknown function '{name}'. Available tools: {self.offered}"
            return {"text": text, "error": f"there is no tool `{name}`"}, 0.0
        tool, instance = self.tools[name], None
        try:
            if isinstance(tool, self.functions.FunctionTool):
                response, reward, _ = self.functions.normalize_function_tool_return(await tool.call(arguments))
            else:
                given = self.state.tools_kwargs.get(name) or {}
                instance, _ = await tool.create(create_kwargs=given.get("create_kwargs") or {})
                response, reward, _ = await tool.execute(instance, arguments, agent_data=self.state)
        except Exception as error:
            return {"text": f"Error executing tool '{name}': {error}", "error": f"`{name}`: {describe(error)}"}, 0.0
        finally:
            if instance:
                await tool.release(instance)
        if response.image or response.video:
            raise ValueError(f"`{name}` gave an image or a video, and rlhf reads text only")
        return {"text": response.text or ""}, reward

    def finish(self, **_: Any) -> "dict[str, Any]":
        lists = {"tool_rewards": self.state.tool_rewards, "turn_scores": self.state.turn_scores}
        return {"extra_info": {**self.state.extra_fields, **lists}}
