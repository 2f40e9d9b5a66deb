"""Calls the tools of MCP servers, through the official Python SDK.

Each worker connects to a server when it first calls one of its tools, and keeps the connection for later episodes.
"""

import asyncio
import contextlib
import os
import re
import sys
from typing import Any


# The SDK reports HTTP's failures as protocol errors with these messages.
SESSION_EXPIRED = "Session terminated"
HTTP_FAILURE = "Server returned an error response"


class McpServerError(Exception):
    """A server cannot be reached or has broken off. Unlike a tool's own error, this fails the episode."""


class McpToolError(Exception):
    """A tool reported an error, which the model gets to see."""


def innermost(error: BaseException) -> BaseException:
    """The SDK wraps errors in exception groups, whose own message says nothing."""
    while getattr(error, "exceptions", None):
        error = error.exceptions[0]  # type: ignore[attr-defined]
    return error


def read_variable(reference: "re.Match[str]") -> str:
    name, default = reference.groups()
    value = os.environ.get(name, default)
    if value is None:
        raise ValueError(
            f"the file of MCP servers refers to the variable {name}, which is not set or is one of rlhf's keys"
        )
    return value


def expand_variables(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: expand_variables(each) for key, each in value.items()}
    if isinstance(value, list):
        return [expand_variables(each) for each in value]
    return re.sub(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}", read_variable, value) if isinstance(value, str) else value


class McpServer:
    def __init__(self, name: str, config: "dict[str, Any]") -> None:
        if not isinstance(config, dict) or not ("command" in config or "url" in config):
            raise ValueError(f"the MCP server `{name}` needs a `command` or a `url`")
        self.name = name
        self.config = expand_variables(config)
        self.connection: "asyncio.Future[Any] | None" = None

    def transport(self) -> Any:
        import httpx2
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        config = self.config
        if "command" in config:
            fields = {key: config[key] for key in ("command", "args", "env", "cwd") if key in config}
            return stdio_client(StdioServerParameters(**fields), sys.stderr)
        headers = dict(config.get("headers") or {})
        # This is verl's name for the key.
        if config.get("auth_token"):
            headers["Authorization"] = f"Bearer {config['auth_token']}"
        if config.get("type", config.get("transport")) == "sse" or config["url"].rstrip("/").endswith("/sse"):
            return sse_client(config["url"], headers)
        # rlhf has its own time limit, which is `rollout.timeout`.
        return streamable_http_client(config["url"], http_client=httpx2.AsyncClient(headers=headers, timeout=None))

    @contextlib.asynccontextmanager
    async def connect(self) -> Any:
        from mcp import Client

        try:
            async with Client(self.transport()) as client:
                yield client
        except Exception as error:
            cause = innermost(error)
            raise McpServerError(f"the MCP server `{self.name}` failed: {type(cause).__name__}: {cause}") from None

    async def list_tools(self) -> "list[Any]":
        async with self.connect() as client:
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
        return tools

    async def stay_connected(self, connection: "asyncio.Future[Any]") -> None:
        """The SDK's connection must be opened and closed by one task, so this one holds it for the worker's life."""
        async with self.connect() as client:
            # Otherwise the SDK lists the tools after the first call, and a session that expired between the two would
            # make `call` run the tool twice.
            await client.list_tools()
            connection.set_result(client)
            await asyncio.Event().wait()

    async def while_connected(self, awaitable: Any) -> Any:
        """Awaits a result, unless the connection fails first."""
        result = asyncio.ensure_future(awaitable)
        holder = self.holder
        await asyncio.wait([result, holder], return_when=asyncio.FIRST_COMPLETED)
        if holder.cancelled():
            raise McpServerError(f"the MCP server `{self.name}` forgot its session during concurrent calls")
        return holder.result() if holder.done() else result.result()

    async def request_call(self, tool: str, arguments: "dict[str, Any]") -> Any:
        if self.connection is None:
            self.connection = asyncio.get_running_loop().create_future()
            self.holder = asyncio.ensure_future(self.stay_connected(self.connection))
        client = await self.while_connected(self.connection)
        return await self.while_connected(client.call_tool(tool, arguments))

    async def call(self, tool: str, arguments: "dict[str, Any]", may_reconnect: bool = True) -> str:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED, INVALID_REQUEST, PARSE_ERROR

        try:
            result = await self.request_call(tool, arguments)
        except MCPError as error:
            # The server has forgotten the session, and so has not run the tool.
            if error.message == SESSION_EXPIRED and may_reconnect:
                self.holder.cancel()
                self.connection = None
                return await self.call(tool, arguments, may_reconnect=False)
            if error.code in (CONNECTION_CLOSED, INVALID_REQUEST, PARSE_ERROR) or error.message == HTTP_FAILURE:
                raise McpServerError(f"the MCP server `{self.name}` failed: {error}") from None
            raise McpToolError(str(error)) from None
        text = "\n".join(self.text_of(part, tool) for part in result.content)
        if result.is_error:
            raise McpToolError(text)
        if not result.content and result.structured_content is not None:
            return str(result.structured_content)
        return text

    def text_of(self, part: Any, tool: str) -> str:
        if part.type == "resource_link":
            return str(part.uri)
        text = getattr(getattr(part, "resource", part), "text", None)
        if text is None:
            raise McpServerError(f"`{tool}` of the MCP server `{self.name}` gave {part.type}, and rlhf reads text only")
        return str(text)


class McpTool:
    def __init__(self, server: McpServer, tool: Any) -> None:
        self.server = server
        self.name: str = tool.name
        function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        self.schema = {"type": "function", "function": function}

    async def __call__(self, /, **arguments: Any) -> str:
        return await self.server.call(self.name, arguments)


def mcp_tools(config: Any) -> "dict[str, McpTool]":
    """Asks each server in the contents of an `mcpServers` file for its tools."""
    servers = config.get("mcpServers") if isinstance(config, dict) else None
    if not isinstance(servers, dict) or not servers:
        raise ValueError("the file of MCP servers needs an `mcpServers` object that names at least one")
    try:
        from mcp import Client  # noqa: F401
    except ImportError:
        raise ImportError("MCP needs version 2 of its SDK; run `pip install -U mcp`, or set rollout.python") from None
    tools: "dict[str, McpTool]" = {}
    for name, server_config in servers.items():
        server = McpServer(name, server_config)
        if server.config.get("disabled"):
            continue
        for tool in asyncio.run(server.list_tools()):
            if tool.name in tools:
                raise ValueError(
                    f"the MCP servers `{tools[tool.name].server.name}` and `{name}` both have `{tool.name}`"
                )
            tools[tool.name] = McpTool(server, tool)
    return tools
