"""Runs verl's tools as its tool agent loop does, and gives the model the same texts."""

import asyncio
import importlib
import importlib.util
import json
import os
import sys
import uuid
from types import SimpleNamespace
from typing import Any

import rlhf_verl_stand_in
from rlhf_common import describe_error, import_from
from rlhf_mcp import McpServerError, McpTool, mcp_tools


def tool_class(entry: "dict[str, Any]") -> Any:
    """Imports the class that an entry of verl's tool config names."""
    module, _, name = entry["class_name"].rpartition(".")
    return getattr(importlib.import_module(module), name)


def is_mcp(entry: "dict[str, Any]") -> bool:
    return bool((entry.get("config") or {}).get("type") == "mcp")


def selected_mcp_tools(entry: "dict[str, Any]", config_path: str) -> "list[McpTool]":
    """Returns the tools of an MCP entry. Their results are passed on as the server's text."""
    if not entry["class_name"].startswith("verl.tools.mcp"):
        raise ValueError(f"{entry['class_name']} is a class of your own for MCP; name verl's MCPBaseTool instead")
    path = entry["mcp"]["mcp_servers_config_path"]
    # verl resolves the path from the working directory.
    if not os.path.exists(path):
        path = os.path.join(os.path.dirname(config_path), path)
    with open(path, "rb") as file:
        tools = mcp_tools(json.load(file))
    names = entry["mcp"].get("tool_selected_list") or list(tools)
    for name in set(names) - set(tools):
        raise ValueError(f"no MCP server in {path} has the tool `{name}`; they have {', '.join(tools)}")
    return [tools[name] for name in names]


class VerlTools:
    def __init__(self, setup: "dict[str, Any]") -> None:
        if importlib.util.find_spec("verl") is None:
            rlhf_verl_stand_in.install()
        self.schemas_module = importlib.import_module("verl.tools.schemas")
        self.function_tool_module = importlib.import_module("verl.tools.function_tool")
        entries = setup["verl_tools"] or []
        self.config_entries = [entry for entry in entries if not is_mcp(entry)]
        mcp_entries = filter(is_mcp, entries)
        self.mcp_tools = [tool for entry in mcp_entries for tool in selected_mcp_tools(entry, setup["verl_config"])]
        if setup["verl_config"]:
            sys.path.append(os.path.dirname(setup["verl_config"]))
        if setup["verl_functions"]:
            # Importing the file registers its function tools.
            import_from(setup["verl_functions"], "verl_functions")
        # Each worker creates its own tool objects, for its first episode.
        self.tools: "dict[str, Any]" = {}

    def create_tool(self, entry: "dict[str, Any]") -> Any:
        config = entry.get("config") or {}
        if config.get("type", "native") != "native":
            raise ValueError(f"{entry['class_name']} has the type {config['type']}; it must be `native` or `mcp`")
        schema = entry.get("tool_schema")
        if schema:
            schema = self.schemas_module.OpenAIFunctionToolSchema.model_validate(schema)
        return tool_class(entry)(config=config, tool_schema=schema)

    def create_tools(self) -> "dict[str, Any]":
        registry = self.function_tool_module.FUNCTION_TOOL_REGISTRY
        tools = [self.create_tool(entry) for entry in self.config_entries]
        tools += [registry[name] for name in sorted(registry)]
        tools += self.mcp_tools
        by_name = {tool.name: tool for tool in tools}
        if len(by_name) < len(tools):
            raise ValueError("two tools have the same name; rename one")
        return by_name

    def describe(self) -> "dict[str, Any]":
        """Returns the fields of Rust's `TaskDescription`."""
        tools = [tool for tool in self.create_tools().values() if not isinstance(tool, McpTool)]
        schemas = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools]
        schemas += [tool.schema for tool in self.mcp_tools]
        modules = [sys.modules[tool_class(entry).__module__] for entry in self.config_entries]
        return {"tools": schemas, "files": [module.__file__ for module in modules]}

    def reset(self, extra_info: Any, tools: "list[str]", **_: Any) -> None:
        """Starts an episode. `tools` has the names of those that its row is offered."""
        if not self.tools:
            self.tools = self.create_tools()
        self.offered_names = tools
        tools_kwargs = extra_info.get("tools_kwargs") if isinstance(extra_info, dict) else None
        # This stands in for verl's `AgentData`, which tools get as `agent_data`.
        self.agent_data = SimpleNamespace(
            messages=[],
            tools_kwargs=tools_kwargs or {},
            request_id=uuid.uuid4().hex,
            metrics={},
            extra_fields={},
            turn_scores=[],
            tool_rewards=[],
            user_turns=0,
            assistant_turns=0,
        )

    async def call(self, calls: "list[dict[str, Any]]", messages: "list[Any]") -> "list[dict[str, Any]]":
        """Runs one turn's tool calls concurrently."""
        self.agent_data.messages = messages
        self.agent_data.assistant_turns += 1
        outcomes = await asyncio.gather(*(self.call_tool(**call) for call in calls))
        self.agent_data.tool_rewards += [reward for _, reward in outcomes if reward is not None]
        self.agent_data.user_turns += 1
        return [result for result, _ in outcomes]

    async def call_tool(self, name: str, arguments: "dict[str, Any]") -> "tuple[dict[str, Any], Any]":
        """Returns a result, with the `text` for the model and any `error` for the user, and the tool's reward."""
        if name not in self.offered_names:
            text = f"Unknown function '{name}'. Available tools: {self.offered_names}"
            return {"text": text, "error": f"there is no tool `{name}`"}, 0.0
        tool = self.tools[name]
        instance_id = None
        try:
            if isinstance(tool, McpTool):
                return {"text": await tool(**arguments)}, 0.0
            if isinstance(tool, self.function_tool_module.FunctionTool):
                returned = await tool.call(arguments)
                response, reward, _ = self.function_tool_module.normalize_function_tool_return(returned)
            else:
                tool_kwargs = self.agent_data.tools_kwargs.get(name) or {}
                instance_id, _ = await tool.create(create_kwargs=tool_kwargs.get("create_kwargs") or {})
                response, reward, _ = await tool.execute(instance_id, arguments, agent_data=self.agent_data)
        except McpServerError:
            raise
        except Exception as error:
            text = f"Error executing tool '{name}': {error}"
            return {"text": text, "error": f"`{name}`: {describe_error(error)}"}, 0.0
        finally:
            if instance_id:
                await tool.release(instance_id)
        if response.image or response.video:
            raise ValueError(f"`{name}` gave an image or a video, and rlhf reads text only")
        return {"text": response.text or ""}, reward

    def finish(self, **_: Any) -> "dict[str, Any]":
        """Ends the episode. Returns the keys that verl adds to the reward function's `extra_info`."""
        data = self.agent_data
        return {"extra_info": {**data.extra_fields, "tool_rewards": data.tool_rewards, "turn_scores": data.turn_scores}}
